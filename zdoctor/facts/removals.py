"""Keys that earlier framework versions accepted, with the version that removed each and advice.

An installed framework has no record of what it removed, so these tables are maintained by hand. A
test validates them against the installed versions.
"""

_DELETE = "delete it"
_DEVICES = "use accelerator= and devices="
_TUNER = "use lightning.pytorch.tuner.Tuner"

DEEPSPEED = {
    "compression_training": ("0.19.7", _DELETE),
    "nebula": ("0.19.7", _DELETE),
    "quantize_training": ("0.19.7", _DELETE),
    "sparse_attention": ("0.19.7", _DELETE),
    "zero_optimization.mics_hierarchical_params_gather": ("0.19.7", _DELETE),
    "zero_optimization.mics_shard_size": ("0.19.7", _DELETE),
    "amp": ("0.19.8", "use fp16, bf16 or torch_autocast"),
    "curriculum_learning": ("0.19.8", "use data_efficiency.data_sampling.curriculum_learning"),
    "eigenvalue": ("0.19.8", _DELETE),
    "elasticity": ("0.19.8", "delete it and state the batch size"),
    "graph_harvesting": ("0.19.8", _DELETE),
    "progressive_layer_drop": ("0.19.8", _DELETE),
    "sparse_gradients": ("0.19.8", _DELETE),
    "zero_optimization.zeropp_loco_param": ("0.19.8", _DELETE),
}

LIGHTNING_TRAINER = {
    "reload_dataloaders_every_epoch": ("1.6", "use reload_dataloaders_every_n_epochs="),
    "checkpoint_callback": ("1.7", "use enable_checkpointing="),
    "flush_logs_every_n_steps": ("1.7", "set it on the logger"),
    "log_gpu_memory": ("1.7", "use the DeviceStatsMonitor callback"),
    "prepare_data_per_node": ("1.7", "set it on the module or the datamodule"),
    "process_position": ("1.7", "set it on a TQDMProgressBar callback"),
    "progress_bar_refresh_rate": ("1.7", "use TQDMProgressBar(refresh_rate=...)"),
    "stochastic_weight_avg": ("1.7", "use the StochasticWeightAveraging callback"),
    "terminate_on_nan": ("1.7", "use detect_anomaly="),
    "weights_summary": ("1.7", "use enable_model_summary="),
    "weights_save_path": ("1.8", "use ModelCheckpoint(dirpath=...)"),
    "amp_backend": ("2.0", "use precision= alone"),
    "amp_level": ("2.0", "use precision= alone"),
    "auto_lr_find": ("2.0", _TUNER),
    "auto_scale_batch_size": ("2.0", _TUNER),
    "auto_select_gpus": ("2.0", _DEVICES),
    "gpus": ("2.0", _DEVICES),
    "ipus": ("2.0", _DEVICES),
    "move_metrics_to_cpu": ("2.0", _DELETE),
    "multiple_trainloader_mode": ("2.0", "wrap the loaders in a CombinedLoader"),
    "num_processes": ("2.0", _DEVICES),
    "replace_sampler_ddp": ("2.0", "use use_distributed_sampler="),
    "resume_from_checkpoint": ("2.0", "use fit(ckpt_path=...)"),
    "tpu_cores": ("2.0", _DEVICES),
    "track_grad_norm": ("2.0", "log the norm in on_before_optimizer_step"),
}

# Where the exact version is not known, this is the first version in which the name was seen to be
# missing.
TRAINING_ARGUMENTS = {
    "dispatch_batches": ("4.57.1", "put it in accelerator_config"),
    "evaluation_strategy": ("4.57.1", "use eval_strategy"),
    "split_batches": ("4.57.1", "put it in accelerator_config"),
    "fp16_backend": ("5.0", _DELETE),
    "fp16_opt_level": ("5.0", _DELETE),
    "fsdp_min_num_params": ("5.0", "put min_num_params in fsdp_config"),
    "fsdp_transformer_layer_cls_to_wrap": ("5.0", "put it in fsdp_config"),
    "half_precision_backend": ("5.0", _DELETE),
    "no_cuda": ("5.0", "use use_cpu"),
    "overwrite_output_dir": ("5.0", _DELETE),
    "save_safetensors": ("5.0", _DELETE),
    "group_by_length": ("5.27.1", 'use train_sampling_strategy="group_by_length"'),
    "logging_dir": ("5.27.1", "set TENSORBOARD_LOGGING_DIR"),
    "warmup_ratio": ("5.27.1", "give the fraction as warmup_steps"),
}

TRANSFORMERS_TRAINER = {"tokenizer": ("5.0", "use processing_class=")}

ACCELERATOR = dict.fromkeys(
    ("dispatch_batches", "even_batches", "use_seedable_sampler"),
    ("1.0", "put it in dataloader_config=DataLoaderConfiguration(...)"),
)

LIGHTNING_STRATEGIES = {
    "ddp_sharded": ("2.0", 'use "fsdp"'),
    "ddp_sharded_spawn": ("2.0", 'use "fsdp"'),
    "dp": ("2.0", 'use "ddp"'),
    "fsdp_native": ("2.0", 'use "fsdp"'),
}

# Keyed by dotted name, whose first part is the package.
IMPORTS = {
    "transformers.deepspeed": ("4.46.3", "import from transformers.integrations.deepspeed"),
    "transformers.AdamW": ("4.57.1", "use torch.optim.AdamW"),
    "transformers.optimization.AdamW": ("4.57.1", "use torch.optim.AdamW"),
    "lightning.pytorch.plugins.DDPPlugin": ("1.8", "use strategies.DDPStrategy"),
    "lightning.pytorch.plugins.DeepSpeedPlugin": ("1.8", "use strategies.DeepSpeedStrategy"),
    "lightning.pytorch.utilities.cli": ("1.9", "import from lightning.pytorch.cli"),
    "lightning.pytorch.utilities.distributed": ("2.0", "import from utilities.rank_zero"),
    "lightning.pytorch.strategies.DDPShardedStrategy": ("2.0", "use FSDPStrategy"),
}
