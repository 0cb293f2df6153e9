"""Read a dataset in any supported layout into a `Manifest`, and write edited versions of it."""
