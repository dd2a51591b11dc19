"""What to do about a name that a framework has removed.

When each name came and went is in `history`, which is generated. This module is written by hand.
"""

from __future__ import annotations

import itertools
from collections.abc import Container

from zdoctor.facts import history
from zdoctor.facts.history import Gap

DELETE = "delete it"
_DEVICES = "use accelerator= and devices="
_TUNER = "use lightning.pytorch.tuner.Tuner"
_DATALOADER = "put it in dataloader_config=DataLoaderConfiguration(...)"

# The successor of each key that was only renamed, by package.
RENAMED = {
    "lightning": {"replace_sampler_ddp": "use_distributed_sampler"},
    "accelerate": {"fsdp_backward_prefetch_policy": "fsdp_backward_prefetch"},
    "transformers": {
        "evaluation_strategy": "eval_strategy",
        "no_cuda": "use_cpu",
        "per_gpu_eval_batch_size": "per_device_eval_batch_size",
        "per_gpu_train_batch_size": "per_device_train_batch_size",
        "push_to_hub_token": "hub_token",
        "tokenizer": "processing_class",
    },
    "trl": {
        "max_seq_length": "max_length",
        "tokenizer": "processing_class",
        "torch_dtype": "dtype",
        "use_liger": "use_liger_kernel",
        "use_liger_loss": "use_liger_kernel",
    },
}

# Advice on any other key, by package.
_ADVICE = {
    "deepspeed": {
        **dict.fromkeys(
            (
                *("compression_training", "nebula", "quantize_training", "sparse_attention"),
                *("eigenvalue", "graph_harvesting", "progressive_layer_drop", "sparse_gradients"),
                "zero_optimization.mics_hierarchical_params_gather",
                "zero_optimization.mics_shard_size",
                "zero_optimization.zeropp_loco_param",
            ),
            DELETE,
        ),
        "amp": "use fp16, bf16 or torch_autocast",
        "curriculum_learning": "use data_efficiency.data_sampling.curriculum_learning",
        "elasticity": "delete it and state the batch size",
    },
    "lightning": {
        "reload_dataloaders_every_epoch": "use reload_dataloaders_every_n_epochs=",
        "checkpoint_callback": "use enable_checkpointing=",
        "flush_logs_every_n_steps": "set it on the logger",
        "log_gpu_memory": "use the DeviceStatsMonitor callback",
        "prepare_data_per_node": "set it on the module or the datamodule",
        "process_position": "set it on a TQDMProgressBar callback",
        "progress_bar_refresh_rate": "use TQDMProgressBar(refresh_rate=...)",
        "stochastic_weight_avg": "use the StochasticWeightAveraging callback",
        "terminate_on_nan": "use detect_anomaly=",
        "weights_summary": "use enable_model_summary=",
        "weights_save_path": "use ModelCheckpoint(dirpath=...)",
        **dict.fromkeys(("amp_backend", "amp_level"), "use precision= alone"),
        **dict.fromkeys(("auto_lr_find", "auto_scale_batch_size"), _TUNER),
        **dict.fromkeys(("auto_select_gpus", "gpus", "ipus", "num_processes"), _DEVICES),
        "tpu_cores": _DEVICES,
        "move_metrics_to_cpu": DELETE,
        "multiple_trainloader_mode": "wrap the loaders in a CombinedLoader",
        "resume_from_checkpoint": "use fit(ckpt_path=...)",
        "track_grad_norm": "log the norm in on_before_optimizer_step",
        # The names of strategies.
        **dict.fromkeys(("ddp_sharded", "ddp_sharded_spawn", "fsdp_native"), 'use "fsdp"'),
        "dp": 'use "ddp"',
    },
    "transformers": {
        **dict.fromkeys(("dispatch_batches", "split_batches"), "put it in accelerator_config"),
        **dict.fromkeys(("fp16_backend", "fp16_opt_level", "half_precision_backend"), DELETE),
        **dict.fromkeys(("overwrite_output_dir", "save_safetensors"), DELETE),
        "fsdp_min_num_params": "put min_num_params in fsdp_config",
        "fsdp_transformer_layer_cls_to_wrap": "put it in fsdp_config",
        "group_by_length": 'use train_sampling_strategy="group_by_length"',
        "include_inputs_for_metrics": 'use include_for_metrics=["inputs"]',
        "include_tokens_per_second": "use include_num_input_tokens_seen",
        "logging_dir": "set TENSORBOARD_LOGGING_DIR",
        "sharded_ddp": "use fsdp",
        # The name of an optimizer.
        "adamw_hf": 'use "adamw_torch"',
        "warmup_ratio": "give the fraction as warmup_steps",
    },
    "accelerate": {
        **dict.fromkeys(("dispatch_batches", "even_batches", "use_seedable_sampler"), _DATALOADER),
        "logging_dir": "use project_dir",
    },
    "trl": {"max_prompt_length": "shorten or drop the long prompts in the dataset"},
}

# Advice on an import or a method, by its last name.
_IMPORT_ADVICE = {
    "deepspeed": "import from transformers.integrations.deepspeed",
    "AdamW": "use torch.optim.AdamW",
    "AutoModelForVision2Seq": "use AutoModelForImageTextToText",
    "prepare_model_for_int8_training": "use prepare_model_for_kbit_training",
    "DataCollatorForCompletionOnlyLM": "use a prompt-completion dataset, or assistant_only_loss",
    "ConstantLengthDataset": "use SFTConfig(packing=True)",
    "setup_chat_format": "use SFTConfig(chat_template_path=...)",
    "add_argparse_args": "add the flags to the parser yourself, or use LightningCLI",
    "from_argparse_args": "pass the arguments to Trainer(...), or use LightningCLI",
    "tune": _TUNER,
    "DDPPlugin": "use strategies.DDPStrategy",
    "DeepSpeedPlugin": "use strategies.DeepSpeedStrategy",
    "cli": "import from lightning.pytorch.cli",
    "distributed": "import from utilities.rank_zero",
    "DDPShardedStrategy": "use FSDPStrategy",
}


def advice(key: str, removal: Gap, valid: Container[str]) -> str:
    """Return the remedy for a removed key or argument, whose consumer now accepts `valid`."""
    if (successor := RENAMED.get(removal.package, {}).get(key, "")) in valid:
        return f"use {successor}"
    return _ADVICE.get(removal.package, {}).get(key) or f"remove it, or {_downgrade(removal)}"


def import_advice(dotted: str, removal: Gap, version: str) -> str:
    """Return the remedy for an import that `version` no longer has."""
    name = dotted.rpartition(".")[2]
    if written := _IMPORT_ADVICE.get(name):
        return written
    if module := history.module_with(removal.package, name, version):
        return f"import it from {module}"
    return f"replace it, or {_downgrade(removal)}"


def _downgrade(removal: Gap) -> str:
    return f"install {removal.package}<{removal.removed_in}"


def of_argument(owner: str, key: str) -> tuple[Gap, str] | None:
    """Return the removal and the remedy, if the newest class named `owner` has lost this argument.

    A log does not say which package the class is from, so each is tried. Any other class counts as
    a subclass of the one that its name ends with.
    """
    bases = [
        base for base in ("Trainer", "TrainingArguments", "Accelerator") if owner.endswith(base)
    ]
    for name, package in itertools.product([owner, *bases], history.PACKAGES):
        signature = history.signature(f"{package}.{name}", history.releases(package)[-1])
        if signature is None or key in signature.defaults:
            continue
        for table, version in signature.tables:
            if (found := history.gap(table, key, version)) and found.removed_in:
                return found, advice(key, found, signature.defaults)
    return None


def of_import(dotted: str) -> tuple[Gap, str] | None:
    """Return the removal and the remedy, if the newest release has lost this import."""
    newest = "".join(history.releases(history.package_of(dotted))[-1:])
    found = history.missing(dotted, newest)
    return (found, import_advice(dotted, found, newest)) if found and found.removed_in else None
