"""Checks for cues outside the image content that predict the label."""
