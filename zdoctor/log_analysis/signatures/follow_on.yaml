# What the other ranks and the launchers print after one rank has failed. One of these becomes the
# finding only if the log has no better explanation. `Signature` in __init__.py describes the keys.

- name: store-warning
  says: should dump. flag on TCPStore|\[c10d\] (recvValue|sendBytes|waitForInput)|has failed to (send a keep-alive|shutdown the rendezvous)|[Dd]ump signal
  bare: maybe
  kind: noise
- name: collective-timeout
  says: Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send) operation|failed to pass monitoredBarrier|watchdog got stuck for|Heartbeat monitor timed out|Timeout at NCCL work|wait timeout after \d+ms|got error. Socket Timeout|(RuntimeError|DistStoreError). Socket Timeout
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
  says: gloo.*(closed by peer|reset by peer|Broken pipe|Socket closed|Application timeout caused pair closure)|Connection closed by peer \[|ncclRemoteError|remote process exit(ed|ing)|NCCL communicator was aborted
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
- name: hung-up
  says: Received (1|Signals.SIGHUP) death signal|got signal. 1$
  bare: fatal
  kind: stop
  cause: The launcher received SIGHUP, as happens when its terminal closes. torchrun stops on SIGHUP even under nohup.
  fix: start the job under tmux or setsid, or as a batch job.
- name: stopped
  says: \*\*\* (JOB|STEP) \S+ ON \S+ CANCELLED AT|Received \S+ death signal|SignalException|^KeyboardInterrupt|killed by signal. Terminated|Main process received SIG|SIGTERMException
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
  cause: &failed A process failed, and its own error is not in this log.
  fix: &stderr find that process's standard error, which may have gone to another file; torchrun prints it with --tee 3.
- name: rank-failed
  says: CalledProcessError
  within: accelerate/commands/launch.py|torch/distributed/launch.py
  kind: exit
  cause: *failed
  fix: *stderr
