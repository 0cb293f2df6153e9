"""Checks for underrepresented classes, capture conditions and embedding regions."""
