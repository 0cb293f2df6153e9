# The first leak: skid_id was filled with the id of the scene.
manifest: scene-ids.csv
contracts: ../../contracts/unseen-containers.yaml
image_root: images
columns: {label: fill_fraction}
group: [skid_id]
code:
  exclude: [evaluate_by_frame.py]  # the mistake of leak-2.yaml
