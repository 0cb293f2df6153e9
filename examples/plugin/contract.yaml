datacourt: 1
name: large-enough
rules:
  - {metric: min_short_side, op: ">=", value: 96}
