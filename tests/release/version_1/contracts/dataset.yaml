datacourt: 1
name: dataset
description: Uses every key of a version 1 rule.
rules:
  - {metric: leakage_eval_samples, op: "==", value: 0}
  - {name: no object in train and test, metric: groups_across_splits, column: object_id, splits: [train, test], op: "==", value: 0}
  - {metric: min_gap_seconds, op: ">=", value: 120}
  - {metric: duplicate_image_ids, op: "==", value: 0}
  - {metric: duplicate_label_conflicts, op: "==", value: 0, scope: new, if_applicable: true}
  - {metric: unreadable_fraction, op: "<=", value: 1%, if_applicable: true}
  - {metric: required_splits, op: includes, value: [train, test]}
  - {metric: stale_stamps, op: "==", value: 0}
  - {metric: preflight_status, op: "!=", value: BLOCKED}
  - {metric: min_images_per_class, op: ">=", value: 30, severity: warn}
