"""Exact and near-duplicate detection: thumbnails, candidate search, verification and clustering."""
