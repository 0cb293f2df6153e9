"""Scores of a model on leaked and clean rows, and the leakage stamps of results documents."""
