"""Leakage: evaluation rows that are related to rows of another partition, and rows that only seem to be."""
