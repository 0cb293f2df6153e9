# For crops from video or bursts, where one object appears in many frames. See docs/tutorial.md.
# It needs a group column, a `site` column and capture times.
datacourt: 1
name: unseen-containers
description: The test score must describe containers, and a site, that the model has never seen.
rules:
  - {metric: leakage_eval_samples, op: "==", value: 0}
  # The count above believes the ids, the manifest's split and the site. The rest check those.
  - name: each id is one container
    metric: group_column_findings
    op: "=="
    value: 0
  - name: every split goes through the guard
    metric: unguarded_splits
    op: "=="
    value: 0
  - name: the sites are different places
    metric: interleaved_holdout_values
    column: site
    op: "=="
    value: 0
  - name: no site in two splits
    metric: groups_across_splits
    column: site
    op: "=="
    value: 0
  - name: no scene in two splits
    metric: min_gap_seconds
    op: ">="
    value: 120
