# What the other ranks and the launchers print after one rank has failed. One of these becomes the
# finding only if the log has no better explanation. `Signature` in __init__.py describes the keys.

- name: store-warning
  says: should dump. flag on TCPStore|\[c10d\] (recvValue failed|recvValueWithTimeout|recvVector failed|sendBytes failed|waitForInput)|has failed to (send a keep-alive|shutdown the rendezvous)|[Dd]ump signal
  bare: maybe
  kind: noise
- name: slurm-notice
  says:
    - going to /tmp instead
    - Setting TMPDIR to /tmp
    - Unable to create TMPDIR
    - Can't propagate RLIMIT
    - memory limit at some point
    - "error: (_is_a_lwp|_cgroup_procs_check|_get_pss|task/cgroup|common_cgroup_instantiate|common_file_write)"
    - "(srun|sbatch): error: (WARNING|Ignoring|ioctl|Not using a pseudo)"
  bare: maybe
  kind: noise
- name: collective-timeout
  says: Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send) operation|failed to pass monitoredBarrier|watchdog got stuck for|Heartbeat monitor timed out|Timeout at NCCL work|wait timeout after \d+ms|Operation timed out after \d+ ms|got error. Socket Timeout|(RuntimeError|DistStoreError). Socket Timeout
  bare: fatal
  kind: wait
  cause: A collective timed out, and no rank shows an error of its own. Some rank took a different code path, hung, or died silently.
  rules: &hangs
    - collective-on-some-ranks
    - collective-depends-on-data
    - save-on-some-ranks
    - step-skipped-on-some-ranks
    - loop-left-on-some-ranks
    - ddp-forward-on-some-ranks
    - sharded-forward-on-some-ranks
    - stop-flag-on-some-ranks
    - decoding-ends-on-some-ranks
  fix: find out what the missing rank was doing, from its own log or with py-spy dump. A longer timeout helps only if that rank was just slow.
- name: peer-lost
  says: gloo.*(Connection closed by peer|Connection reset by peer|Broken pipe|Socket closed|Application timeout caused pair closure)|Connection closed by peer \[|ncclRemoteError|remote process exit(ed|ing)|NCCL communicator was aborted
  bare: maybe
  kind: lost
  cause: &lost The connection to a peer process was lost, and that process left no error in this log. It either died, or finished while the others were in a collective.
  rules: *hangs
  fix: &look read the missing process's own log, and dmesg on its node.
- name: peer-lost
  says: DistNetworkError|DistStoreError|Rendezvous(Connection|Closed|State)Error|retrieving ncclUniqueId|TCPStore|Connection closed by remote peer|ActorDiedError|RayActorError
  kind: lost
  cause: *lost
  fix: *look
- name: peer-lost
  says: Connection reset by peer|Broken pipe|Connection refused|^EOFError
  within: (torch/distributed|multiprocessing)/\S+ \S+$
  kind: lost
  cause: The connection to another process was lost, and that process left no error in this log. It either died or exited early.
  fix: *look
- name: peer-lost
  says: (?s)Last error.*(Connection (closed by remote|reset by) peer|Broken pipe)
  kind: lost
  cause: *lost
  fix: *look
- name: nccl-error
  says: ncclSystemError|ncclInternalError|ncclUnhandledCudaError|ncclInvalidUsage|ncclInvalidArgument|NCCL ([Ee]rror|failure).*(unhandled (system|cuda) error|internal error|invalid usage)
  kind: suspect
  cause: NCCL failed, and zdoctor cannot tell why from its error.
  fix: run with NCCL_DEBUG=WARN, and set NCCL_SOCKET_IFNAME to an interface that all nodes share; `zdoctor probe` tests the collectives in isolation.
- name: rank-failed
  says: CANCELLED AT \S+ DUE TO TASK FAILURE
  bare: fatal
  kind: exit
  cause: &failed A process failed, and its own error is not in this log.
  fix: &stderr find that process's standard error, which may have gone to another file; torchrun prints it with --tee 3.
- name: hung-up
  says: Received (1|Signals.SIGHUP) death signal|got signal. 1$
  bare: fatal
  kind: stop
  cause: The launcher received SIGHUP, as happens when its terminal closes. torchrun stops on SIGHUP even under nohup.
  fix: start the job under tmux or setsid, or as a batch job.
- name: stopped
  says: \*\*\* (JOB|STEP) \S+ ON \S+ CANCELLED AT|Received \S+ death signal|SignalException|^KeyboardInterrupt|killed by signal. Terminated|Main process received SIG|TERM_(OWNER|ADMIN). job killed by|SIGTERMException
  bare: fatal
  kind: stop
  cause: The job was told to stop, by a user, the scheduler or a launcher. The log shows no error before that.
  fix: check `sacct` or your scheduler to see who stopped it; for a multi-node job, read the other nodes' logs.
- name: aborted
  says: Fatal Python error. Aborted|terminate called (without an active|recursively)
  bare: fatal
  kind: abort
  cause: A process aborted in native code (SIGABRT).
  fix: read the lines just above; PYTHONFAULTHANDLER=1 and TORCH_SHOW_CPP_STACKTRACES=1 show where.
- name: rank-failed
  says: ChildFailedError|Process(Raised|Exited)Exception|^SystemExit|CheckpointException|RayTaskError|TrainingFailedError|^(Base)?ExceptionGroup
  kind: exit
  cause: *failed
  fix: *stderr
- name: rank-failed
  says: CalledProcessError
  within: accelerate/commands/launch.py|torch/distributed/launch.py
  kind: exit
  cause: *failed
  fix: *stderr
- name: rank-failed
  says: ^Exited with exit code \d+\.$|mpirun detected that one or more processes exited with non-zero status|BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES
  bare: fatal
  kind: exit
  cause: *failed
  fix: *stderr
- name: slurm-error
  says: "\\b(srun|sbatch|salloc): (error|fatal): |srun: Job step aborted"
  bare: start
  kind: exit
  cause: SLURM reported an error of its own, whose cause zdoctor does not know.
  fix: read SLURM's lines around this one and `sacct -j JOB -o State,ExitCode,NodeList`, and ask the cluster's administrator.
