format_version: 1
manifest: ../pottery/labels.csv
contracts: contract.yaml
plugins: [short_side.py]
