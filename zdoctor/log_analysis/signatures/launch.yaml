# Schedulers, containers, the shell and the launchers' own errors. `Signature` in __init__.py
# describes the keys.

- name: node-failure
  says: CANCELLED AT \S+ DUE TO NODE FAILURE|srun. error. Node failure on
  bare: fatal
  cause: SLURM lost a node of the job.
  fix: resume from the last checkpoint, and tell the cluster's administrator.
- name: time-limit
  says: 'CANCELLED AT \S+ DUE TO TIME LIMIT|PBS. job killed. walltime|TERM_RUNLIMIT: job killed|has exceeded its time limit and its allocation has been revoked'
  bare: fatal
  kind: limit
  cause: The job reached its time limit.
  fix: raise --time, or resume from a checkpoint. If training steps stopped long before the limit, the job hung; `zdoctor check` finds the usual causes.
- name: preempted
  says: 'CANCELLED AT \S+ DUE TO (PREEMPTION|JOB REQUEUE)|TERM_PREEMPT: job killed'
  bare: fatal
  kind: limit
  cause: The scheduler preempted or requeued the job.
  fix: resume from the last checkpoint; with --requeue and --signal, the job can save a checkpoint and resume automatically.
- name: slurm-unreachable
  says:
    - error. .*Unable to contact slurm controller
    - fatal. Could not establish a configuration source
    - error. (If munged is up|Munge (en|de)code failed)
    - error. (Unable to (confirm allocation|allocate resources|create step)|Batch job submission failed).*(Socket timed out on send/recv|Zero Bytes were transmitted)
  bare: start
  cause: SLURM's controller could not be found, did not answer, or could not authenticate this node. The job's files are not at fault.
  fix: submit the job again, and tell the cluster's administrator if it recurs.
- name: allocation-gone
  says: error. (Slurm job \d+ has expired|Job allocation \d+ has been revoked|Unable to (confirm allocation|create step) for job.*(Invalid job id|already completing or completed))
  bare: maybe
  kind: stop
  cause: srun was started for an allocation that had ended.
  fix: check `sacct` for why it ended; unset SLURM_JOB_ID if it is left over from an earlier allocation.
- name: step-refused
  says:
    - error. Unable to create (job )?step(?!.*(Invalid job id|already completing))
    - error. Only allocated \d+ nodes asked for
    - error. SLURM_(JOB_NUM_NODES|NNODES) environment variable conflicts with allocated node count
  bare: start
  cause: SLURM refused to start the step. Most often srun asks for more nodes, tasks, CPUs, GPUs or memory than the job was allocated.
  rules: [more-nodes-than-allocated]
  fix: make srun's options fit what sbatch allocates, or leave them out so that srun inherits the allocation.
- name: slurm-settings-inherited
  says:
    - CPU binding outside of job step allocation
    - Unable to satisfy cpu bind request
    - SLURM_MEM_PER_CPU, SLURM_MEM_PER_GPU, and SLURM_MEM_PER_NODE are mutually exclusive
    - fatal. cpus.per.task set by two different environment variables
  bare: start
  cause: srun got settings that conflict with this allocation, most often SLURM_* variables from the job or the interactive shell that submitted it.
  fix: submit from a login shell, or unset the variables before srun; for CPU binding, pass --cpu-bind=none.
- name: job-refused
  says: (srun|sbatch|salloc). error. (Unable to allocate resources|Batch job submission failed|Job submit/allocate failed|invalid partition specified|Invalid generic resource)
  bare: start
  cause: SLURM refused the job, for the reason at the end of the error.
  fix: compare the request with the partition's nodes (`sinfo -o "%P %G %m %c %l"`) and with your account's limits (`sacctmgr show assoc user=$USER`).
- name: container-failed
  says:
    - error. pyxis. (container start failed|couldn't start container|failed to import docker image)
    - FATAL. +(container creation failed|could not open image|While checking container encryption)
    - Error response from daemon
    - nvidia-container-cli. \w+ error
  bare: start
  cause: The job's container did not start.
  fix: read the runtime's lines next to this one; check the image's name, and that every mounted path exists on that node.
- name: task-launch-failed
  says:
    - error. Task launch for \S+ failed on node (?P<host>[^\s:]+)
    - error. (Application|task \d+) launch failed
    - error. (TaskProlog failed|Could not run slurm task_prolog|Failed to invoke spank plugin stack|Prolog failure)
    - error. Nodes \S+ are still not ready
    - 'error. execve\(\): \S+/slurm_script. No such file'
  bare: start
  cause: SLURM could not start the tasks on a node, so the script never ran there.
  fix: submit again with --exclude for that node, and send the error to the cluster's administrator.
- name: mpi-failed
  says:
    - error. Invalid MPI type
    - OMPI was not built with SLURM's PMI support
    - An error occurred in MPI_Init
    - Fatal error in P?MPI_Init
    - not enough slots available in the system
    - unable to reliably start one or more daemons
  bare: start
  cause: MPI could not start its processes. Its build, srun's --mpi type and the allocation must fit each other.
  fix: choose a type from `srun --mpi=list` that this MPI supports, and start no more processes than the allocation has tasks.
- name: ssh-failed
  says:
    - Host key verification failed
    - Permission denied \(publickey
    - ssh. (connect to host \S+ port \d+|Could not resolve hostname)
    - was not reachable via ssh
    - launcher 'pdsh' not installed
  bare: maybe
  kind: common
  cause: ssh could not log in to another host. The deepspeed launcher and mpirun need that to start the ranks on other nodes.
  fix: set up ssh without a password between the nodes, and pdsh for deepspeed; under SLURM, use srun with torchrun instead.
- name: windows-line-endings
  says: contains DOS line breaks|\$'[^']*\\r'. command not found|\^M. bad interpreter
  bare: maybe
  cause: The shell script has Windows line endings.
  rules: [stray-character]
  fix: convert it with dos2unix.
- name: bad-arguments
  says:
    - '^\S+\.py: error: '
    - ^\S*python[\d.]*. (can't open file|No module named|Error while finding module specification)
    - '^(torchrun|deepspeed): error: |^accelerate [^:]{0,30}launch: error: '
    - ^(srun|sbatch). (unrecognized|invalid) option
    - Some (specified arguments|keys) are not used by the HfArgumentParser
  bare: fatal
  cause: The program rejected its command-line arguments.
  rules: [unknown-key, removed-key, invalid-value, command-cut-short, stray-character, launcher-flag-after-script, missing-file]
  fix: correct the command; `zdoctor check` on the job's script shows how the shell reads it.
- name: command-not-found
  says: '^\S+: (line \d+: )?\S+: command not found|^\S+: \d+: \S+: not found$|execve\(\): \S+ No such file or directory|bad interpreter'
  bare: maybe
  kind: common
  cause: The shell could not find a command. If the name is really a flag, the previous line is missing its trailing backslash.
  rules: [command-cut-short]
  fix: activate the environment inside the job, or fix the line continuation.
- name: environment-not-activated
  says:
    - has not been properly configured to use 'conda activate'
    - Run 'conda init' before 'conda (de)?activate'
    - Could not find conda environment
    - EnvironmentLocationNotFound
    - Lmod has detected the following error
    - Unable to locate a modulefile for
    - bin/activate. No such file or directory
  bare: maybe
  kind: common
  cause: The job could not load its conda environment, virtualenv or module, so later commands ran without it.
  fix: check the name on a compute node; for conda, run `source "$(conda info --base)/etc/profile.d/conda.sh"` first.
- name: shell-error
  says:
    - '^\S+: line \d+: (syntax error|unexpected EOF while looking)'
    - '^\S+: line \d+: .{1,300}: (unbound variable|bad substitution|No such file or directory|Permission denied)$'
    - 'execve\(\): \S+ (Permission denied|Exec format error)'
  bare: maybe
  kind: common
  cause: The shell could not run a line of the job's script.
  rules: [command-cut-short, unparsable-file]
  fix: correct that line; `zdoctor check` on the script shows how the shell reads it.
