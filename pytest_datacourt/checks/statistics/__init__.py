"""Counts over the manifest, and the dataset profile that versions are compared by."""
