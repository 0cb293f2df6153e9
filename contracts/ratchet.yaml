# For pull requests on a dataset with known faults: nothing may get worse.
# It needs a base to compare with, such as --datacourt-base=origin/main.
datacourt: 1
name: ratchet
description: A change may add no leak and may not touch the test set.
rules:
  # `scope: new` counts only findings that the base lacks. Old ones are still shown.
  - {metric: leakage_eval_samples, op: "==", value: 0, scope: new}
  - {metric: duplicate_label_conflicts, op: "==", value: 0, scope: new, if_applicable: true}
  - {metric: unreadable_fraction, op: "==", value: 0, scope: new, if_applicable: true}
  - {metric: preflight_status, op: "!=", value: BLOCKED, scope: new}
  # Scores stay comparable over time only while the test set stays the same.
  - name: the test set is frozen
    metric: test_set_changes
    op: "=="
    value: 0
  - {metric: drift_level, op: "<", value: strong, severity: warn}
