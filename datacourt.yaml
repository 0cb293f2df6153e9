# The other files in contracts/ are samples, which run only when named.
format_version: 1
contracts: contracts/default.yaml
