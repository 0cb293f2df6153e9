format_version: 1
manifest: labels.csv
profile: fast
contracts: contracts
group: [object_id]
columns: {label: label, time: timestamp}
stamped: [results.md]
waivers: datacourt-waivers.yaml
ledger: datacourt-ledger
holdout: {burst_seconds: 5, gap_metres: 50}
group_audit: {unique_share: 0.99}
duplicates: {least_overlap: 0.4}
contamination: {minor_share: 0.02}
preflight: {min_class_size: 10, override: A demonstration whose scores are not published}
review: {items: 20}
