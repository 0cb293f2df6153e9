"""Readers and writers of the table formats and dataset layouts. `registry` lists the table formats."""
