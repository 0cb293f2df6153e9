# For a curated benchmark, where small classes and lookalikes across splits are not acceptable either.
datacourt: 1
name: strict
description: The built-in contract, with every warning made an error.
rules:
  # Never left out: a run that cannot count leaks has not shown that there are none.
  - {metric: leakage_eval_samples, op: "==", value: 0}
  - {metric: exact_cross_split_duplicates, op: "==", value: 0, if_applicable: true}
  - {metric: leakage_findings_high, op: "==", value: 0, if_applicable: true}
  - {metric: duplicate_image_ids, op: "==", value: 0}
  - {metric: unreadable_fraction, op: "==", value: 0, if_applicable: true}
  - {metric: required_splits, op: includes, value: [train]}
  - {metric: interleaved_holdout_values, op: "==", value: 0, if_applicable: true}
  - {metric: preflight_status, op: "!=", value: BLOCKED}

  - {metric: min_images_per_class, op: ">=", value: 30, if_applicable: true}
  - {metric: class_imbalance_ratio, op: "<=", value: 10, if_applicable: true}
  - {metric: unresolved_strong_review_cases, op: "<=", value: 20, if_applicable: true}
  - {metric: suspect_eval_fraction, op: "<=", value: 0.02, if_applicable: true}
  - {metric: group_column_findings, op: "==", value: 0, if_applicable: true}
