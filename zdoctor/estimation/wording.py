"""Says how to get from one job to another, in the words of the job's own files."""

from __future__ import annotations

from collections.abc import Iterator

from zdoctor.memory.job import Job
from zdoctor.model import effective
from zdoctor.model.estimate import Change
from zdoctor.model.setup import Setup
from zdoctor.model.values import Auto, Known, Location, Value

_STAGE = "zero_optimization.stage"
# The keys under which a setting may be written. A tool's own name comes before the Trainer's.
_KEYS = {
    "micro_batch": (
        *("micro_batch_size", "per_device_train_batch_size", "data.micro_batch"),
        "train_micro_batch_size_per_gpu",
    ),
    "accumulation": ("gradient_accumulation_steps", "accumulate_grad_batches"),
    "stage": ("deepspeed_config.zero_stage", "zero_stage", "stage", _STAGE),
}
# What to set in each framework if the files do not state the setting. "" is any other framework.
_ADVICE = {
    "micro_batch": {
        "transformers": "set per_device_train_batch_size to {}",
        "zdoctor": "set data.micro_batch to {}",
        "": "set the DataLoader's batch_size to {}",
    },
    "accumulation": {
        "lightning": "set accumulate_grad_batches to {}",
        **dict.fromkeys(("torch", "fabric"), "accumulate gradients over {} micro-batches"),
        "": "set gradient_accumulation_steps to {}",
    },
    "checkpointing": {
        "transformers": "set gradient_checkpointing to true",
        "zdoctor": "set activation_checkpointing to true",
        "": "turn on activation checkpointing: call model.gradient_checkpointing_enable(), or "
        "apply_activation_checkpointing on the blocks",
    },
    "fsdp": {
        "transformers": 'shard with FSDP2: set fsdp to true and fsdp_config to {{"version": 2}}',
        "accelerate": "shard with FSDP2: set distributed_type to FSDP, fsdp_version to 2 and "
        "fsdp_auto_wrap_policy to TRANSFORMER_BASED_WRAP",
        **dict.fromkeys(
            ("lightning", "fabric"),
            "set strategy to FSDPStrategy(auto_wrap_policy={{the block's class}})",
        ),
        "zdoctor": "set strategy to fsdp2",
        "": "shard with FSDP2: call fully_shard on each block and then on the model",
    },
    "fsdp_offload": {
        "launcher": "set fsdp_offload_params to true",
        "transformers": "set cpu_offload to true in fsdp_config",
        "accelerate": "set fsdp_offload_params to true",
        **dict.fromkeys(("lightning", "fabric"), "pass cpu_offload=True to FSDPStrategy"),
        "": "offload to the host, with CPUOffloadPolicy() or FSDP1's CPUOffload(True)",
    },
    "state_dict": {
        "launcher": "set fsdp_state_dict_type to SHARDED_STATE_DICT",
        "transformers": "set state_dict_type to SHARDED_STATE_DICT in fsdp_config",
        "accelerate": "set fsdp_state_dict_type to SHARDED_STATE_DICT",
        **dict.fromkeys(("lightning", "fabric"), 'pass state_dict_type="sharded" to FSDPStrategy'),
        "": "save the shards with torch.distributed.checkpoint, and not a full state dict",
    },
    "sync": {
        "transformers": "reduce the gradients of every micro-batch: set "
        "gradient_accumulation_kwargs.sync_each_batch to true in accelerator_config",
        "accelerate": "pass sync_each_batch=True to a GradientAccumulationPlugin",
        "": "do not accumulate under no_sync, which keeps the gradients whole",
    },
    "wrap": {
        "launcher": "set fsdp_auto_wrap_policy to TRANSFORMER_BASED_WRAP",
        "": "wrap each block by itself, with an auto_wrap_policy or a fully_shard call",
    },
    "one-rank": {
        "transformers": "set cpu_ram_efficient_loading to true in fsdp_config, and create the "
        "TrainingArguments before the model",
        **dict.fromkeys(("launcher", ""), "set fsdp_cpu_ram_efficient_loading to true"),
    },
    "zero_init": {
        "transformers": "create the TrainingArguments before the model, so that it loads in shards",
        "accelerate": "set zero3_init_flag to true, and create the Accelerator before the model",
        "lightning": "build the model in configure_model, so that it is created in shards",
        "": "build the model under deepspeed.zero.Init",
    },
    "fused": {
        "transformers": "set optim to adamw_torch_fused",
        "zdoctor": "set optimizer.fused to true",
        "": "pass fused=True to the optimizer",
    },
}


def flags(old: Job, new: Job) -> list[str]:
    """Return the flags of `zdoctor estimate` for the differences that have one."""

    def offload(job: Job) -> str:
        return "all" if job.offloads_parameters else "optimizer" * job.offloads_optimizer

    names = ("micro_batch", "accumulation", "strategy", "gpus", "optimizer", "attention")
    found = [
        f"--{name.replace('_', '-')} {getattr(new, name)}"
        for name in names
        if getattr(new, name) != getattr(old, name)
    ]
    found += ["--activation-checkpointing"] * (new.checkpointing != old.checkpointing)
    found += ["--expandable-segments"] * (new.has_expandable_segments > old.has_expandable_segments)
    found += [f"--shard-gpus {new.gpus}"] * (
        old.is_fsdp and new.fsdp.shard_gpus != old.fsdp.shard_gpus
    )
    return found + [f"--offload {offload(new)}"] * (offload(new) != offload(old))


def changes(old: Job, new: Job, setup: Setup | None) -> list[Change]:
    """Return the edits. A job that has no files gets the flags that describe it instead."""
    words = _Words(old, new, setup or Setup())
    stated = [*words.batch(), *words.engine(), *words.hardware()]
    if setup is None:
        stated = [Change(f"pass {' '.join(listed)}")] if (listed := flags(old, new)) else []
    else:
        stated += words.kernels()
    samples = [job.gpus * job.micro_batch * job.accumulation for job in (old, new)]
    if samples[0] != samples[1]:
        stated.append(Change(f"accept a global batch of {samples[1]}, up from {samples[0]}"))
    return [*stated, *words.options()]


class _Words:
    def __init__(self, old: Job, new: Job, setup: Setup) -> None:
        self._old, self._new, self._setup = old, new, setup
        self._launcher = setup.launcher
        # Whether `accelerate launch` configures the engine, and not the script.
        self._is_launched = bool(
            setup.launcher and setup.launcher.tool == "accelerate"
        ) and not isinstance(setup.trait("trainers-own-fsdp"), Known)

    def _differs(self, name: str) -> bool:
        return bool(getattr(self._old, name) != getattr(self._new, name))

    def _advice(
        self, topic: str, value: object = None, near: Value[object] | None = None
    ) -> Change:
        texts = _ADVICE[topic]
        choices = (*["launcher"] * self._is_launched, self._old.framework, "")
        text = next(texts[each] for each in choices if each in texts)
        return Change(text.format(value), _place(near) or self._setup.at)

    def _stated(self, topic: str, value: object) -> list[Change]:
        """Change every key under which the files state a setting. They must stay in agreement."""
        setup = self._setup
        sources = [setup.arguments, setup.accelerate, setup.strategy_arguments]
        sources += [*([self._launcher.options] if self._launcher else []), setup.deepspeed]
        found: dict[tuple[str, int], Change] = {}
        filled = {fill.key for fill in setup.fills if isinstance(fill.written, Auto)}
        for key in _KEYS[topic]:
            for source in sources[: -1 if key in filled else None]:
                stated = source.number(key)
                if isinstance(stated, Known) and (at := _place(stated)):
                    name = key.removeprefix("deepspeed_config.")
                    found.setdefault((at.path, at.line), Change(f"set {name} to {value}", at))
        return [*found.values()]

    def batch(self) -> Iterator[Change]:
        new, setup = self._new, self._setup
        values = effective.likely_values(setup)
        for topic in ("micro_batch", "accumulation"):
            # zdoctor's own trainer derives the accumulation from the global batch.
            if self._differs(topic) and (topic, new.framework) != ("accumulation", "zdoctor"):
                stated = self._stated(topic, getattr(new, topic))
                if not stated or (topic == "micro_batch" and isinstance(setup.loader, Known)):
                    near = None if new.framework == "transformers" else values[topic]
                    yield self._advice(topic, getattr(new, topic), near)
                yield from stated
        if self._differs("checkpointing"):
            yield self._advice("checkpointing", near=setup.arguments["gradient_checkpointing"])

    def engine(self) -> Iterator[Change]:
        old, new, setup = self._old, self._new, self._setup
        if new.is_fsdp and not old.is_fsdp:
            yield self._advice("fsdp", near=setup.engine)
        elif new.is_fsdp and new.fsdp[:2] != old.fsdp[:2]:
            text = "shard over all GPUs and reshard after the forward pass, which is FULL_SHARD"
            yield Change(text, _place(setup.fsdp_sharding) or _place(setup.engine))
        elif self._differs("strategy") and old.framework == "zdoctor":
            yield Change(f"set strategy to {new.strategy}", _place(setup.arguments["strategy"]))
        elif self._differs("strategy"):
            default = Change(f"set {_STAGE} to {new.stage}", setup.deepspeed.at)
            yield from self._stated("stage", new.stage) or [default]
        if new.is_fsdp and self._differs("offloads_parameters"):
            yield self._advice("fsdp_offload", near=setup.engine)
            return
        for part in ("optimizer", "parameters"):
            if self._differs(f"offloads_{part}"):
                key = f"offload_{part.removesuffix('eters')}"
                text = f'set zero_optimization.{key}.device to "cpu"'
                if old.framework == "zdoctor":
                    text = f"set offload.{part} to true"
                elif setup.config_given_at is None and old.framework in ("lightning", "fabric"):
                    text = f"pass offload_{part}=True to DeepSpeedStrategy"
                    text += ", and use DeepSpeedCPUAdam" * (part == "optimizer")
                elif setup.config_given_at is None and self._is_launched:
                    text = f"set {key}_device to cpu"
                yield Change(text, _place(setup.zero_stage) or setup.at)

    def hardware(self) -> Iterator[Change]:
        if self._differs("gpus"):
            new, launcher = self._new, self._launcher
            nodes = -(-new.gpus // new.gpus_per_node)
            layout = f": {nodes} nodes of {new.gpus_per_node}" * (nodes > 1)
            allocation = launcher and launcher.allocation
            at = (_place(allocation.nodes) or allocation.at) if allocation else None
            yield Change(f"use {new.gpus} GPUs{layout}", at or (launcher.at if launcher else None))

    def kernels(self) -> Iterator[Change]:
        if self._differs("attention"):
            yield Change('set attn_implementation to "sdpa"', _place(self._setup.model.attention))
        if self._differs("optimizer"):
            yield self._advice("fused", near=effective.optimizer(self._setup))

    def options(self) -> Iterator[Change]:
        """Yield the changes that are spelled out for a job without files too."""
        old, new, setup = self._old, self._new, self._setup
        for topic, name in (
            ("wrap", "wraps_blocks"),
            ("sync", "reduces_each_batch"),
            ("state_dict", "gathers_checkpoint"),
        ):
            if getattr(old.fsdp, name) != getattr(new.fsdp, name):
                yield self._advice(topic, near=setup.engine)
        if new.stage == 3 and self._differs("loads"):
            # The Trainer does so by itself once the stage is 3.
            is_late = isinstance(setup.trait("loaded-before-arguments"), Known)
            if setup.at and (old.framework != "transformers" or old.stage == 3 or is_late):
                yield self._advice("zero_init", near=setup.model.name)
        elif self._differs("loads") and new.loads == "one-rank":
            yield self._advice("one-rank", near=setup.engine)
        elif self._differs("loads") and new.loads == "sharded":
            text = "build the model on the meta device, and load its weights after it is sharded"
            yield Change(text, _place(setup.model.name))
        if self._differs("evaluation_batch"):
            stated = _place(setup.arguments["per_device_eval_batch_size"])
            yield Change(
                f"set per_device_eval_batch_size to {new.evaluation_batch}", stated or setup.at
            )
        if self._differs("has_expandable_segments"):
            text = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
            yield Change(text, self._launcher.at if self._launcher else None)


def _place(value: Value[object] | None) -> Location | None:
    """Return where a value is written, which may be a flag or a config that the code reads."""
    return (value.origin or value.at) if isinstance(value, Known) else None
