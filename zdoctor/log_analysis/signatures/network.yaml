# NCCL, gloo and the rendezvous. `Signature` in __init__.py describes the keys.

- name: memlock-too-low
  says:
    - ibv_(reg_mr|reg_dmabuf_mr|create_cq|create_qp)\w*(\(.{0,200}\))? failed.{0,30}Cannot allocate memory
    - Unable to register memory .{0,80}Cannot allocate memory
  bare: maybe
  cause: InfiniBand could not pin memory, most often because the limit on locked memory is too low. The host need not be short of RAM.
  fix: set `ulimit -l unlimited` in the job (in Docker, --ulimit memlock=-1). SLURM passes on the login node's limit unless srun has --propagate=NONE.
- name: peer-gpu-hidden
  says: Cuda failure (101 )?'invalid device ordinal'|nvmlDeviceGetHandleByPciBusId\(\) failed. Not Found
  bare: maybe
  cause: NCCL could not open another rank's GPU on the same node. This happens when each task is confined to its own GPU, as by SLURM's --gpus-per-task or --gpu-bind, or by one container for each GPU.
  rules: [gpu-hidden-from-task]
  fix: let every task see all of the job's GPUs on its node, with --gpus-per-node or --gpu-bind=none, and select the GPU by the local rank.
- name: p2p-unavailable
  says:
    - peer access is not supported between these two devices
    - peer mapping resources exhausted
    - failed to peer with device
    - P2P is disabled between NVLINK connected GPUs
    - series doesn't support faster communication broadband via P2P
  bare: maybe
  cause: The GPUs of this node cannot access each other's memory directly.
  fix: set NCCL_P2P_DISABLE=1, which is slower; if the GPUs have NVLink, report the node to the administrator.
- name: nccl-versions-differ
  says: Mismatched NCCL version detected
  bare: fatal
  cause: The ranks loaded different versions of NCCL.
  fix: use the same environment on every node; `zdoctor probe` on the same nodes compares them.
- name: interface-not-found
  says:
    - Bootstrap . no socket interface found
    - NET/Socket . (no interface found|No usable listening interface found)
    - Unable to find (address|interface) for
  bare: maybe
  cause: NCCL or gloo found no network interface to use. Most often NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names one that this node does not have.
  fix: set both to an interface that `ip -br addr` shows on every node.
- name: network-plugin-failed
  says: 'Error: network \S+ not found|Failed to initialize any NET plugin'
  bare: maybe
  cause: NCCL could not start the network that it was told to use.
  fix: unset NCCL_NET, or install that plugin and its devices where the job runs; NCCL_DEBUG=INFO shows why it did not load.
- name: port-in-use
  says: server socket has failed to listen|EADDRINUSE|RuntimeError. Address already in use|another process is (already )?using that port
  cause: The rendezvous port is in use by another job, by processes left over from an earlier job, or by a second launcher of this job.
  rules: [launcher-per-task]
  fix: choose another --master-port, and start one launcher on each node.
- name: rendezvous-setting-invalid
  says:
    - environment variable MASTER_(ADDR|PORT) expected, but not set
    - port must have value from 0 to 65535
    - Port (out of range 0-65535|could not be cast to integer)
    - of the rendezvous endpoint '.*' must be
  cause: The rendezvous address or port is missing or not valid, as happens when a shell variable is empty or not exported.
  rules: [variable-not-exported, launcher-missing]
  fix: export MASTER_ADDR as the first node's name, and MASTER_PORT as a number up to 65535.
- name: host-not-resolved
  says: Name or service not known|Temporary failure in name resolution|No address associated with hostname
  within: torch/distributed/\S+ \S+$
  cause: A node's name does not resolve to an address on this node.
  rules: [nodes-cannot-meet]
  fix: set MASTER_ADDR to one name or IP address that every node can resolve, and give torchrun --local-addr if the node's own name does not resolve.
- name: process-group-missing
  says: Default process group has not been initialized|DeepSpeed backend not set, please initialize it
  cause: The script used torch.distributed before init_process_group, after destroy_process_group, or in a run without a launcher.
  rules: [launcher-missing]
  fix: start the script with torchrun, and call init_process_group before any sampler, wrapper or collective.
- name: process-group-started-twice
  says: trying to initialize the default process group twice
  cause: init_process_group was called twice, as happens when both the script and its framework call it.
  fix: remove the script's call, or make it only if torch.distributed.is_initialized() is false.
- name: ranks-disagree
  says:
    - Detected mismatch between collectives on ranks
    - op.preamble.length <= op.nbytes
    - Received data size doesn't match expected size
    - Detected a disagreement on list (length|contents) between rank
    - disagreement between rank0 and rank\d
    - Cannot apply desired operation due to shape mismatches
    - Forward order differs across ranks
    - "message truncated : receiving \\d+ bytes instead of"
  cause: &disagree The ranks are in different collectives, or pass tensors of different sizes to the same one.
  rules: &branches [collective-on-some-ranks, collective-depends-on-data, step-skipped-on-some-ranks]
  fix: &same make every rank take the same path through the step, and pad tensors to one size before gathering them; TORCH_DISTRIBUTED_DEBUG=DETAIL names the call.
- name: ranks-disagree
  says: Tried to allocate more than 1EB|Storage size calculation overflowed|Trying to create tensor with negative dimension|invalid load key|Ran out of input
  within: distributed_c10d.py (\w+_object(_list)?|_tensor_to_object)$
  cause: *disagree
  rules: *branches
  fix: *same
- name: ranks-disagree
  says: NET/IB ?. .{0,40}collective mismatch error
  bare: maybe
  cause: *disagree
  rules: *branches
  fix: *same
- name: zero3-order-changed
  says: still have inflight params|tracing error at step|Cannot partition a param in flight|'status'. '(NOT_AVAILABLE|INFLIGHT)'
  cause: ZeRO-3 prefetches parameters in the order of earlier steps, and this step used them in another order or outside their module's forward.
  rules: [zero3-weights-not-gathered]
  fix: run the same modules in every step and on every rank; mark a block whose path depends on the data with deepspeed.utils.set_z3_leaf_modules.

# These can also be follow-on errors of another rank's failure.
- name: models-differ
  says: DDP expects same model across all ranks|appears not to match (sizes|strides) of the same param
  kind: suspect
  cause: The ranks built different models, or one of them never reached DDP's constructor.
  fix: build the same model on every rank, and look at what the other ranks did last.
- name: network-fault
  says: ibv_reg_(dmabuf_)?mr\w* failed with error (Bad address|Invalid argument)
  bare: maybe
  kind: suspect
  cause: InfiniBand could not register a buffer, most often because GPUDirect RDMA is not set up on this node.
  fix: have the nvidia_peermem module loaded; NCCL_NET_GDR_LEVEL=LOC avoids GPUDirect, and is slower.
- name: network-fault
  says: ibv_modify_qp failed
  bare: maybe
  kind: suspect
  cause: Two InfiniBand or RoCE adapters could not connect. Most often NCCL chose an adapter or a GID with no route to the peer.
  fix: set NCCL_IB_HCA to the adapters of the compute fabric, and for RoCE check NCCL_IB_GID_INDEX; `zdoctor probe` on the same nodes tests the links.
- name: network-fault
  says:
    - NET/IB ?. Got (completion from peer|completion with error|CQE with error)
    - \bibv_\w+ failed
    - NET/IB ?. .{0,40}async fatal event
    - communicator encountered a fatal error \(detected in
    - NET/OFI Request \S+ completed with error
  bare: maybe
  kind: suspect
  cause: An InfiniBand, RoCE or EFA call failed. Either the fabric or its settings are at fault, or the peer had died.
  fix: read the peer's log; then test the links with `zdoctor probe` on the same nodes, and check NCCL_IB_HCA and ulimit -l.
- name: peer-unreachable
  says: connectFullMesh failed.*\[(127\.\d+\.\d+\.\d+|::1)\]|\bconnect \[127\.\d+\.\d+\.\d+\].\d+. Connection refused
  kind: suspect
  cause: gloo tried to reach a peer at a loopback address. On several nodes, that means that the peer's host name resolves to loopback in its /etc/hosts. On one node, the peer had died.
  fix: set GLOO_SOCKET_IFNAME on every node to the interface that reaches the others.
- name: peer-unreachable
  says: connectFullMesh failed(?!.*(closed|reset) by peer)|gloo/\S+ (connect \[\S+ (Connection|No route|Network is)|Connect timeout)
  kind: suspect
  cause: gloo could not connect to a peer. It chose an interface that the other nodes cannot reach, a firewall is in the way, or the peer had died.
  fix: set GLOO_SOCKET_IFNAME on every node to the interface that reaches the others, and allow all TCP ports between the nodes.
- name: peer-unreachable
  says:
    - (socketStartConnect|socketPollConnect|SocketPollConnect).{0,200}(failed|returned|exceeded)(?!.*retrying)
    - 'onnect to \S+<\d+> failed : (Connection|No route to|Network is|Software caused)'
    - onnect to \S+<\d+> returned .*exceeded error retry count
  bare: maybe
  kind: suspect
  cause: NCCL could not connect to a peer. It chose an interface that the other nodes cannot reach, such as Docker's, a firewall is in the way, or the peer had died.
  fix: compare the address in the error with the nodes' own, and set NCCL_SOCKET_IFNAME to the interface that they share; `zdoctor probe` on the same nodes tests it.
- name: nodes-never-met
  says:
    - RendezvousTimeoutError
    - Timed out after \d+ seconds waiting for clients
    - client socket has timed out after
    - Timed out initializing process group in store based barrier
    - client socket has failed to connect to any
    - connect\(\) timed out
  kind: suspect
  cause: Not all ranks reached the rendezvous. Some were never started, died first, or are using a different address.
  rules: [nodes-cannot-meet, port-differs-by-node, same-rank-on-every-node, srun-missing, stale-local-rank, more-nodes-than-allocated]
  fix: start a launcher on every node, all with the same reachable address and port, and each with its own node rank.
- name: ranks-miscounted
  says: Bootstrap Root . (mismatch in|rank \d+ of \d+ ranks has already checked in)
  bare: maybe
  cause: The processes disagree on the world size, or two of them have the same rank.
  rules: [same-rank-on-every-node, launcher-per-task]
  fix: give every node the same world size and its own node rank, and stop processes left over from an earlier job.
