"""One package for each check: a light `model` with its records and metrics, and its detectors."""
