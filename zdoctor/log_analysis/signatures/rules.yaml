# The errors that the rules of `zdoctor check` predict. `Signature` in __init__.py describes the keys.
# An entry with `rule` identifies that rule. An entry with `name` and `rules` is an error that has
# several possible causes, including those rules.

# First, because its message quotes other errors.
- name: preflight-stopped
  says: PreflightError. zdoctor stopped the job
  cause: The Preflight callback found a problem, and stopped the job before or in its first steps.
  fix: follow Preflight's report, which is printed below this line.

# DeepSpeed
- rule: accumulation-dtype-needs-zero
  says: unsupported mix of model_dtype|unsupported mix of model dtype
  fix: use ZeRO stage 1 or above, or remove grad_accum_dtype.
- rule: batch-arithmetic
  says: Check batch related parameters
  fix: leave train_batch_size out, or set it to micro batch size x accumulation steps x world size.
- rule: batch-size-missing
  says: Either train_batch_size or train_micro_batch_size_per_gpu
  fix: set train_micro_batch_size_per_gpu to the batch size of one GPU.
- rule: clipping-in-optimizer
  says: max_grad_norm' is not supported as an optimizer parameter
  fix: use "gradient_clipping" at the top level of the DeepSpeed config.
- rule: duplicate-key
  says: Duplicate keys in DeepSpeed config|found duplicate key
  fix: keep one of the duplicate keys, merging the two if they are sections.
- rule: fp16-with-bf16
  says: bfloat16 and fp16 modes cannot be simultaneously enabled
  fix: enable only one of fp16 and bf16; under Lightning, set precision only on the Trainer.
- rule: partial-offload-needs-stage-3
  says: Partial offloading only supported for ZeRO Stage 3
  fix: use stage 3, or remove ratio.
- rule: old-and-new-key
  says: Cannot provide deprecated parameter
  fix: remove the deprecated key.
- rule: auto-not-filled
  says: (?s)validation errors? for DeepSpeed.*input_value='auto'
  fix: replace "auto" with a value; only Transformers and Accelerate fill in "auto".
- name: key-refused
  says: (?s)validation errors? for DeepSpeed.*[Ee]xtra (inputs are|fields) not permitted
  cause: The DeepSpeed config has a key that the installed version does not accept.
  rules: [unknown-key, removed-key]
  fix: correct its spelling, move it to its section, or delete it.
- rule: invalid-value
  says: (?s)validation errors? for DeepSpeed.*Input should be
  fix: give the key one of the values that the error lists.
- rule: removed-key
  says: DeepSpeedConfigError.*(has|have) been removed
  fix: delete the key from the DeepSpeed config.
- rule: moe-parameter-groups
  says: None of the param groups are marked as MoE
  fix: build the groups with deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer.
- rule: moe-with-stage-3
  says: MoE (is )?not supported with (ZeRO )?Stage 3
  fix: use stage 2 or below.
- rule: nvme-path-missing
  says: expected str, bytes or os.PathLike object, not NoneType
  within: deepspeed/runtime/(zero/stage3.py _configure_tensor_swapping|swap_tensor/)
  fix: set nvme_path to a folder on the node's local disk.
- rule: offload-torch-optimizer
  says: ZeRO-Offload with a client provided optimizer
  fix: 'use deepspeed.ops.adam.DeepSpeedCPUAdam, or put "zero_force_ds_cpu_optimizer": false in the DeepSpeed config.'
- rule: optimizer-missing
  says: zero stage \S+ requires an optimizer
  fix: add an "optimizer" block to the DeepSpeed config, or pass an optimizer.
- rule: pipeline-with-sharded-gradients
  says: ZeRO-2 and ZeRO-3 are incompatible with pipeline parallelism
  fix: use stage 0 or 1.
- rule: resume-on-other-world-size
  says: The checkpoint being loaded used a DP world size
  fix: resume on the same number of GPUs that saved the checkpoint, or convert it with deepspeed.checkpoint.ds_to_universal.
- rule: scheduler-parameter-missing
  says: missing \d+ required positional argument
  within: deepspeed/runtime/engine.py _scheduler_from_config$
  fix: add the argument to scheduler.params.
- rule: torch-scheduler-under-zero
  says: is not an Optimizer
  within: deepspeed/runtime/engine.py _scheduler_from_config
  fix: build the scheduler in the code and pass it in, or use one of DeepSpeed's own.
- rule: unknown-optimizer
  says: is not a supported DeepSpeed Optimizer
  fix: correct optimizer.type; the names from torch.optim are case-sensitive.
- rule: unknown-scheduler
  says: DeepSpeed does not recognize LR scheduler
  fix: correct scheduler.type; it is case-sensitive.
- rule: untested-optimizer
  says: You are using an untested ZeRO Optimizer
  fix: 'add "zero_allow_untested_optimizer": true to the DeepSpeed config.'
- rule: warmup-of-no-steps
  says: warmup_num_steps must be a positive integer
  fix: set warmup_num_steps to 1 or more.
- name: dtype-mismatch
  says: &dtypes must have the same dtype|Input type \(.*\) and (weight|bias) type \((?![\w.]*Tensor\))|Input type \(torch.cuda.\w+\) and weight type \(torch.cuda|expected (scalar type|mat1 and mat2 to have the same dtype)
  within: espnet2/train/deepspeed_trainer
  cause: &cast DeepSpeed cast the model's parameters to one dtype, and an operation received a tensor of a different dtype.
  rules: [espnet-input-dtype, inputs-not-cast]
  fix: keep only the precision block that is enabled, and cast any tensors that the model creates.
- name: dtype-mismatch
  says: *dtypes
  within: (?s)lightning.*deepspeed/runtime/engine.py forward
  cause: *cast
  rules: [precision-disagrees-with-config, inputs-not-cast]
  fix: set precision only on the Trainer, and cast any tensors that the model creates.
- rule: inputs-not-cast
  says: *dtypes
  within: deepspeed/runtime/engine.py forward
  cause: *cast
  fix: cast the inputs, and any tensors that the model creates, to the model's dtype.
- name: weights-not-gathered
  says: mat2 must be a matrix, got 1-D|'weight' must be 2-D|weight should have at least three dim
  within: deepspeed/
  cause: A layer ran on a parameter that ZeRO-3 had sharded and that was not gathered first.
  rules: [zero-init-needs-stage-3, zero3-weights-not-gathered, forward-bypasses-wrapper]
  fix: use stage 3 with zero.Init, and run the model through its engine or under GatheredParameters.

# Lightning
- rule: accumulation-in-config
  says: Do not set `gradient_accumulation_steps` in the DeepSpeed config
  fix: remove the key, and set accumulate_grad_batches on the Trainer.
- rule: batch-sampler-takes-no-sampler
  says: can't inject a \(distributed\) sampler into your batch sampler
  fix: pass use_distributed_sampler=False to the Trainer, and divide the batches by rank yourself.
- rule: callback-refuses-strategy
  says: SWA does not currently support sharded|Finetuning callback does not support running with the DeepSpeed|does not support `accumulate_grad_batches` changing
  fix: remove the callback, or use DDP.
- rule: checkpoint-is-a-folder
  says: Is a directory
  within: load_from_checkpoint|utilities/cloud_io.py _?load|torch/serialization.py load
  fix: merge the shards first; for DeepSpeed, with convert_zero_checkpoint_to_fp32_state_dict.
- rule: spawn-unpicklable
  says: &pickle ([Cc]an't|cannot) (pickle|get local object)
  within: (?s)strategies/launchers/multiprocessing.py launch.*multiprocessing/reduction.py dump
  fix: use strategy="ddp", which pickles nothing, or define the function or class at the top level of a module.
- rule: hparams-hold-module
  says: cannot pickle 'torch._C._distributed_c10d.ProcessGroup'|Can't (pickle|get) local object '(DeepSpeed|FullySharded)
  within: &saving lightning/\S+ save_checkpoint
  cause: The checkpoint contains part of the sharded model, as happens when save_hyperparameters() captures an nn.Module.
  fix: call save_hyperparameters(ignore=[...]) with each argument that is a module.
- name: checkpoint-unpicklable
  says: *pickle
  within: lightning/pytorch/strategies/(deepspeed|fsdp).py save_checkpoint|pytorch_lightning/strategies/(deepspeed|fsdp).py save_checkpoint
  cause: The checkpoint contains something that cannot be pickled, in a state_dict() or among the hyperparameters.
  rules: [checkpoint-state-unpicklable, hparams-hold-module]
  fix: store only plain data in state_dict() and on_save_checkpoint, and leave modules out of save_hyperparameters().
- rule: checkpoint-state-unpicklable
  says: *pickle
  within: *saving
  fix: store only plain data in state_dict() and on_save_checkpoint; the object can stay as an attribute.
- name: unused-parameters
  says: &unused not used in producing (the )?loss|Expected to have finished reduction in the prior iteration
  within: optimization/manual.py
  cause: &waits Some trainable parameters were not used in a backward pass, and DDP is still waiting for their gradients.
  rules: [ddp-alternating-optimizers, ddp-unused-layer]
  fix: use strategy="ddp_find_unused_parameters_true", or remove or freeze a layer that is never used.
- rule: deepspeed-device-indices
  says: don't match the local rank values of processes
  fix: choose the GPUs with CUDA_VISIBLE_DEVICES, and give devices as a count.
- rule: deepspeed-multiple-optimizers
  says: DeepSpeed currently only supports single optimizer
  fix: use one optimizer with parameter groups and at most one scheduler, or use DDP.
- rule: deepspeed-value-clipping
  says: DeepSpeed does not support clipping gradients by value
  fix: set gradient_clip_algorithm to "norm", or remove it.
- rule: fabric-not-launched
  says: you must call `.launch\(\)`
  fix: call fabric.launch() first, or start the script with fabric run.
- rule: fsdp-hybrid-needs-policy
  says: hybrid sharding strategy requires you to pass
  fix: pass an auto_wrap_policy.
- rule: fsdp-norm-clipping
  says: gradient_clip_algorithm='norm'` is currently not supported for `\w*(FSDP|FullySharded)
  fix: set gradient_clip_algorithm to "value"; or, to keep the norm, override configure_gradient_clipping and call self.trainer.model.clip_grad_norm_ there.
- rule: fsdp-policy-not-a-set
  says: "'(list|tuple)' object is not callable"
  within: torch/distributed/fsdp/wrap.py \S+$
  fix: give the wrap policy as a set of classes.
- rule: fsdp-precision-plugin
  says: can only work with the `FSDPPrecision` plugin
  fix: pass precision= without a plugin, or use the FSDPPrecision plugin.
- rule: fused-optimizer-clipping
  says: does not allow for gradient clipping because it performs unscaling
  fix: remove fused=True.
- rule: hyperparameter-blocks-loading
  says: Weights only load failed
  within: lightning/\S+ (_?load_from_checkpoint|load_checkpoint)
  cause: The checkpoint contains an object, most often a hyperparameter, that torch.load rejects by default.
  fix: if you trust the file, load it with weights_only=False; for new checkpoints, store only plain values with save_hyperparameters().
- rule: loader-without-batch-size
  says: has no attribute 'batch_size'
  within: strategies/deepspeed.py _auto_select_batch_size
  fix: pass logging_batch_size_per_gpu to DeepSpeedStrategy, or set train_micro_batch_size_per_gpu in its config.
- rule: manual-optimization-refuses-setting
  says: Automatic gradient (clipping|accumulation) is not supported for manual optimization
  fix: remove the setting from the Trainer, and clip or accumulate in training_step.
- rule: method-bypasses-wrapper
  says: You are calling the method .* from outside the model
  fix: call model.mark_forward_method with the method's name after fabric.setup.
- rule: missing-file
  says: path to a DeepSpeed config but the path does not exist|Expected a string path to an existing deepspeed config|The passed configuration file .* does not exist
  fix: correct the path; a relative one is looked up from the job's working directory.
- rule: model-parallel-mesh-size
  says: multiplied should equal the world size
  fix: make data_parallel_size x tensor_parallel_size equal the world size.
- rule: model-parallel-needs-hook
  says: required to override the `configure_model\(\)` hook
  fix: add configure_model, and apply fully_shard or parallelize_module there.
- rule: model-parallel-precision
  says: The `ModelParallelStrategy` does not support .*precision
  fix: use "bf16-mixed" or "bf16-true".
- rule: optimizer-on-meta-parameters
  says: references to the model's meta-device parameters
  fix: call fabric.setup_module(model) first, then build the optimizer and pass it to fabric.setup_optimizers.
- rule: removed-hook
  says: _epoch_end` has been removed in v2
  fix: use the on_*_epoch_end hook, and keep the steps' outputs in an attribute.
- rule: resume-from-plain-file
  says: The provided path is not a valid DeepSpeed checkpoint
  fix: pass the checkpoint's folder; or load plain weights into the model before fit, and drop ckpt_path.
- rule: several-optimizers-need-manual
  says: multiple optimizers is only supported with manual optimization
  fix: set self.automatic_optimization = False, and step the optimizers in training_step.
- rule: spawn-without-main-guard
  says: requires that your script guards the main
  fix: move the call under if __name__ == "__main__".
- name: attribute-missing
  says: AttributeError. '(?!NoneType|DistributedDataParallel)\w+' object has no attribute
  within: (?<!/site-packages/)\S+ (setup|(train|val|test|predict)_dataloader)(\n\S+/module.py __getattr__)?$
  cause: A data hook read an attribute that does not exist in this process. An attribute set in prepare_data exists in only one process per node.
  rules: [state-set-in-prepare-data]
  fix: set it in setup or __init__, and use prepare_data only to download and write files.
- rule: strategy-needs-gpu
  says: The strategy `\w+` requires a GPU accelerator|DeepSpeed strategy is only supported on CUDA GPUs
  fix: use accelerator="gpu", or strategy="ddp".
- rule: training-step-returns-none
  says: Skipping the `training_step` by returning None
  fix: return a loss that is zero but depends on the model, such as output.sum() * 0.
- rule: unknown-strategy
  says: You selected an invalid strategy name
  fix: correct the name, as in "ddp", "fsdp" or "deepspeed_stage_2".
- rule: zero3-evaluation-key-missing
  says: "KeyError: 'zero_allow_untested_optimizer'"
  fix: 'add "zero_allow_untested_optimizer": true to the DeepSpeed config.'

# Transformers and Accelerate
- rule: accelerate-fields-beside-json
  says: When using `deepspeed_config_file`, the following accelerate config variables
  fix: set those fields only in the DeepSpeed JSON, and remove them from the Accelerate config.
- rule: auto-batch-size-under-zero3
  says: auto_find_batch_size` isn't supported yet with DeepSpeed Zero-3
  fix: turn auto_find_batch_size off.
- rule: best-model-needs-matching-saves
  says: load_best_model_at_end requires the sav
  fix: make save_strategy match eval_strategy, and save_steps a multiple of eval_steps.
- rule: clipping-call-refused
  says: do not support `clip_grad_value_`|DeepSpeed handles gradient clipping automatically
  fix: clip by norm; under DeepSpeed, set gradient_clipping in its config.
- rule: config-disagrees-with-arguments
  says: DeepSpeed config values that mismatch TrainingArguments values
  fix: set those keys to "auto" in the DeepSpeed config, and set their values in the training arguments.
- rule: device-map-with-data-parallel
  says: Zero-3 is not compatible with .*`device_map`|can't train a model that has been loaded with `device_map='auto'`
  fix: remove device_map.
- rule: double-activation-checkpointing
  says: activation_checkpointing.* can't (both )?be set to True
  fix: keep FSDP's activation checkpointing, and turn off the equivalent setting in the training arguments.
- rule: evaluation-needs-zero3
  says: ZeRO inference only makes sense with ZeRO Stage 3
  fix: evaluate without DeepSpeed, or at stage 3.
- rule: fp16-weights-under-autocast
  says: Attempting to unscale FP16 gradients
  fix: load the model in fp32, or train in bf16.
- rule: fsdp-loading-needs-sync
  says: set `--fsdp_sync_module_states` to `True`
  fix: set fsdp_sync_module_states to true, or fsdp_cpu_ram_efficient_loading to false.
- rule: fsdp-refuses-optimizers
  says: Passing `optimizers` is not allowed if .*FSDP
  fix: subclass the Trainer and override create_optimizer.
- rule: fsdp-wrap-class-missing
  says: Could not find the transformer layer class
  fix: name a class that this model has, such as its decoder layer.
- rule: fsdp1-value-under-fsdp2
  says: is only available with FSDP1
  fix: use full_shard, or set the FSDP version to 1.
- name: number-is-text
  says: not supported between instances of '(float|int)' and 'str'|not supported between instances of 'str' and '(float|int)'
  within: torch/optim/\S+ __init__$
  cause: The optimizer received a string instead of a number. PyYAML reads 1e-4 as a string, and an "auto" that is never filled in stays a string.
  rules: [number-read-as-text, auto-not-filled]
  fix: write the number with a decimal point, as in 1.0e-4, or convert it with float().
- rule: optimizer-in-code-and-config
  says: cannot specify an optimizer in the config file and in the code|cannot create a `DummyOptim` without specifying an optimizer
  fix: use accelerate.utils.DummyOptim exactly when the DeepSpeed config has an optimizer.
- rule: resume-without-engine-state
  says: Can't find a valid checkpoint at
  within: deepspeed_load_checkpoint
  cause: The folder has no DeepSpeed state to resume from, as happens when it was saved with save_only_model or without DeepSpeed.
  fix: check the path; load such a checkpoint with from_pretrained, and turn save_only_model off.
- rule: save-only-model-refused
  says: can't be used with `save_only_model`
  fix: turn save_only_model off.
- rule: several-models-prepared
  says: can't use same `Accelerator\(\)` instance with multiple models
  fix: prepare only the model that is trained, or put both into one module.
- rule: zero-section-missing
  says: Please specify the ZeRO optimization config
  fix: 'add "zero_optimization": {"stage": 0}, or the stage that you want.'

# ESPnet
- rule: espnet-averaging-under-zero3
  says: No such file or directory.*mp_rank_00_model_states.pt
  within: average_nbest_models
  fix: use stage 2 or below.
- rule: espnet-batch-below-ranks
  says: batch.size must be equal or more than world_size
  fix: raise batch_size; it is the total over the ranks.
- rule: espnet-config-missing
  says: expected str, bytes or os.PathLike object, not NoneType
  within: espnet2/train/deepspeed_trainer.py run$
  fix: name a DeepSpeed JSON in deepspeed_config.
- rule: espnet-task-has-own-trainer
  says: only default trainer is compatible with deepspeed
  fix: turn use_deepspeed off.
- rule: espnet-tf32-with-amp
  says: amp is not compatible with tf32
  fix: keep one of use_tf32 and use_amp.
- rule: espnet-thread-count-unset
  says: "KeyError: 'OMP_NUM_THREADS'"
  within: espnet2/
  fix: export OMP_NUM_THREADS=8.
- name: unused-parameters
  says: *unused
  within: espnet2/
  cause: *waits
  rules: [espnet-skipped-layers-under-ddp, ddp-unused-layer]
  fix: set unused_parameters to true.

# torch
- rule: cpu-tensor-under-nccl
  says: No backend type associated with device type cpu|Tensors must be CUDA and dense
  fix: create the tensor on this process's GPU.
- name: trainer-marked-ready-twice
  says: Expected to mark a variable ready only once
  within: transformers/trainer.py
  cause: Reentrant gradient checkpointing conflicts with DDP's find_unused_parameters, which the Trainer turns on for a PEFT model.
  rules: [reentrant-checkpointing-with-adapter, ddp-reentrant-checkpoint]
  fix: 'set gradient_checkpointing_kwargs={"use_reentrant": False}, or ddp_find_unused_parameters=False.'
- rule: ddp-reentrant-checkpoint
  says: Expected to mark a variable ready only once
  within: torch/utils/checkpoint.py backward
  fix: pass use_reentrant=False to torch.utils.checkpoint.
- name: marked-ready-twice
  says: Expected to mark a variable ready only once
  cause: DDP received a parameter's gradient twice in one step, because of reentrant activation checkpointing or because the parameter is used outside forward.
  rules: [ddp-reentrant-checkpoint]
  fix: pass use_reentrant=False to torch.utils.checkpoint, and use parameters only inside forward.
- rule: ddp-unused-layer
  says: *unused
  fix: remove or freeze the layer, or pass find_unused_parameters=True (in Lightning, strategy="ddp_find_unused_parameters_true").
- rule: fsdp-mixes-frozen-parameters
  says: Must flatten tensors with uniform `requires_grad`|`FlatParameter` requires uniform `requires_grad`
  fix: set use_orig_params to true.
- rule: fsdp2-on-container
  says: fully_shard does not support containers
  fix: call fully_shard on each layer in the container.
- rule: fsdp2-root-first
  says: Invariant encountered. value was None|Cannot concatenate overlapping meshes
  within: _fully_shard/_fsdp_param.py _init_shard
  cause: fully_shard was given a parameter that is already a DTensor, as happens when a model is sharded before its layers.
  fix: shard the layers first, and the whole model last.
- rule: fsdp2-scalar-parameter
  says: fully_shard doesn't support s[ac]+lar parameters
  fix: give the parameter the shape (1,).
- rule: sampler-with-shuffle
  says: sampler option is mutually exclusive with shuffle
  fix: remove shuffle; a DistributedSampler shuffles by itself.
- rule: wrapper-hides-attribute
  says: "'DistributedDataParallel' object has no attribute"
  fix: read the attribute from model.module.
- rule: wrapper-prefix-in-checkpoint
  says: Unexpected key\(s\) in state_dict. "module\.
  fix: save model.module.state_dict(), or strip "module." from the keys before loading.
- name: checkpoint-not-there
  says: No such file or directory|PytorchStreamReader failed|Ran out of input
  within: torch/serialization.py load
  cause: The file is missing or only partly written. If another process writes it, this one may have read it too early.
  rules: [read-before-written]
  fix: check the path, and that every node sees it; if another process writes the file, put a barrier between the write and the read.
- name: already-deleted
  says: FileNotFoundError
  within: shutil.py _?rmtree
  cause: The folder to delete, or a file in it, is not there. Another rank may have deleted it first.
  rules: [every-rank-deletes-checkpoint]
  fix: check the path, and delete a shared folder on rank 0 only.
- name: no-such-gpu
  says:
    - (?<!')invalid device ordinal
    - Invalid device id
    - device >= 0 && device < num_gpus
    - But your machine only has
    - Attempting to deserialize object on CUDA device \d+ but torch.cuda.device_count
    - is out of range. Please use a device index less than
  cause: A process selected a GPU that its node does not have, or that CUDA_VISIBLE_DEVICES or SLURM's --gpus-per-task hides from it.
  rules: [more-ranks-than-gpus, global-rank-as-device, gpu-hidden-from-task]
  fix: start no more processes on a node than it has GPUs, let each see them all (--gpus-per-node), and select the GPU by LOCAL_RANK.
- name: gpu-shared
  says: Duplicate GPU detected|Multiple Ranks are using the same GPU
  bare: fatal
  cause: Two ranks use the same GPU, which NCCL does not allow.
  rules: [one-device-for-all-ranks, more-ranks-than-gpus, launcher-per-task]
  fix: call torch.cuda.set_device with LOCAL_RANK, and start one rank for each GPU.

# Files and launchers
- rule: unparsable-file
  says: JSONDecodeError|HjsonDecodeError
  within: strategies/deepspeed.py _?load_config|deepspeed/runtime/config.py|accelerate/utils/deepspeed.py|deepspeed_trainer.py run\n\S*json/
  fix: fix the DeepSpeed config at the line that the error names; JSON has no comments or trailing commas.
- rule: override-of-unknown-key
  says: Could not override '[^']+'\.(\s*$|\nTo append)
  bare: fatal
  fix: correct the key, or write a + before it to add it.
- rule: value-cannot-be-resolved
  says: InterpolationKeyError|MissingMandatoryValue|Interpolation key '[^']+' not found
  fix: correct the name, or give the key a value.
- rule: include-with-count
  says: Cannot specify num_nodes/gpus with include/exclude
  fix: keep --include or the counts, not both.
- rule: launcher-disagrees-with-devices
  says: in Lightning, but the product .* does not match the world size
  fix: set devices and num_nodes to what the launcher starts.
- rule: launcher-given-python
  says: (can't open file|No such file or directory:) '([^']*/)?python[\d.]*'(:|$)
  within: runpy\S* _get_code_from_file$
  fix: &python remove the word python from the launcher's command.
- rule: launcher-given-python
  says: can't open file '([^']*/)?python[\d.]*'
  bare: fatal
  fix: *python
- rule: launcher-missing
  says: environment variable (RANK|WORLD_SIZE) expected, but not set|KeyError. '(LOCAL_RANK|RANK|WORLD_SIZE)'
  fix: start the script with torchrun.
- rule: local-rank-not-accepted
  says: (error. unrecognized arguments|not used by the HfArgumentParser).*--local[-_]rank
  bare: fatal
  fix: add_argument("--local-rank", "--local_rank", type=int), or pass --no_local_rank to deepspeed.
- rule: slurm-disagrees-with-devices
  says: in Lightning, but the number of (tasks per node|nodes) configured in SLURM
  fix: make devices equal --ntasks-per-node, and num_nodes equal --nodes.
- rule: slurm-tasks-need-per-node
  says: in your SLURM bash script, but this variable is not supported
  fix: use --ntasks-per-node, with the number of GPUs on a node.

# The Trainer's arguments, PEFT and TRL
- rule: evaluation-without-dataset
  says: but you didn't pass an `eval_dataset`|evaluation requires an eval_dataset
  fix: pass eval_dataset to the Trainer, or set eval_strategy to "no".
- rule: best-metric-not-reported
  says: which is not found in the evaluation metrics
  fix: set metric_for_best_model to one of the metrics that the error lists.
- rule: attention-not-available
  says: FlashAttention\d has been toggled on, but it cannot be used.*installed|Specified `attn_implementation=.*is not supported
  fix: install flash-attn in the job's environment, or set attn_implementation to "sdpa".
- rule: trainer-arguments-conflict
  says: >-
    dataloader_prefetch_factor can only be set|requires an eval strategy|One of min_lr or min_lr_rate|`args.metric_for_best_model`
    must be provided|requires non-zero --logging_steps|_steps must be an integer if bigger than 1|max_steps has to be
    specified|Invalid task type
  fix: change the arguments that the error names.
- rule: target-modules-not-found
  says: Target modules .* not found in the base model|Please specify `target_modules`
  fix: list modules that the model has, or set target_modules to "all-linear".
- name: nothing-to-train
  says: element 0 of tensors does not require grad|doesn't have any parameter that requires a gradient
  cause: The loss depends on no trainable parameter.
  rules: [saved-adapter-is-frozen, reentrant-checkpointing-with-adapter]
  fix: load a saved adapter with is_trainable=True; with gradient checkpointing, pass use_reentrant=False.
- rule: embeddings-not-resized
  says: "IndexError: index out of range in self"
  within: (?s)transformers/models/.*torch/nn/modules/sparse.py
  cause: An index is outside one of the model's embeddings. Most often it is a token that was added to the tokenizer only.
  fix: call model.resize_token_embeddings(len(tokenizer)) after adding tokens; if you added none, compare the sequence length with the model's positions.
- rule: empty-group-breaks-scheduler
  says: zip\(\) argument 2 is longer than argument 1
  within: torch/optim/lr_scheduler.py
  fix: leave empty parameter groups out of the optimizer; with the Trainer, use Transformers 5.1 or later.
- rule: quantized-weights-not-sharded
  says: Cannot flatten integer dtype tensors
  fix: quantize to 4 bits, and set bnb_4bit_quant_storage to the model's dtype.
- rule: quantized-model-without-adapter
  says: cannot perform fine-tuning on purely quantized models
  fix: attach a LoRA adapter, or load the model without quantization.
- rule: generations-do-not-divide-batch
  says: must be (evenly )?divisible by (`?num_generations|the number of generations)
  fix: make the batch size times the number of GPUs a multiple of num_generations.
- rule: trl-arguments-conflict
  says: >-
    instance together with a `peft_config`|PEFT adapter to `lm_head` is not supported|both a ref_model and a
    peft_config|`ref_model` cannot be|`sync_ref_model=True`|with TR-DPO method|custom data collator is not supported|batch size must be >
    1|at least 2 generations per prompt|'steps_per_generation' can not be both|Number of reward weights
  fix: change the arguments that the error names.
