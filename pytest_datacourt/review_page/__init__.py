"""The local web page of `datacourt review`."""
