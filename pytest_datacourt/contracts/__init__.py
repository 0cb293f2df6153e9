"""Contracts: the metric catalog, and the loading and evaluation of rules."""
