"""Reads a job's engine and its options, with the defaults of the job's framework."""

from __future__ import annotations

from typing import Any

from zdoctor.facts import facts
from zdoctor.memory.job import Fsdp, Job, Zero
from zdoctor.memory.reading.guesses import Guess, Guesses, version_at_least
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Auto, Known, Unknown, Value, first_set, known_or

_STRATEGIES = {"fsdp": "fsdp1", "fsdp2": "fsdp2", "model-parallel": "fsdp2"}
_NUMBERED_SHARDING = {"2": "SHARD_GRAD_OP", "3": "NO_SHARD", "4": "HYBRID", "5": "HYBRID_ZERO2"}
_AUTO_SIZES = Zero._fields[:3]
_DEFAULT_MIN_PARAMETERS = 100_000_000
_POLICIES = ("MixedPrecision", "MixedPrecisionPolicy")
_BUCKET_VIEW = "gradient_as_bucket_view"
_LIGHTNING = ("lightning", "fabric")


def with_engine(job: Job, setup: Setup, guesses: Guesses) -> Job:
    """Fill in the options of every engine, so that the job can be switched to another."""
    job = job._replace(strategy=_strategy(setup, guesses))
    devices = [_offload_device(setup, part) for part in ("optimizer", "param")]
    fsdp_offloads = any(
        known_or(each, False)
        for each in (
            *map(setup.fsdp.flag, ("offload_params", "cpu_offload")),
            Known(bool(setup.calls("CPUOffloadPolicy"))),
            setup.strategy_arguments.flag("cpu_offload"),
            *(_argument(call, "offload_params", 0) for call in setup.calls("CPUOffload")),
            Known("offload" in known_or(setup.arguments.text("fsdp"), "")),
        )
    )
    ddp_options = [setup.strategy_arguments, setup.arguments]
    ddp_options += [call.arguments for call in setup.calls("DistributedDataParallelKwargs")]
    job = job._replace(
        fsdp=_fsdp(job, setup),
        zero=_zero(job, setup, guesses),
        ddp_shares_buckets=any(known_or(each.flag(_BUCKET_VIEW), False) for each in ddp_options),
        offloads_optimizer=fsdp_offloads if job.is_fsdp else bool(job.stage and devices[0]),
        offloads_parameters=fsdp_offloads if job.is_fsdp else bool(job.stage == 3 and devices[1]),
        offloads_to_disk="nvme" in devices,
    )
    # FSDP's own policy makes a plain loop mixed-precision, with no autocast.
    if (
        job.is_fsdp
        and job.precision == "fp32"
        and setup.calls(*_POLICIES)
        and job.fsdp.gathers_half
    ):
        job = job._replace(precision="bf16")
        guesses.pop("precision", None)
    if job.stage and job.offloads_optimizer and job.optimizer == "adamw" and job.uses_accelerate:
        # Accelerate replaces it with DeepSpeedCPUAdam.
        job = job._replace(optimizer="adamw-fused")
    return with_quantized_loading(job._replace(loads=_loads(job, setup)))


def switched(job: Job, strategy: str) -> Job:
    """Return the job under another engine, set up as that engine's documentation would have it."""
    if strategy == job.strategy:
        return job
    new = job._replace(strategy=strategy)
    offloads = job.offloads_optimizer and (new.is_fsdp if job.is_fsdp else bool(new.stage))
    loads = "every-rank" if job.loads in ("sharded", "one-rank") else job.loads
    new = new._replace(
        offloads_optimizer=offloads,
        offloads_parameters=offloads and job.offloads_parameters and new.is_fsdp,
        loads="sharded" if new.stage == 3 else job.loads if new.is_fsdp == job.is_fsdp else loads,
    )
    return with_quantized_loading(new)


def _strategy(setup: Setup, guesses: Guesses) -> str:
    if setup.framework == "zdoctor":
        return str(known_or(setup.arguments["strategy"], "ddp"))
    if isinstance(setup.engine, Absent):
        return "ddp"
    engine = guesses.take("strategy", setup.engine, "DDP", "The engine", "too-high")
    if engine != "deepspeed":
        return _STRATEGIES.get(engine, "ddp")
    stage = guesses.take("strategy", setup.zero_stage, 0, "The ZeRO stage", "too-high")
    return f"zero{stage if stage in range(4) else 0}"


def _argument(call: Any, name: str, position: int) -> Value[Any]:
    return first_set(call.arguments[name], call.arguments[str(position)])


def _offload_device(setup: Setup, part: str) -> str:
    """Return "cpu", "nvme", or "" if that part stays on the GPU."""
    device = known_or(setup.deepspeed[f"zero_optimization.offload_{part}.device"], "")
    is_on = known_or(setup.arguments["offload." + part.replace("param", "parameters")], False) or (
        part == "optimizer" and known_or(setup.offloads_optimizer, False)
    )
    return str(device) if device in ("cpu", "nvme") else "cpu" * bool(is_on)


def _zero(job: Job, setup: Setup, guesses: Guesses) -> Zero:
    defaults: dict[str, Any] = Zero()._asdict()
    if job.framework in _LIGHTNING and setup.config_given_at is None:
        for key, value in facts("lightning")["deepspeed_strategy"].items():
            defaults[key] = known_or(setup.strategy_arguments[key], value)
    values = {}
    for key in Zero._fields:
        read = setup.deepspeed.flag if isinstance(defaults[key], bool) else setup.deepspeed.number
        stated: Value[Any] = read(f"zero_optimization.{key}")
        values[key] = type(defaults[key])(known_or(stated, defaults[key]))
        if job.stage is not None and key in _AUTO_SIZES and isinstance(stated, Auto | Unknown):
            values[key] = None
    if job.stage and (unseen := setup.deepspeed.unseen.get("zero_optimization")):
        text = "A part of zero_optimization is known only at run time, and has its defaults here"
        guesses["zero"] = Guess(text, "either", unseen.needs)
    zero = Zero(**values)
    return zero._replace(sub_group_size=max(zero.sub_group_size, 1))


def _fsdp(job: Job, setup: Setup) -> Fsdp:
    options, is_lightning = setup.fsdp, job.framework in _LIGHTNING
    sharding = first_set(setup.strategy_arguments.text("sharding_strategy"), setup.fsdp_sharding)
    mode = str(known_or(sharding, "")).upper()
    # For FSDP1, Accelerate also takes the strategy's name as `reshard_after_forward`.
    mode += " " + str(known_or(options["reshard_after_forward"], "")).upper()
    mode = " ".join(_NUMBERED_SHARDING.get(word, word) for word in mode.split())
    reshards = not any(word in mode for word in ("GRAD_OP", "ZERO2", "FALSE"))
    reshards &= not isinstance(setup.uses("reshard_after_forward=False"), Known)
    gathers_half, reduces_half = _fsdp_precision(job, setup)
    saved = known_or(setup.fsdp_state_dict, "full" if job.uses_accelerate or is_lightning else "")
    if known_or(setup.engine, "") == "model-parallel":
        distributed = setup.strategy_arguments.flag("save_distributed_checkpoint")
        saved = "sharded" if known_or(distributed, True) else "full"
    is_bare = job.framework == "torch"
    if is_bare and isinstance(setup.uses("FULL_STATE_DICT", "full_state_dict="), Known):
        saved = "full"
    elif is_bare and job.strategy == "fsdp1" and setup.did("save-weights"):
        is_sharded = setup.uses("SHARDED_STATE_DICT", "get_state_dict", "get_model_state_dict")
        saved = "full" if isinstance(is_sharded, Absent) else saved
    to_host = setup.uses("offload_to_cpu=", "cpu_offload=", "FullStateDictConfig")
    each_batch = setup.uses("sync_each_batch=")
    skips_reduction = job.uses_accelerate or setup.calls("no_sync", "no_backward_sync")
    syncs = setup.arguments.flag("accelerator_config.gradient_accumulation_kwargs.sync_each_batch")
    return Fsdp(
        shard_gpus=_shard_gpus(job, setup, mode),
        reshards=reshards,
        **_wrapping(job, setup),
        gathers_half=gathers_half,
        reduces_half=reduces_half,
        autocasts=job.framework != "torch",
        reduces_each_batch=known_or(syncs, not skips_reduction or isinstance(each_batch, Known)),
        gathers_checkpoint=saved == "full",
        gathers_on_gpu=is_bare and saved == "full" and isinstance(to_host, Absent),
    )


def _shard_gpus(job: Job, setup: Setup, mode: str) -> int:
    if "NO_SHARD" in mode:
        return 1
    stated = [setup.arguments.integer("shard_ranks"), setup.arguments.integer("dp_shard_size")]
    stated += [c.arguments.integer("dp_shard_size") for c in setup.calls("ParallelismConfig")]
    if setup.launcher:
        stated.append(setup.launcher.options.integer("parallelism_config_dp_shard_size"))
    for call in setup.calls("init_device_mesh") if job.strategy == "fsdp2" else ():
        shape = known_or(_argument(call, "mesh_shape", 1), ())
        if isinstance(shape, list) and len(shape) == 2 and not setup.calls("parallelize_module"):
            stated.append(
                Known(shape[1]) if isinstance(shape[1], int) else Known(job.gpus_per_node)
            )
    sizes = (size for each in stated if (size := known_or(each, 0)) > 0)
    return next(sizes, job.gpus_per_node * ("HYBRID" in mode))


def _wrapping(job: Job, setup: Setup) -> dict[str, Any]:
    named = first_set(
        setup.fsdp["transformer_layer_cls_to_wrap"], setup.strategy_arguments["auto_wrap_policy"]
    )
    names = known_or(named, [])
    names = names if isinstance(names, list) else str(names).split(",")
    policy = str(known_or(setup.fsdp["auto_wrap_policy"], "")).upper()
    least = known_or(setup.fsdp.number("min_num_params"), 0)
    for call in setup.calls("partial"):
        least = known_or(call.arguments.number("min_num_params"), least)
    is_sized = "SIZE" in policy or isinstance(setup.uses("size_based_auto_wrap_policy"), Known)
    is_sized |= bool(least and not policy)
    return {
        "wraps_blocks": not job.is_fsdp or known_or(setup.fsdp_wraps_layers, True),
        "classes": tuple(str(name).strip().rpartition(".")[2] for name in names),
        "min_parameters": int(least or _DEFAULT_MIN_PARAMETERS) * is_sized,
        "splits_root": job.uses_accelerate and version_at_least(setup, "accelerate", "1.14"),
    }


def _fsdp_precision(job: Job, setup: Setup) -> tuple[bool, bool]:
    """Return whether parameters are gathered, and gradients reduced, in half precision."""
    for call in setup.calls(*_POLICIES):
        stated = _argument(call, "param_dtype", 0)
        gathered = "" if isinstance(stated, Absent) else str(known_or(stated, "16"))
        reduced = str(known_or(_argument(call, "reduce_dtype", 1), gathered))
        return "16" in gathered, "16" in reduced
    if job.is_fsdp and (job.framework == "torch" or known_or(setup.engine, "") == "model-parallel"):
        return False, True
    return job.framework not in _LIGHTNING or version_at_least(setup, "lightning", "2.6"), True


def _loads(job: Job, setup: Setup) -> Any:
    def has(*traits: Any) -> bool:
        return any(isinstance(setup.trait(each), Known) for each in traits)

    options = setup.launcher.options if setup.launcher else setup.accelerate
    if job.framework == "zdoctor" or has("built-on-meta", "built-under-zero-init"):
        return "sharded"
    if job.stage == 3:
        # Lightning enters `zero.Init` for these two, and Transformers once it knows the config.
        is_asked = job.uses_accelerate or "configure_model" in setup.hooks or not setup.has_script
        is_asked |= bool(setup.calls("init_module", "HfDeepSpeedConfig"))
        is_on = known_or(options.flag("zero3_init_flag"), True) or setup.config_given_at is not None
        is_off = has("loaded-before-arguments") or not is_on
        return "sharded" if is_asked and not is_off else "every-rank"
    if has("device-map") or _is_moved_before_wrap(setup):
        return "gpu"
    is_launched = setup.launcher is not None and setup.launcher.tool == "accelerate"
    efficient = known_or(setup.fsdp.flag("cpu_ram_efficient_loading"), is_launched)
    is_in_time = not has("loaded-before-arguments")
    return "one-rank" if job.is_fsdp and efficient and is_in_time else "every-rank"


def with_quantized_loading(job: Job) -> Job:
    """bitsandbytes quantizes on the GPU, and Transformers then does not use `zero.Init`."""
    if not job.quantization or (job.loads == "one-rank" and job.quantization.returns_to_host):
        return job
    return job._replace(loads="gpu")


def _is_moved_before_wrap(setup: Setup) -> bool:
    """Whether the code puts the whole model on the GPU before FSDP gets it."""
    wraps = [call.order for call in setup.calls("FullyShardedDataParallel", "fully_shard")]
    moves = (
        call
        for call in setup.calls("to", "cuda")
        if "loaded" in call.marks and not call.loops and "batch" not in call.marks
        if "float" not in str(known_or(_argument(call, "dtype", 0), ""))
        if known_or(_argument(call, "device", 0), "") not in ("cpu", "meta")
    )
    return any(call.order < min(wraps, default=0) for call in moves)
