# For a claim about objects, lesions or patients that the model has never seen.
# It needs a group column: one with a usual name, or one given by --datacourt-group.
datacourt: 1
name: unseen-objects
description: The test score must describe objects that the model has never seen.
rules:
  - {metric: leakage_eval_samples, op: "==", value: 0}
  # Unlike the count above, this one fails when there are no ids to check.
  - name: no object in two splits
    metric: groups_across_splits
    op: "=="
    value: 0
  # A row without an id links nothing, so it could hide a leak.
  - {metric: missing_group_ids, op: "==", value: 0}
  # The ids themselves may be wrong. These two look for signs of that.
  - {metric: group_column_findings, op: "==", value: 0, severity: warn}
  - {metric: suspect_eval_fraction, op: "<=", value: 0.02, severity: warn, if_applicable: true}
  - {metric: required_splits, op: includes, value: [train, test]}
