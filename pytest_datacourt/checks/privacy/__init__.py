"""Checks for faces, text and GPS tags."""
