"""Capture times and positions: their sources, the distances between partitions, and holdout checks."""
