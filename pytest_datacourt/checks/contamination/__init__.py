"""Checks for images that also occur in a reference set, such as a benchmark."""
