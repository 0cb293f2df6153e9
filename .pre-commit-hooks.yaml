- id: datacourt
  name: datacourt
  description: Refuse a commit whose image dataset leaks or breaks its contracts
  language: python
  entry: datacourt audit
  args: [--profile=leakage]
  # A leak lies between files, and a deleted image triggers no hook.
  pass_filenames: false
  always_run: true
  stages: [pre-commit, pre-merge-commit, pre-push, manual]
  minimum_pre_commit_version: 3.2.0
