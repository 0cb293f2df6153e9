"""Numerical routines on NumPy arrays, independent of manifests and findings."""
