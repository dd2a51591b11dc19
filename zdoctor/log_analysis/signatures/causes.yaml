# Causes that no rule covers, because they cannot be seen in the job's files.
# `Signature` in __init__.py describes the keys.

- name: gpu-fault
  says: uncorrectable (ECC|NVLink) error|GPU has fallen off the bus|GPU is lost|NVRM. Xid \([^)]*\). (48|64|74|79|95|119|120)\b
  bare: maybe
  cause: The GPU or its link reported a hardware fault.
  fix: exclude the node and resume from a checkpoint; send the cluster's administrator the output of `nvidia-smi -q -d ECC` and the Xid lines from dmesg.
- name: cuda-out-of-memory
  says: (CUDA|HIP|XPU) (error. )?out of memory|Cuda failure (2 )?'out of memory'|CUBLAS_STATUS_ALLOC_FAILED|torch\.(cuda\.)?OutOfMemoryError
  bare: maybe
  cause: The GPU ran out of memory.
  fix: reduce the micro batch size or the sequence length, enable activation checkpointing, or shard more (ZeRO-3, FSDP); `zdoctor estimate` on the job lists the least costly changes that fit. If the error shows that torch holds little of the memory, another process is using the GPU.
- name: shared-memory-full
  says: insufficient shared memory|out of shared memory|unable to (write to file|allocate shared memory\(shm\) for file) </torch_|Error while creating shared memory segment|failed to extend /dev/shm
  bare: maybe
  cause: /dev/shm is full. DataLoader workers and NCCL pass data through it, and a container gets only 64 MB by default.
  fix: start the container with a larger --shm-size or with --ipc=host, or lower num_workers.
- name: host-out-of-memory
  says: Detected \d+ oom[-_]kill event|srun. error.*Out Of Memory|[Oo]ut of memory. Kill(ed)? process|\bOOMKilled\b|Exceeded (job|step) memory limit|due to the node running low on memory
  bare: fatal
  cause: The host ran out of memory (RAM, not GPU memory), so a process was killed.
  fix: &memory request more memory (--mem in SLURM), or use less. Every training process and DataLoader worker has its own copy of what it loads, and CPU offload adds to that.
- name: host-out-of-memory
  says: DefaultCPUAllocator. (can't allocate|not enough) memory|^[\w.]*(?<!OutOf)MemoryError|Cannot allocate memory$|std..bad_alloc
  cause: The host ran out of memory (RAM, not GPU memory).
  fix: *memory
- name: disk-full
  says: No space left on device|Disk quota exceeded
  bare: maybe
  cause: A disk or a quota is full.
  fix: free some space, write elsewhere, or keep fewer checkpoints. Any checkpoint that was being written may be corrupt.
- name: write-failed
  says: PytorchStreamWriter failed writing file|unexpected pos \d+ vs \d+
  cause: torch.save could not write its file, most often because the disk or the quota is full.
  fix: check the free space and the quota. The checkpoint that was being written may be corrupt.
- name: too-many-open-files
  says: Too many open files|received 0 items of ancdata
  cause: The process ran out of file descriptors. Each tensor from a DataLoader worker holds one.
  fix: raise ulimit -n, lower num_workers, or call torch.multiprocessing.set_sharing_strategy("file_system").
- name: device-side-assert
  says: device-side assert triggered|block. \[[\d,]+\], thread. \[[\d,]+\] Assertion .* failed
  bare: fatal
  cause: A GPU kernel's assertion failed, most often on a token id or a label that is out of range.
  fix: compare the token ids and labels with the sizes of the embedding and the output layer; CUDA_LAUNCH_BLOCKING=1 makes the traceback show the failing line.
- name: illegal-memory-access
  says: an illegal (memory access|instruction) was encountered|CUDA error. (unspecified launch failure|misaligned address)
  bare: maybe
  cause: A GPU kernel crashed. The traceback shows where the crash was noticed, not where it happened.
  fix: run with CUDA_LAUNCH_BLOCKING=1 to find the kernel; if it always happens on the same GPU, suspect the hardware.
- name: cuda-unusable
  says: no kernel image is available|NVIDIA driver on your system is too old|CUDA driver version is insufficient|No CUDA GPUs are available|Found no NVIDIA driver|Torch not compiled with CUDA|busy or unavailable|system not yet initialized|only supported with GPUs, no GPUs found
  cause: torch cannot use a GPU here. The GPU is missing or busy, or the GPU, the driver and the torch build are incompatible.
  fix: run `zdoctor env` on that node, inside the job.
- name: op-build-failed
  says: Error building extension|CUDAMismatchException|CUDA_HOME does not exist|Ninja is required to load|Unable to JIT load the
  cause: An extension, such as one of DeepSpeed's ops, could not be compiled.
  fix: read the compiler's output above the error; `zdoctor env` shows whether the CUDA toolkit matches torch.
- name: loss-scale-at-minimum
  says: Current loss scale already at minimum|Minimum loss scale reached
  cause: The gradients overflowed at every loss scale, so the model itself produces inf or NaN in fp16.
  fix: train in bf16; if that is not possible, lower the learning rate and look for the batch or the layer that overflows.
- name: loss-not-finite
  says: FloatingPointError. the loss is -?(nan|inf)|returned nan values in its
  cause: The loss or a gradient is NaN or infinite.
  fix: lower the learning rate, clip the gradients, prefer bf16 to fp16, and look for a batch with no labels or with NaN in it.
- name: port-in-use
  says: server socket has failed to listen|EADDRINUSE|RuntimeError. Address already in use
  cause: The rendezvous port is in use by another job, by processes left over from an earlier job, or by a second launcher of this job.
  rules: [launcher-per-task]
  fix: choose another --master-port, and start one launcher on each node.
- name: ranks-disagree
  says: Detected mismatch between collectives on ranks|op.preamble.length <= op.nbytes|Received data size doesn't match expected size|Detected a disagreement on list (length|contents) between rank
  cause: The ranks are in different collectives, or pass tensors of different sizes to the same one.
  rules: [collective-on-some-ranks, collective-depends-on-data, step-skipped-on-some-ranks]
  fix: make every rank take the same path through the step; TORCH_DISTRIBUTED_DEBUG=DETAIL names the call.
- name: models-differ
  says: DDP expects same model across all ranks|appears not to match (sizes|strides) of the same param
  kind: suspect
  cause: The ranks built different models, or one of them never reached DDP's constructor.
  fix: build the same model on every rank, and look at what the other ranks did last.
- name: bad-arguments
  says: '^\S+\.py: error: |^\S*python[\d.]*: can''t open file |^(torchrun|deepspeed|accelerate)[^:]{0,30}: error: |Some specified arguments are not used by the HfArgumentParser'
  bare: fatal
  cause: The program rejected its command-line arguments.
  fix: correct the command; `zdoctor check` on the job's script shows how the shell reads it.
- name: command-not-found
  says: '^\S+: line \d+: \S+: command not found|execve\(\): \S+ No such file'
  bare: maybe
  kind: common
  cause: The shell could not find a command. If the name is really a flag, the previous line is missing its trailing backslash.
  rules: [command-cut-short]
  fix: activate the environment inside the job, or fix the line continuation.
- name: import-failed
  says: ^(ModuleNotFoundError|ImportError)
  kind: common
  cause: A package is missing from this node's environment, or its installed version does not have the imported name.
  fix: install the package, at the version that the code was written for, in the environment that the job activates.
- name: node-failure
  says: CANCELLED AT \S+ DUE TO NODE FAILURE|srun. error. Node failure on
  bare: fatal
  cause: SLURM lost a node of the job.
  fix: resume from the last checkpoint, and tell the cluster's administrator.
- name: time-limit
  says: CANCELLED AT \S+ DUE TO TIME LIMIT|PBS. job killed. walltime|TERM_RUNLIMIT
  bare: fatal
  kind: limit
  cause: The job reached its time limit.
  fix: raise --time, or resume from a checkpoint. If training steps stopped long before the limit, the job hung; `zdoctor check` finds the usual causes.
- name: preempted
  says: CANCELLED AT \S+ DUE TO (PREEMPTION|JOB REQUEUE)
  bare: fatal
  kind: limit
  cause: The scheduler preempted or requeued the job.
  fix: resume from the last checkpoint; with --requeue and --signal, the job can save a checkpoint and resume automatically.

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
- name: generation-config-invalid
  says: GenerationConfig is invalid|The generation config instance is invalid
  rules: [generation-config-cannot-be-saved]
  cause: The model's generation settings contradict each other. Transformers loads such a model, but raises when saving it.
  fix: correct model.generation_config as the error says. The Preflight callback finds this before step 1.
- name: crashed
  says: Fatal Python error. (Illegal instruction|Floating.point exception)
  bare: fatal
  kind: kill
  cause: A process died of a signal, without a traceback.
  fix: run with PYTHONFAULTHANDLER=1 to see where. SIGILL means that a binary was built for a different CPU.

# These can also be follow-on errors of another rank's failure.
- name: loader-worker-died
  says: DataLoader worker \(pid\(s\) [\d, ]+\) exited unexpectedly|Pin memory thread exited unexpectedly
  kind: suspect
  cause: A DataLoader worker died without reporting an error, as happens when the host runs out of memory.
  fix: run with num_workers=0 to see the error, and look for the OOM killer in dmesg.
- name: network-fault
  says: NET/IB ?. Got completion (from peer|with error)|Call to ibv_\w+ failed
  bare: maybe
  kind: suspect
  cause: An InfiniBand or RoCE call failed. Either the fabric or its settings are at fault, or the peer had died.
  fix: read the peer's log; then test the links with `zdoctor probe` on the same nodes, and check NCCL_IB_HCA and ulimit -l.
- name: nodes-never-met
  says: RendezvousTimeoutError|Timed out after \d+ seconds waiting for clients|client socket has timed out after|Timed out initializing process group in store based barrier|client socket has failed to connect to any
  kind: suspect
  cause: Not all ranks reached the rendezvous. Some were never started, died first, or are using a different address.
  rules: [nodes-cannot-meet, port-differs-by-node, same-rank-on-every-node, srun-missing, stale-local-rank]
  fix: start a launcher on every node, all with the same reachable address and port, and each with its own node rank.
- name: nccl-error
  says: ncclSystemError|ncclInternalError|ncclUnhandledCudaError|ncclInvalidUsage|NCCL [Ee]rror.*(unhandled (system|cuda) error|internal error|invalid usage)
  kind: suspect
  cause: NCCL failed, and its error does not say why.
  fix: run with NCCL_DEBUG=WARN, and set NCCL_SOCKET_IFNAME to an interface that all nodes share; `zdoctor probe` tests the collectives in isolation.
