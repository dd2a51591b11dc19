# The host's memory, disks and limits, and processes that die of a signal.
# `Signature` in __init__.py describes the keys.

- name: shared-memory-full
  says: insufficient shared memory|out of shared memory|unable to (write to file|allocate shared memory\(shm\) for file) </torch_|Error while (creating|attaching to) shared memory segment|failed to extend /dev/shm|posix_fallocate failed . No space left
  bare: maybe
  cause: /dev/shm is full. DataLoader workers and NCCL pass data through it, and a container gets only 64 MB by default.
  fix: start the container with a larger --shm-size or with --ipc=host, or lower num_workers.
- name: host-out-of-memory
  says:
    - Detected \d+ oom[-_]kill event
    - 'srun: error: .*: Out Of Memory'
    - '(Out|out) of memory: Kill(ed)? process'
    - \bOOMKilled\b(?!"?. false)
    - Exceeded (job|step) memory limit(?! at some point)
    - exceeded (virtual )?memory limit \(\d+ > \d+\), being killed
    - PBS. job killed. v?mem
    - 'TERM_MEMLIMIT: job killed'
    - due to the node running low on memory
  bare: fatal
  cause: The host ran out of memory (RAM, not GPU memory), so a process was killed.
  fix: &memory request more memory (--mem in SLURM), or use less. Every training process and DataLoader worker has its own copy of what it loads, and CPU offload adds to that.
- name: host-out-of-memory
  says: DefaultCPUAllocator. (can't allocate|not enough) memory|^[\w.]*(?<!OutOf)MemoryError|Cannot allocate memory( \(12\))?(?!\w)|std..bad_alloc
  cause: The host ran out of memory (RAM, not GPU memory).
  fix: *memory
- name: disk-full
  says: No space left on device|Disk quota exceeded|Not enough disk space. Needed
  bare: maybe
  cause: A disk or a quota is full.
  fix: free some space, write elsewhere, or keep fewer checkpoints. Any checkpoint that was being written may be corrupt.
- name: write-failed
  says: PytorchStreamWriter failed writing file|unexpected pos \d+ vs \d+
  cause: torch.save could not write its file, most often because the disk or the quota is full.
  fix: check the free space and the quota. The checkpoint that was being written may be corrupt.
- name: storage-fault
  says: Stale file handle|\[Errno 5\] Input/output error|Cannot send after transport endpoint shutdown|\[Errno 107\] Transport endpoint|Remote I/O error
  kind: common
  cause: The file system failed a read or a write. On a shared one, the node lost the server, or another node replaced or deleted the open file.
  fix: check the mount on that node, and keep caches that every rank writes (TRITON_CACHE_DIR, TORCH_EXTENSIONS_DIR) on a local disk.
- name: file-locks-unavailable
  says: No locks available|does not appear to support flock|unable to lock file, errno
  kind: common
  cause: A file could not be locked. The file system has no locks, or another process holds this one.
  fix: move the cache or the file to a local disk; for HDF5 files that are only read, set HDF5_USE_FILE_LOCKING=FALSE.
- name: too-many-threads
  says: can't start new thread|pthread_create failed|Thread creation failed|fork. (retry. )?Resource temporarily unavailable|ThreadPoolBuildError
  bare: maybe
  kind: common
  cause: The process could not start a thread or a child, because it reached the limit on processes or on memory.
  fix: set OMP_NUM_THREADS to the cores of one rank, lower num_workers, or raise ulimit -u and the container's limit on PIDs.
- name: too-many-open-files
  says: Too many open files|received 0 items of ancdata
  cause: The process ran out of file descriptors. Each tensor from a DataLoader worker holds one.
  fix: raise ulimit -n, lower num_workers, or call torch.multiprocessing.set_sharing_strategy("file_system").

# Processes that die without a traceback. exits.py maps launchers' exit reports to these names.
- name: killed
  says: DataLoader worker \(pid \d+\) is killed by signal. Killed
  kind: kill
  cause: A process was killed by SIGKILL. Most often the host ran out of memory, but the log does not show what sent the signal.
  fix: look for the OOM killer in dmesg or `sacct -o State,MaxRSS`; if it appears, request more memory, lower num_workers, or offload less to the CPU.
- name: segmentation-fault
  says: Fatal Python error. Segmentation fault|killed by signal. Segmentation fault|Caught signal 11 \(Segmentation|Unexpected segmentation fault encountered in worker
  bare: fatal
  kind: kill
  cause: A process crashed in native code (SIGSEGV).
  fix: run with PYTHONFAULTHANDLER=1 to see where; rebuild any extension that was compiled for another torch or CUDA.
- name: bus-error
  says: Fatal Python error. Bus error|killed by signal. Bus error|Caught signal 7 \(Bus
  bare: fatal
  kind: kill
  cause: A process died of SIGBUS. Most often /dev/shm is full, or a mapped file was truncated or became unreachable.
  fix: give the container a larger --shm-size, and check the file system that holds the data.
- name: crashed
  says: Fatal Python error. (Illegal instruction|Floating.point exception)
  bare: fatal
  kind: kill
  cause: A process died of a signal, without a traceback.
  fix: run with PYTHONFAULTHANDLER=1 to see where. SIGILL means that a binary was built for a different CPU.
- name: heap-corrupted
  says: 'double free or corruption|free\(\): (invalid pointer|invalid next size|double free)|corrupted (size vs\. prev_size|double-linked list)|munmap_chunk\(\): invalid pointer'
  bare: fatal
  kind: abort
  cause: Native code corrupted the process's memory, and the C library aborted it.
  fix: run with PYTHONFAULTHANDLER=1 to see where; rebuild any extension that was compiled for another torch or CUDA.
- name: native-assertion-failed
  says: ":\\d+: .{1,400}: Assertion [`'].{1,300}' failed\\.$"
  bare: fatal
  kind: abort
  cause: An assertion failed in native code, which aborts the process without a Python traceback.
  fix: the file in the message names the library; run with PYTHONFAULTHANDLER=1 to see the call, and try another release of that library.
- name: loader-timeout
  says: DataLoader timed out after
  cause: A DataLoader worker delivered no batch within the loader's timeout.
  fix: look for slow storage or a sample that hangs; py-spy dump on a worker shows where it waits.

# This can also be a follow-on error of another rank's failure.
- name: loader-worker-died
  says: DataLoader worker \(pid\(s\) [\d, ]+\) exited unexpectedly|Pin memory thread exited unexpectedly
  kind: suspect
  cause: A DataLoader worker died without reporting an error, as happens when the host runs out of memory.
  fix: run with num_workers=0 to see the error, and look for the OOM killer in dmesg.
