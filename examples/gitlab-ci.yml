# A job for your .gitlab-ci.yml. Set the CI/CD variable DATACOURT_SOURCE to where you got
# pytest-datacourt, as pip takes it: git+https://HOST/PATH.git@COMMIT
dataset:
  image: python:3.13
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  cache:
    key: datacourt
    paths: [.datacourt_cache]
    when: always
  before_script:
    - pip install --quiet "${DATACOURT_SOURCE:?is not set}"
    - |
      # The image has no git-lfs, which fetches the base's version of an image that the change overwrote.
      if git grep --quiet filter=lfs -- ':(top,glob)**/.gitattributes'; then
        command -v git-lfs > /dev/null || { apt-get update -qq && apt-get install -qq --yes git-lfs; }
        git lfs install --local --skip-repo
        git lfs pull
      fi
  script:
    - |
      base=${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-${CI_MERGE_REQUEST_DIFF_BASE_SHA:-$CI_COMMIT_BEFORE_SHA}}
      # A first push has no base, and a force-push may have lost it. Then every finding is new.
      git cat-file -e "$base^{commit}" 2> /dev/null || git fetch --quiet --depth=1 origin "$base" || base=
      datacourt audit --report=datacourt-report ${base:+"--base=$base"}
  artifacts:
    when: always
    expose_as: dataset report
    paths: [datacourt-report/]
    reports:
      junit: datacourt-report/junit.xml
