"""Combines the checks' results into review items, a debt summary and the preflight status."""
