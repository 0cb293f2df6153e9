# The third leak: the site is guessed from the file name.
manifest: by-prefix.csv
contracts: ../../contracts/unseen-containers.yaml
image_root: images
columns: {label: fill_fraction}
group: [skid_id]
derive:
  site: '([A-Za-z]+)_\d+_c\d\.jpg$'
code:
  exclude: [evaluate_by_frame.py]  # the mistake of leak-2.yaml
