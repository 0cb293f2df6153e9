datacourt: 1
name: default
rules:
  - {metric: leakage_eval_samples, op: "==", value: 0}
