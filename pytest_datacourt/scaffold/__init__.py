"""Generate the settings file, the contract and the workflow that `datacourt init` writes."""
