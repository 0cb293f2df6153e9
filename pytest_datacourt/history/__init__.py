"""Compare a dataset with its base, and match its findings with waivers."""
