# The second leak: the manifest is right, but evaluate_by_frame.py makes its own folds.
manifest: labels.csv
contracts: ../../contracts/unseen-containers.yaml
image_root: images
columns: {label: fill_fraction}
group: [skid_id]
