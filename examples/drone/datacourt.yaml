# Corrected: one id for each tank, a recorded site, and folds that go through the guard.
manifest: labels.csv
contracts: ../../contracts/unseen-containers.yaml
image_root: images
columns: {label: fill_fraction}
group: [skid_id]
code:
  exclude: [evaluate_by_frame.py]  # the mistake of leak-2.yaml
