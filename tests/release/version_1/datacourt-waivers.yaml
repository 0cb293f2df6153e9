# Findings that the team has accepted, one entry each. They stay visible in every report.
format_version: 1
waivers:
- finding: group-leak-172d4780f2e9
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: images/18.jpg shares object_id 'obj-00' with 2 rows in train (lines 2, 4)
  by_path: group-leak-e14d64cb0d06
- finding: group-leak-01af9e8bc9e8
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: images/24.jpg shares object_id 'obj-00' with 2 rows in train (lines 2, 4), and shares object_id 'obj-00' with 1 row in validation (line 20)
  by_path: group-leak-f3be186f7a45
- finding: time-leak-a222ce8735c3
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: images/25.jpg was taken 30 s from images/03.jpg (line 5) in train
  by_path: time-leak-9bd84ef8aa59
- finding: group-leak-f863453fadf3
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: images/26.jpg shares object_id 'obj-20' with 1 row in validation (line 22)
  by_path: group-leak-3989fedadea7
- finding: place-leak-616034d9f1d4
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: images/27.jpg was taken 11.12 m from images/05.jpg (line 7) in train
  by_path: place-leak-676f01b76c39
- finding: copy-leak-88ad755fa108
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: images/28.jpg is a mirrored crop of images/08.jpg (line 10) in train, match 1.00, 77% overlap
  by_path: copy-leak-48fdc9e20fd4
- finding: copy-leak-32ef4cb9f66a
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: images/29.jpg is an exact copy of images/06.jpg (line 8) in train; labels conflict (jar, bowl)
  by_path: copy-leak-f3ac7bc033bb
- finding: repeated-id-a3f0a2a41913
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: '''images/11.jpg'' is listed 2 times (lines 13, 33)'
  by_path: repeated-id-ca8057346357
- finding: repeated-id-988515a0bd7a
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: '''images/11.jpg'' is listed 2 times (lines 13, 33)'
  by_path: repeated-id-17e62f2573d9
- finding: label-conflict-85041e4f93db
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: fam-f6a3be  2 files  train, test  labels conflict (bowl, jar)  images/06.jpg (line 8), images/29.jpg (line 31)
  by_path: label-conflict-1f9df5213090
- finding: unreadable-983b87012d01
  reason: Reshoot planned
  owner: data team
  expires: 2999-06-30
  about: 'images/empty.jpg cannot be read: empty file'
- finding: group-leak-296fceb6e4de
  reason: Folds are rebuilt next quarter
  owner: data team
  about: images/00.jpg shares object_id 'obj-a' with 1 row in other folds (line 3)
  by_path: group-leak-1603a0be6cb5
- finding: group-leak-a2b801495a6a
  reason: Folds are rebuilt next quarter
  owner: data team
  about: images/01.jpg shares object_id 'obj-a' with 1 row in other folds (line 2)
  by_path: group-leak-62cedb5c29ea
