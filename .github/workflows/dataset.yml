# Fit to be a required check. A `paths` filter would leave it pending, and an `if` would let it pass unseen.
name: Dataset

on:
  pull_request:
  merge_group:
  # This run fills the cache that pull requests start from.
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  dataset:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: ./
        with:
          manifest: examples/pottery/labels.csv
