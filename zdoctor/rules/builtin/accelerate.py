"""Accelerate's config, and an Accelerator under DeepSpeed and FSDP."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known
from zdoctor.rules.autofix import owners
from zdoctor.rules.autofix.base import drop, in_config
from zdoctor.rules.base import (
    Violation,
    absent,
    config_label,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    present,
    rule,
)

_BELONG_IN_JSON = (
    *("gradient_accumulation_steps", "gradient_clipping", "zero_stage", "zero3_save_16bit_model"),
    *("offload_optimizer_device", "offload_param_device"),
    *("offload_optimizer_nvme_path", "offload_param_nvme_path"),
)


@rule("warning", "accelerate")
def section_not_in_force(setup: Setup) -> Iterator[Violation]:
    """A `deepspeed_config` or `fsdp_config` is given, but that engine is not the one chosen.

    In Accelerate's file `distributed_type` chooses, and `--multi_gpu` overrides it. The Trainer's
    `fsdp_config` needs `fsdp`.
    """
    kind = setup.launcher.options.text("distributed_type") if setup.launcher else Absent()
    for section, wanted in (("deepspeed_config", "DEEPSPEED"), ("fsdp_config", "FSDP")):
        block = setup.accelerate[section]
        if matches(block) is True and holds(matches(kind, wanted.__ne__)):
            yield Violation(
                f"{section} is ignored, because the job is launched as {known(kind)}. Nothing is "
                "sharded, and nothing fails.",
                f"set distributed_type to {wanted} and pass no --multi_gpu, or remove the section.",
                [*label(block, "ignored"), *label(kind, "the type")],
            )
    own = setup.arguments["fsdp_config"]
    if (
        setup.framework == "transformers"
        and matches(own) is True
        and matches(setup.arguments["fsdp"]) is False
    ):
        yield Violation(
            "fsdp_config is ignored, because fsdp is not set. None of it takes effect, and "
            "nothing fails.",
            "set fsdp to true.",
            label(own, "ignored"),
        )


@rule("error", "accelerate", fixes="safe or unsafe")
def accelerate_fields_beside_json(setup: Setup) -> Iterator[Violation]:
    """With a DeepSpeed JSON, Accelerate refuses the same settings in its own file.

    That includes `mixed_precision`, even as `no`, unless the command line gives it.
    """
    launcher = setup.launcher
    if (
        launcher is None
        or setup.config_given_at is None
        or equals(launcher.options.text("distributed_type"), "DEEPSPEED") is not True
    ):
        return
    fields = {name: setup.accelerate[f"deepspeed_config.{name}"] for name in _BELONG_IN_JSON}
    precision, in_force = setup.accelerate["mixed_precision"], launcher.options["mixed_precision"]
    if isinstance(precision, Known) and isinstance(in_force, Known) and precision.at == in_force.at:
        fields["mixed_precision"] = precision
    stated = {name: value for name, value in fields.items() if hasattr(value, "at")}
    if stated:
        yield Violation(
            f"The Accelerate config sets {' and '.join(stated)} while a DeepSpeed JSON is given. "
            "Accelerate raises a ValueError at start-up, even if the two agree.",
            "set it in the JSON alone.",
            [
                *[(getattr(value, "at", None), "refused") for value in stated.values()],
                config_label(setup),
            ],
            autofix=owners.fields_to_json(setup, stated),
        )


@rule("warning", "accelerate", fixes="unsafe")
def launch_option_loses_to_json(setup: Setup) -> Iterator[Violation]:
    """A flag or plugin argument such as `zero_stage` fills only an `"auto"` in the JSON."""
    for fill in setup.fills:
        asked, written = fill.asked, fill.written
        is_in_file = isinstance(asked, Known) and asked.at == getattr(
            setup.accelerate[f"deepspeed_config.{fill.argument}"], "at", None
        )
        if (
            fill.argument in _BELONG_IN_JSON[1:]
            and isinstance(asked, Known)
            and asked.at
            and not is_in_file
        ) and (
            (isinstance(written, Absent) and asked.value not in ("none", False))
            or (isinstance(written, Known) and str(written.value) != str(asked.value))
        ):
            outcome = (
                f"The JSON's {written.value!r} is used"
                if isinstance(written, Known)
                else "DeepSpeed's default is used"
            )
            yield Violation(
                f'{fill.argument} is {asked.value!r}, but it only fills an "auto" in the '
                f"DeepSpeed JSON. {outcome}, and nothing fails.",
                f'set {fill.key} in the JSON, or make it "auto".',
                [*label(asked, "ignored"), *label(written, "used"), config_label(setup)],
                autofix=in_config(setup, fill.key, "auto"),
            )


@rule("warning", "accelerate")
def nvme_path_not_forwarded(setup: Setup) -> Iterator[Violation]:
    """`accelerate launch` does not pass the NVMe paths on, so offload goes to a folder `none`."""
    for name in ("optimizer", "param") if setup.launcher and setup.config_given_at is None else ():
        assert setup.launcher is not None
        path, device = (
            setup.launcher.options.text(f"offload_{name}_{key}") for key in ("nvme_path", "device")
        )
        if matches(path, "none".__ne__) is True and equals(device, "nvme") is True:
            yield Violation(
                f"offload_{name}_nvme_path never reaches the job. DeepSpeed swaps to a folder "
                "named none in the working directory.",
                "move the offload settings to a DeepSpeed JSON, and name it in "
                "deepspeed_config_file.",
                label(path, "lost"),
            )


@rule("error", "accelerate", fixes="unsafe")
def accumulation_loses_to_config(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, the config's accumulation replaces the Accelerator's. Left out, it is 1."""
    asked = setup.asked_accumulation
    if (
        setup.framework == "accelerate"
        and setup.trains
        and isinstance(asked, Known)
        and asked.value > 1
    ) and holds(on(setup, "deepspeed"), matches(setup.accumulation, asked.value.__ne__)):
        yield Violation(
            f"The Accelerator is to accumulate {asked.value} steps, but DeepSpeed's config "
            f"makes it {known(setup.accumulation)}. The batch is not the one asked for, with "
            "only a log line.",
            'set gradient_accumulation_steps to "auto" in the DeepSpeed config.',
            [*label(asked, "ignored"), *label(setup.accumulation, "used"), config_label(setup)],
            autofix=in_config(setup, "gradient_accumulation_steps", "auto"),
        )


@rule("error", "accelerate", fixes="unsafe")
def optimizer_in_code_and_config(setup: Setup) -> Iterator[Violation]:
    """Accelerate wants a `DummyOptim` exactly when the DeepSpeed config has an optimizer.

    The same holds for `DummyScheduler` and the scheduler.
    """
    if setup.framework != "accelerate" or on(setup, "deepspeed") is not True:
        return
    code = setup.code_optimizer
    for key, dummy, made, name in (
        ("optimizer", "DummyOptim", code, code.value.name if isinstance(code, Known) else ""),
        (
            "scheduler",
            "DummyScheduler",
            setup.code_schedule,
            str(getattr(setup.code_schedule, "value", "")),
        ),
    ):
        block = setup.deepspeed[key]
        if name and name != dummy and holds(present(block)):
            yield Violation(
                f"There is a{'n' * (key[0] == 'o')} {key} in both the code and the DeepSpeed "
                "config. prepare raises a ValueError.",
                f"remove the config's, or use accelerate.utils.{dummy} in the code.",
                [*label(made, "in the code"), *label(block, "in the config")],
                autofix=drop(block, key),
            )
        elif name == "DummyOptim" and holds(absent(block)):
            yield Violation(
                "The code has a DummyOptim, and the DeepSpeed config no optimizer. prepare "
                "raises a ValueError.",
                "use a real optimizer.",
                [*label(made, "the dummy"), config_label(setup)],
            )


@rule("error", "accelerate", fixes="unsafe")
def optimizer_swapped_for_adam(setup: Setup) -> Iterator[Violation]:
    """With optimizer offload, Accelerate replaces any optimizer by DeepSpeed's CPU Adam.

    So does the Trainer. Adam, AdamW, Adagrad and Lion keep their kind; SGD or Adafactor do not.
    """
    code = setup.code_optimizer
    if (
        setup.framework in ("accelerate", "transformers")
        and isinstance(code, Known)
        and isinstance(setup.config_optimizer, Absent)
    ):
        name = code.value.name
        is_kept = any(kind in name.lower() for kind in ("adam", "adagrad", "lion", "dummy"))
        if not is_kept and holds(
            on(setup, "deepspeed"),
            matches(setup.offloads_optimizer),
            matches(setup.demands_cpu_optimizer),
        ):
            yield Violation(
                f"With optimizer offload, {name} is replaced by DeepSpeedCPUAdam. The job trains "
                "with Adam, and nothing fails.",
                'add "zero_force_ds_cpu_optimizer": false to the DeepSpeed config, or drop the '
                "offload.",
                [*label(code, "replaced"), *label(setup.offloads_optimizer, "the offload")],
                autofix=in_config(setup, "zero_force_ds_cpu_optimizer", False),
            )


@rule("error", "accelerate")
def several_models_prepared(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed and FSDP2, `prepare` takes one model."""
    for action in setup.did("prepare") if setup.framework == "accelerate" else ():
        if action.details["models"] > 1 and holds(on(setup, "deepspeed", "fsdp2")):
            yield Violation(
                f"prepare is given {action.details['models']} models, and this engine takes one. "
                "It raises.",
                "prepare the trained model alone, or put both into one module.",
                [(action.at, "the call"), *label(setup.engine, "the engine")],
            )


@rule("error", "accelerate")
def processes_not_divisible(setup: Setup) -> Iterator[Violation]:
    """`num_processes` is the total of all machines, and is rounded down to a share for each."""
    if setup.launcher and setup.launcher.tool == "accelerate":
        total, machines = (
            setup.launcher.options.integer(f"num_{name}") for name in ("processes", "machines")
        )
        if (
            isinstance(total, Known)
            and isinstance(machines, Known)
            and min(total.value, machines.value) > 0
            and total.value % machines.value
        ):
            each = total.value // machines.value
            yield Violation(
                f"{total.value} processes cannot be shared among {machines.value} machines. Each "
                f"starts {each}, so the job has {each * machines.value}.",
                "set num_processes to the number of GPUs of all machines together.",
                [*label(total, "the processes"), *label(machines, "the machines")],
            )


@rule("error", "accelerate")
def loader_sharded_twice(setup: Setup) -> Iterator[Violation]:
    """A loader with a `DistributedSampler` is prepared, which divides its batches once more."""
    for action in setup.did("make-loader", "sharded-twice"):
        if holds(matches(setup.is_distributed)):
            yield Violation(
                "The sampler divides the data among the ranks, and prepare divides each rank's "
                "part again. Most samples are never seen, and nothing fails.",
                "remove the sampler, and use shuffle=True.",
                [(action.at, "the sampler"), (action.details["prepared_at"], "prepared here")],
            )


@rule("warning", "accelerate")
def schedule_runs_per_process(setup: Setup) -> Iterator[Violation]:
    """A prepared scheduler takes one step for each process, and its length counts on just one.

    That is so when the length comes from a loader that is prepared already.
    """
    for action in setup.did("call", "sized-by-shard"):
        if not setup.mentions(
            "num_processes|step_scheduler_with_optimizer|split_batches"
        ) and holds(matches(setup.is_distributed)):
            yield Violation(
                "The schedule's length comes from the prepared loader, which is one rank's "
                "share, but once prepared it advances for every rank at each step. It runs out "
                "early.",
                "multiply its step counts by accelerator.num_processes.",
                [(action.at, "the scheduler"), (action.details["prepared_at"], "prepared here")],
            )
