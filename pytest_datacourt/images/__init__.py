"""Reading and decoding image files, and the cached features computed from their pixels."""
