"""Keys that earlier releases took: the release that removed each, and what to do instead.

One installed release cannot tell its own history, so these are typed. A test holds them against it.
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
