name: zdoctor
description: Check a distributed PyTorch setup, or probe it on the runner's GPUs.
branding: {icon: activity, color: green}

inputs:
  command:
    description: check or probe.
    default: check
  paths:
    description: One path per line. check reads the whole repository by default; probe takes at most one.
    default: ""
  gpus:
    description: The job's total number of GPUs.
    default: ""
  arguments:
    description: More flags, separated by spaces, such as "--fail-on warning".
    default: ""
  python:
    description: The Python to install zdoctor into. For a probe, the one that has the job's torch.
    default: python

outputs:
  reports:
    description: The folder with zdoctor.sarif, zdoctor.xml, zdoctor.html and zdoctor.json.
    value: ${{ steps.run.outputs.reports }}

runs:
  using: composite
  steps:
    - name: Install zdoctor
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      run: '"$PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH"'

    # The inputs are passed as environment variables, so that the shell never reads them as code.
    - name: Run zdoctor
      id: run
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        COMMAND: ${{ inputs.command }}
        PATHS: ${{ inputs.paths }}
        GPUS: ${{ inputs.gpus }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        if [[ $COMMAND != check && $COMMAND != probe ]]; then
          echo "::error::The command must be check or probe."
          exit 2
        fi
        reports=$(mktemp -d "$RUNNER_TEMP/zdoctor.XXXXXX")
        echo "reports=$reports" >> "$GITHUB_OUTPUT"

        words=("$COMMAND" --format github --also "markdown=$GITHUB_STEP_SUMMARY")
        for each in sarif:sarif junit:xml html:html json:json; do
          words+=(--also "${each%:*}=$reports/zdoctor.${each#*:}")
        done
        if [[ $GPUS ]]; then words+=(--gpus "$GPUS"); fi
        if [[ $COMMAND == probe ]]; then words+=(--log-dir "$reports"); fi
        set -f
        for word in $ARGUMENTS; do words+=("$word"); done
        if [[ $COMMAND == check ]]; then PATHS=${PATHS:-.}; fi
        if [[ $PATHS ]]; then words+=(--); fi
        while IFS= read -r path; do
          if [[ $path ]]; then words+=("$path"); fi
        done <<< "$PATHS"
        # Not `-m`, which would put the repository's files before installed packages.
        scripts=$("$PYTHON" -I -c "import sysconfig; print(sysconfig.get_path('scripts'))")
        PATH="$scripts:$PATH" zdoctor "${words[@]}"
