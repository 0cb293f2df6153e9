datacourt: 1
rules:
  - {metric: leakage_eval_samples, op: "==", value: 0, scope: new}
  - {metric: unreadable_fraction, op: "==", value: 0, scope: new}
  - {metric: duplicate_image_ids, op: "==", value: 0, scope: new}
  - {metric: test_set_changes, op: "==", value: 0}
