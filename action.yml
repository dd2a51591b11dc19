name: zdoctor
description: Check a distributed PyTorch job, rehearse it on CPU ranks, estimate its memory, or probe it on the runner's GPUs.
branding: {icon: activity, color: green}

inputs:
  command:
    description: check, rehearse, estimate or probe.
    default: check
  paths:
    description: One path per line. check reads the whole repository by default; the others take at most one.
    default: ""
  gpus:
    description: For check and estimate, the job's total number of GPUs. For rehearse and probe, the number of the runner's GPUs to run on.
    default: ""
  arguments:
    description: More flags, separated by spaces, such as "--fail-on warning".
    default: ""
  job-arguments:
    description: For rehearse and estimate, one word per line. They are the script's own arguments, or a rehearsal's whole command if paths is empty.
    default: ""
  resume-with:
    description: For rehearse, the arguments that make the script resume, such as "--resume runs/last.pt".
    default: ""
  sandbox:
    description: >-
      For rehearse, false lets the job run on the runner's real files where the kernel offers no
      isolation. Ubuntu 24.04 restricts the user namespaces that the sandbox needs. Set false only
      on a runner that is thrown away after the job.
    default: "true"
  python:
    description: The Python to install zdoctor into. For any command but check, the one that has the job's torch.
    default: python

outputs:
  reports:
    description: The folder with zdoctor.sarif, zdoctor.xml, zdoctor.html and zdoctor.json, and the logs of a rehearsal or a probe.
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
        JOB_ARGUMENTS: ${{ inputs.job-arguments }}
        RESUME_WITH: ${{ inputs.resume-with }}
        SANDBOX: ${{ inputs.sandbox }}
      run: |
        if [[ ! $COMMAND =~ ^(check|rehearse|estimate|probe)$ ]]; then
          echo "::error::The command must be check, rehearse, estimate or probe."
          exit 2
        fi
        if [[ $SANDBOX != true && $SANDBOX != false ]]; then
          echo "::error::The input sandbox must be true or false."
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
        if [[ $COMMAND == rehearse ]]; then
          words+=(--keep "$reports/rehearsal")
          if [[ $RESUME_WITH ]]; then words+=("--resume-with=$RESUME_WITH"); fi
          if [[ $SANDBOX == false ]]; then words+=(--no-sandbox); fi
        fi
        set -f
        for word in $ARGUMENTS; do words+=("$word"); done
        if [[ $COMMAND == check ]]; then PATHS=${PATHS:-.}; fi
        after_dashes=$PATHS
        if [[ $COMMAND == rehearse || $COMMAND == estimate ]]; then
          # Here the words after -- are the job's, so the script goes before it.
          while IFS= read -r path; do
            if [[ $path ]]; then words+=("${path/#-/./-}"); fi
          done <<< "$PATHS"
          after_dashes=$JOB_ARGUMENTS
        fi
        if [[ $after_dashes ]]; then words+=(--); fi
        while IFS= read -r word; do
          if [[ $word ]]; then words+=("$word"); fi
        done <<< "$after_dashes"
        # Not `-m`, which would put the repository's files before installed packages.
        scripts=$("$PYTHON" -I -c "import sysconfig; print(sysconfig.get_path('scripts'))")
        PATH="$scripts:$PATH" zdoctor "${words[@]}"
