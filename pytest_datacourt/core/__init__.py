"""The types and helpers that all features share."""
