datacourt: 1
rules:
  - {metric: leakage_eval_samples, op: "==", value: 0}
