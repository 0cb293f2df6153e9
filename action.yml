name: datacourt
description: Fail the job when an image dataset leaks or breaks its contracts
branding:
  icon: shield
  color: blue

inputs:
  manifest:
    description: The manifest. By default, the one that datacourt.yaml names.
  config:
    description: The settings file. By default, datacourt.yaml.
  contracts:
    description: A contract, or a directory of them. By default, as in the settings.
  profile:
    description: manifest, leakage, fast or deep. By default, as in the settings.
  base:
    description: What to compare with. `auto`, `none`, a git ref, another manifest or a saved audit.json.
    default: auto
  working-directory:
    description: The directory that the paths above are relative to.
    default: "."
  extras:
    description: Extras to install, such as `tables,models`.
  requirements:
    description: A requirements file with whatever your plugins import.
  python-version:
    description: The Python that the gate runs on. Later steps keep their own.
    default: "3.13"
  lfs:
    description: Fetch Git LFS files, if the repository has any.
    default: "true"
  cache:
    description: Keep per-image results between runs. They hold thumbnails, which forks can read.
    default: "true"
  upload-report:
    description: Upload the report directory as an artifact.
    default: "true"
  name:
    description: Names the artifact and the cache. Each use in one workflow needs its own.
    default: datacourt

outputs:
  report:
    description: The report directory.
    value: ${{ runner.temp }}/${{ inputs.name }}-report
  base:
    description: What the dataset was compared with. Empty if nothing.
    value: ${{ steps.base.outputs.base }}

# Values reach the scripts through `env`: pasted into a script, a branch name could run as code.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    # Not into the project's environment: all OpenCV wheels overwrite the same directory.
    - name: Install datacourt
      id: install
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
        REQUIREMENTS: ${{ inputs.requirements }}
      run: |
        venv=$RUNNER_TEMP/datacourt-venv
        "$PYTHON" -I -m venv "$venv"
        if [[ $RUNNER_OS == Windows ]]; then bin=$venv/Scripts; else bin=$venv/bin; fi
        "$bin/python" -I -m pip install --quiet --disable-pip-version-check \
          "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}" ${REQUIREMENTS:+"--requirement=$REQUIREMENTS"}
        echo "command=$bin/datacourt" >> "$GITHUB_OUTPUT"

    - name: Fetch Git LFS files
      id: lfs
      if: inputs.lfs == 'true'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: |
        if git rev-parse --git-dir &> /dev/null &&
           git grep --quiet filter=lfs -- ':(top,glob)**/.gitattributes'; then
          # The filter also fetches the base's version of an image that the change overwrote.
          git lfs install --local --skip-repo
          git lfs pull
        fi

    - name: Fetch the base
      id: base
      if: inputs.base != 'none'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        BASE: ${{ inputs.base }}
        TARGET: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
        BEFORE: ${{ github.event.before }}
        FORCED: ${{ github.event.forced }}
        DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
      run: |
        output_base() { echo "base=$1" >> "$GITHUB_OUTPUT"; exit; }
        skip_base() { echo "::notice title=datacourt::$1, so there is no base and every finding is new."; exit; }
        resolve_commit() { git rev-parse --quiet --verify --end-of-options "$1^{commit}"; }
        fetch_commit() {
          # --depth would truncate the history of a full clone.
          local depth=
          [[ $(git rev-parse --is-shallow-repository) == false ]] || depth=--depth=1
          git fetch --quiet --no-tags --no-recurse-submodules $depth --end-of-options origin "$1" &&
            resolve_commit FETCH_HEAD
        }

        if [[ ${BASE:-auto} != auto ]]; then
          [[ ! -e $BASE ]] || output_base "$BASE"
          ref=$BASE
        elif [[ $GITHUB_EVENT_NAME == pull_request && $(resolve_commit HEAD) == "$GITHUB_SHA" ]]; then
          # The merge commit names the tip that it was made from. The event may name an older one.
          ref=$(git cat-file commit HEAD | awk '/^parent / && !count++ { print $2 }')
        elif [[ $TARGET ]]; then
          ref=$TARGET
        elif [[ $DEFAULT_BRANCH && $GITHUB_REF != "refs/heads/$DEFAULT_BRANCH" ]]; then
          # Not the branch's last push, or pushing twice would make a leak old.
          ref=origin/$DEFAULT_BRANCH
        elif [[ $BEFORE == *[1-9a-f]* ]]; then
          ref=$BEFORE
          [[ $FORCED != true ]] || resolve_commit "$ref" > /dev/null || fetch_commit "$ref" &> /dev/null ||
            skip_base "The force-push left no earlier commit to fetch"
        else
          skip_base "This run has no earlier commit"
        fi

        if sha=$(resolve_commit "$ref" || fetch_commit "${ref#origin/}"); then output_base "$sha"; fi
        echo "::error title=datacourt::The base cannot be fetched. Check the base input, and give actions/checkout fetch-depth: 0."
        exit 2

    - name: Restore the cache
      id: restore
      if: inputs.cache == 'true'
      uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/${{ inputs.name }}-cache
        # An entry can never be changed, so each run saves its own and starts from the newest.
        key: ${{ inputs.name }}-${{ runner.os }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ inputs.name }}-${{ runner.os }}-

    - name: Audit the dataset
      id: audit
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        DATACOURT: ${{ steps.install.outputs.command }}
        MANIFEST: ${{ inputs.manifest }}
        CONFIG: ${{ inputs.config }}
        CONTRACTS: ${{ inputs.contracts }}
        PROFILE: ${{ inputs.profile }}
        BASE: ${{ steps.base.outputs.base }}
        CACHE: ${{ runner.temp }}/${{ inputs.name }}-cache
        REPORT: ${{ runner.temp }}/${{ inputs.name }}-report
      run: |
        "$DATACOURT" audit --cache="$CACHE" --report="$REPORT" \
          ${CONFIG:+"--config=$CONFIG"} ${CONTRACTS:+"--contracts=$CONTRACTS"} \
          ${PROFILE:+"--profile=$PROFILE"} ${BASE:+"--base=$BASE"} ${MANIFEST:+-- "$MANIFEST"}

    # After a failed audit too, or a failing pull request would decode every image on each push.
    - name: Save the cache
      if: always() && inputs.cache == 'true' && steps.audit.outcome != 'skipped'
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/${{ inputs.name }}-cache
        key: ${{ steps.restore.outputs.cache-primary-key }}

    - name: Upload the report
      if: always() && inputs.upload-report == 'true' && steps.audit.outcome != 'skipped'
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.name }}-report
        path: ${{ runner.temp }}/${{ inputs.name }}-report
        overwrite: true
