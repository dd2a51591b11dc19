# GPUs, their driver, and the kernels that run on them. `Signature` in __init__.py describes the keys.

- name: gpu-fault
  says:
    - uncorrectable (ECC|NVLink) error
    - fallen off the bus
    - GPU is lost
    - GPU requires reset
    - Unable to determine the device handle for GPU
    - Invalid access of peer GPU memory over nvlink
    - NVRM. Xid \([^)]*\). (48|64|74|79|94|95|119|120|140)\b
    - HW Exception by GPU node
  bare: maybe
  cause: The GPU or its link reported a hardware fault.
  fix: exclude the node and resume from a checkpoint; send the cluster's administrator the output of `nvidia-smi -q -d ECC` and the Xid lines from dmesg.
- name: fabric-manager-fault
  says: system not yet initialized|Failed to bind NVLink SHARP|transport/nvls.cc.\d+ NCCL WARN Cuda failure (?!2 |'out)
  cause: The node's NVSwitches are not ready. Most often the Fabric Manager is not running, or its version is not the driver's.
  fix: exclude the node, and ask the administrator to check nvidia-fabricmanager; if only NVLS fails, NCCL_NVLS_ENABLE=0 avoids it.
- name: cuda-out-of-memory
  says:
    - (CUDA|HIP|XPU) (error. |driver error. )?out of memory
    - Triton Error \[(CUDA|HIP)\]. .{0,30}out of memory
    - Cuda failure (2 )?'out of memory'
    - Failed to CUDA (calloc|malloc)
    - CUBLAS_STATUS_ALLOC_FAILED
    - CUDNN_STATUS_(ALLOC|INTERNAL_ERROR_DEVICE_ALLOCATION)_FAILED
    - CUDA_ERROR_OUT_OF_MEMORY
    - cudaErrorMemoryAllocation
    - Error out of memory at line \d+ in file
    - torch\.(cuda\.)?OutOfMemoryError
    - No executable batch size found, reached zero
  bare: maybe
  cause: The GPU ran out of memory.
  fix: reduce the micro batch size or the sequence length, enable activation checkpointing, or shard more (ZeRO-3, FSDP); `zdoctor estimate` on the job lists the least costly changes that fit. If the error shows that torch holds little of the memory, another process is using the GPU.
- name: model-does-not-fit
  says: Some modules are dispatched on the CPU or the disk|You can't move a model that has some modules offloaded|trying to offload the whole model to the disk
  cause: The free GPU memory was too little for the model, so device_map put a part of it on the CPU or the disk.
  fix: use a larger GPU or free this one, or drop device_map and shard the model with ZeRO-3 or FSDP.
- name: model-does-not-fit
  says: No available memory for the cache blocks|is less than desired GPU memory utilization|larger than the (maximum number of tokens that can be stored in|available) KV cache
  cause: vLLM has too little GPU memory for the model and its KV cache.
  fix: adjust gpu_memory_utilization to what training leaves free, lower max_model_len, or give vLLM its own GPUs.
- name: device-side-assert
  says: device-side assert triggered|block. \[[\d,]+\], thread. \[[\d,]+\] Assertion .* failed
  bare: fatal
  cause: A GPU kernel's assertion failed, most often on a token id or a label that is out of range.
  fix: compare the token ids and labels with the sizes of the embedding and the output layer; CUDA_LAUNCH_BLOCKING=1 makes the traceback show the failing line.
- name: illegal-memory-access
  says:
    - an illegal (memory access|instruction) was encountered
    - unspecified launch failure
    - CUDA error. misaligned address
    - Memory access fault by GPU node
  bare: maybe
  cause: A GPU kernel crashed. The traceback shows where the crash was noticed, not where it happened.
  fix: run with CUDA_LAUNCH_BLOCKING=1 to find the kernel; if it always happens on the same GPU, suspect the hardware.

- name: cuda-unusable
  says: unsupported display driver / cuda driver combination|forward compatibility was attempted on non supported HW|Driver/library version mismatch
  bare: maybe
  cause: The CUDA driver library does not match the kernel's NVIDIA module. Either the driver was upgraded without a reboot, or a cuda/compat folder shadows it.
  fix: take cuda/compat out of LD_LIBRARY_PATH; if nvidia-smi fails too, exclude the node and have it rebooted.
- name: cuda-unusable
  says: NVIDIA driver on your system is too old|CUDA driver version is insufficient|PTX was compiled with an unsupported toolchain|device kernel image is invalid
  bare: maybe
  cause: The node's NVIDIA driver is too old for the CUDA version that torch or an extension was built with.
  fix: install a build for the CUDA version that nvidia-smi shows, or have the driver upgraded; `zdoctor env` compares them.
- name: cuda-unusable
  says: no kernel image is available|HIP error. invalid device function|Unsupported gpu architecture|Unknown CUDA arch
  cause: torch, an extension or the CUDA compiler was not built for this GPU's architecture.
  fix: install a build that supports this GPU, and rebuild extensions with its compute capability in TORCH_CUDA_ARCH_LIST; `zdoctor env` compares them.
- name: cuda-unusable
  says: busy or unavailable
  cause: The GPU refused a new process. It is in exclusive mode and already in use, or it needs a reset.
  rules: [one-device-for-all-ranks]
  fix: look for leftover processes in nvidia-smi, and call torch.cuda.set_device with LOCAL_RANK before any other CUDA call.
- name: cuda-unusable
  says:
    - No (CUDA|HIP) GPUs are available
    - Found no NVIDIA driver
    - Torch not compiled with CUDA
    - only supported with GPUs, no GPUs found
    - no CUDA-capable device is detected
    - Distributed package doesn't have NCCL built in
    - No supported gpu backend found
    - GPUs requested but none are available
    - CUDAAccelerator` can not run on your system
    - no GPU resources available
    - torch.cuda.is_available\(\) is False
    - 0 active drivers \(\[\]\)
    - has no attribute '_cuda_setDevice'
  cause: This process sees no GPU. The job was given none, the container or CUDA_VISIBLE_DEVICES hides them, or torch is a CPU build.
  fix: request GPUs for the job and the container, and run `zdoctor env` on that node, inside the job.
- name: cuda-unusable
  says: Unexpected error from cudaGetDeviceCount|CUDA unknown error|cuda runtime error \(\d+\) . unknown error|CUDA driver initialization failed|Cuda failure (999 )?'unknown error'|Failed to initialize NVML|nvmlInit\w*\(\) failed
  cause: The NVIDIA driver failed to start in this process.
  fix: run nvidia-smi and `zdoctor env` on that node, inside the job; if they fail too, exclude the node.
- name: cuda-after-fork
  says: Cannot re-initialize CUDA in forked subprocess
  cause: &fork A forked process, such as a DataLoader or datasets.map worker, used CUDA after its parent had initialized it.
  fix: &spawn keep workers on the CPU and move tensors to the GPU in the training loop, or use the spawn start method.
- name: cuda-after-fork
  says: CUDA error. initialization error
  within: _utils/worker.py|multiprocess(ing)?/pool.py
  cause: *fork
  fix: *spawn
- name: gpu-lacks-feature
  says:
    - FlashAttention only supports Ampere GPUs or newer
    - Your setup doesn't support bf16
    - Current CUDA Device does not support bfloat16
    - Bfloat16 is only supported on GPUs with compute capability
    - bf16 mixed precision requires
    - tf32`? requires Ampere or a newer
    - requires compute capability >=
    - requires .target sm_\d+ or higher
    - not supported in this architecture
    - too old to be supported by the triton
  cause: The job uses bf16, TF32, FP8 or FlashAttention, which this GPU does not support, or the process sees no GPU.
  fix: run on a newer GPU (bf16, TF32 and FlashAttention 2 need Ampere), or use fp16 and attn_implementation="sdpa"; `zdoctor env` shows the GPUs.
- name: kernel-too-large
  says: "out of resource: shared memory|too many resources requested for launch"
  cause: A kernel needs more shared memory or registers than this GPU has. This is not the GPU's main memory.
  fix: lower the kernel's block sizes or num_stages, or use another implementation of that operation.
- name: cuda-library-failed
  says:
    - CUBLAS_STATUS_(NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR|NOT_SUPPORTED|INVALID_VALUE)
    - CUDNN_STATUS_(NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)
    - Unable to find a valid cuDNN algorithm
    - was unable to find an engine to execute this computation
  kind: suspect
  cause: cuBLAS or cuDNN failed, and its error does not say why. The usual causes are a full GPU, an earlier kernel that got an index out of range, and a second CUDA on LD_LIBRARY_PATH.
  fix: run with CUDA_LAUNCH_BLOCKING=1 and a smaller batch, and without the cluster's CUDA module loaded.

- name: op-build-failed
  says: CUDAMismatchException|Installed CUDA version \S+ does not match the version torch was compiled with \S+ unable|detected CUDA version \(\S+\) mismatches
  cause: An extension could not be compiled, because the CUDA toolkit's version is not the one that torch was built with.
  fix: set CUDA_HOME to a toolkit of torch's CUDA version; `zdoctor env` shows both.
- name: op-build-failed
  says:
    - CUDA_HOME (does not exist|environment variable is not set)
    - Ninja is required to load
    - Failed to find C compiler
    - No working C\+\+ compiler found
    - No such file or directory. '\S*nvcc'
    - cannot find -l(cuda|cudart|curand)\b
    - libcuda.so cannot found
    - Python.h. No such file or directory
  cause: A kernel is compiled when the job first needs it, and this node lacks the compiler, the CUDA toolkit or the headers for that.
  fix: install or load what the error names on the compute nodes; `zdoctor env` shows what is there.
- name: op-build-failed
  says:
    - Error building extension
    - Unable to JIT load the
    - torch_extensions/\S+\.so. cannot open shared object file
    - object has no attribute 'ds_opt_adam'
    - Command '\['(ninja|\S*/gcc)', .* returned non-zero exit status
  cause: An extension, such as one of DeepSpeed's ops, could not be compiled.
  fix: read the compiler's output above the error; `zdoctor env` shows whether the CUDA toolkit matches torch.
