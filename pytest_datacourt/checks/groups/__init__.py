"""Checks that each group column identifies the objects or subjects that its name suggests."""
