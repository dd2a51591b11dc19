"""Rules for Accelerate's config file, and for an Accelerator under DeepSpeed and FSDP."""

from collections.abc import Iterator

from zdoctor.model import run_length
from zdoctor.model.setup import Optimizer, Setup
from zdoctor.model.values import Absent, Known, Unknown
from zdoctor.rules.autofix import conflicts
from zdoctor.rules.autofix.base import remove_key, set_in_config
from zdoctor.rules.base import (
    Answer,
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

# Options that Accelerate rejects in its own config when a DeepSpeed JSON is given.
_BELONG_IN_JSON = (
    *("gradient_accumulation_steps", "gradient_clipping", "zero_stage", "zero3_save_16bit_model"),
    *("offload_optimizer_device", "offload_param_device"),
    *("offload_optimizer_nvme_path", "offload_param_nvme_path"),
)


@rule("warning", "accelerate")
def section_not_in_force(setup: Setup) -> Iterator[Violation]:
    """A `deepspeed_config` or `fsdp_config` is ignored, because that engine is not selected.

    In an Accelerate config, `distributed_type` selects the engine, and the `--multi_gpu` flag
    overrides it. In the Transformers Trainer, `fsdp_config` takes effect only if `fsdp` is set too.
    The job runs without the sharding that the section describes.
    """
    kind = setup.launcher.options.text("distributed_type") if setup.launcher else Absent()
    for section, wanted in (("deepspeed_config", "DEEPSPEED"), ("fsdp_config", "FSDP")):
        block = setup.accelerate[section]
        if matches(block) is True and holds(matches(kind, wanted.__ne__)):
            yield Violation(
                f"{section} in the Accelerate config is ignored, because the job is launched with "
                f"distributed_type {known(kind)}. The job silently runs without the section's "
                "sharding.",
                f"set distributed_type to {wanted} and do not pass --multi_gpu, or remove "
                f"{section}.",
                [
                    *label(block, "the ignored section", "the section's contents"),
                    *label(kind, "the distributed type"),
                ],
            )
    trainer_section = setup.arguments["fsdp_config"]
    if (
        setup.framework == "transformers"
        and matches(trainer_section) is True
        and matches(setup.arguments["fsdp"]) is False
    ):
        yield Violation(
            "The training arguments set fsdp_config but not fsdp, so the Trainer silently ignores "
            "all of fsdp_config.",
            "set fsdp to true.",
            label(trainer_section, "the ignored section", "the section's contents"),
        )


@rule("error", "accelerate", fixes="safe or unsafe")
def accelerate_fields_beside_json(setup: Setup) -> Iterator[Violation]:
    """The Accelerate config names a DeepSpeed JSON, and also has settings that belong in it.

    Accelerate raises at start-up if its own config sets options such as `zero_stage` or
    `gradient_clipping` next to a DeepSpeed JSON, even when the values agree. That includes
    `mixed_precision`, even as `no`, unless it is given on the command line.
    """
    launcher = setup.launcher
    if (
        launcher is None
        or setup.config_given_at is None
        or equals(launcher.options.text("distributed_type"), "DEEPSPEED") is not True
    ):
        return
    fields = {name: setup.accelerate[f"deepspeed_config.{name}"] for name in _BELONG_IN_JSON}
    precision, effective = setup.accelerate["mixed_precision"], launcher.options["mixed_precision"]
    if (
        isinstance(precision, Known)
        and isinstance(effective, Known)
        and precision.at == effective.at
    ):
        fields["mixed_precision"] = precision
    stated = {name: value for name, value in fields.items() if hasattr(value, "at")}
    if stated:
        yield Violation(
            f"The Accelerate config sets {' and '.join(stated)}, and a DeepSpeed JSON is also "
            "given. Accelerate raises a ValueError at start-up, even if the two files agree.",
            "remove these settings from the Accelerate config, and keep them only in the "
            "DeepSpeed JSON.",
            [
                *[
                    (getattr(value, "at", None), "not allowed with a DeepSpeed JSON")
                    for value in stated.values()
                ],
                config_label(setup),
            ],
            autofix=conflicts.fields_to_json(setup, stated),
        )


@rule("warning", "accelerate", fixes="unsafe")
def launch_option_loses_to_json(setup: Setup) -> Iterator[Violation]:
    """A launch flag or plugin argument such as `zero_stage` is overridden by the DeepSpeed JSON.

    Accelerate uses the flags of `accelerate launch` and the arguments of `DeepSpeedPlugin` only to
    fill keys that are `"auto"` in the JSON. If the JSON has another value, or omits the key, the
    option is silently ignored.
    """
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
                f"silently uses the JSON's value, {written.value!r}"
                if isinstance(written, Known)
                else "silently uses DeepSpeed's default, as the JSON omits the key"
            )
            yield Violation(
                f"Accelerate is given {fill.argument}={asked.value!r}, but applies that only if "
                f'{fill.key} is "auto" in the DeepSpeed JSON. The job {outcome}.',
                f'set {fill.key} to "auto" in the DeepSpeed JSON, or write the value there.',
                [
                    *label(asked, "the ignored value"),
                    *label(written, "the value that is used"),
                    config_label(setup),
                ],
                autofix=set_in_config(setup, fill.key, "auto"),
            )


@rule("warning", "accelerate")
def nvme_path_not_forwarded(setup: Setup) -> Iterator[Violation]:
    """`accelerate launch` does not pass the NVMe offload paths on to the job.

    Without a DeepSpeed JSON, `offload_optimizer_nvme_path` and `offload_param_nvme_path` are lost.
    DeepSpeed then offloads to a directory named `none` in the working directory.
    """
    for name in ("optimizer", "param") if setup.launcher and setup.config_given_at is None else ():
        assert setup.launcher is not None
        path, device = (
            setup.launcher.options.text(f"offload_{name}_{key}") for key in ("nvme_path", "device")
        )
        if matches(path, "none".__ne__) is True and equals(device, "nvme") is True:
            yield Violation(
                f"accelerate launch does not pass offload_{name}_nvme_path on to the job. "
                'DeepSpeed offloads to a directory named "none" in the working directory instead.',
                "move the offload settings to a DeepSpeed JSON, and set deepspeed_config_file to "
                "its path.",
                label(path, "the ignored path"),
            )


@rule("error", "accelerate", fixes="unsafe")
def accumulation_loses_to_config(setup: Setup) -> Iterator[Violation]:
    """The DeepSpeed config overrides the Accelerator's `gradient_accumulation_steps`.

    The Accelerator's value is used only if the key is `"auto"` in the DeepSpeed config. If the
    config omits the key, the value is 1. Accelerate only logs the change, and the job trains with a
    different global batch size than intended.
    """
    asked = setup.asked_accumulation
    if (
        setup.framework == "accelerate"
        and setup.trains
        and isinstance(asked, Known)
        and asked.value > 1
    ) and holds(on(setup, "deepspeed"), matches(setup.accumulation, asked.value.__ne__)):
        is_omitted = absent(setup.deepspeed["gradient_accumulation_steps"]) is True
        yield Violation(
            f"gradient_accumulation_steps is {asked.value} in the Accelerator, but "
            f"{known(setup.accumulation)}{' (the default)' if is_omitted else ''} in the "
            "DeepSpeed config, which takes precedence. The job trains with a different global "
            "batch size than intended, and Accelerate only logs the change.",
            'set gradient_accumulation_steps to "auto" in the DeepSpeed config.',
            [
                *label(asked, "the Accelerator's value"),
                *label(setup.accumulation, "the DeepSpeed config's value"),
                config_label(setup),
            ],
            autofix=set_in_config(setup, "gradient_accumulation_steps", "auto"),
        )


@rule("error", "accelerate", fixes="unsafe")
def optimizer_in_code_and_config(setup: Setup) -> Iterator[Violation]:
    """Under Accelerate, both the code and the DeepSpeed config define an optimizer, or neither.

    The code must use `DummyOptim` if the DeepSpeed config has an optimizer, and a real optimizer if
    it has none. Likewise, the code must use `DummyScheduler` if the config has a scheduler.
    Otherwise `accelerator.prepare` raises.
    """
    if setup.framework != "accelerate" or on(setup, "deepspeed") is not True:
        return
    code = setup.code_optimizer
    for key, dummy, in_code, name in (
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
                f"Both the code and the DeepSpeed config define the {key}. accelerator.prepare "
                "raises a ValueError.",
                f"remove the {key} from the DeepSpeed config, or use accelerate.utils.{dummy} in "
                "the code.",
                [
                    *label(in_code, f"the code's {key}"),
                    *label(block, f"the DeepSpeed config's {key}"),
                ],
                autofix=remove_key(block, key),
            )
        elif name == "DummyOptim" and holds(absent(block)):
            yield Violation(
                "The code uses DummyOptim, but the DeepSpeed config defines no optimizer. "
                "accelerator.prepare raises a ValueError.",
                "use a real optimizer in the code.",
                [*label(in_code, "the DummyOptim"), config_label(setup)],
            )


def _becomes_adam(optimizer: Optimizer) -> Answer:
    """Test whether Accelerate has no CPU version of the optimizer, and so falls back to Adam."""
    name, bits = optimizer.name, optimizer.options.get("optim_bits", 32)
    if name in ("lion_32bit", "paged_lion_32bit"):
        return False
    if name in ("Lion", "Lion32bit") and optimizer.package == "bitsandbytes":
        return Unknown("the optimizer's optim_bits") if bits is None else bits != 32
    return not any(kind in name.lower() for kind in ("adam", "adagrad", "dummy"))


@rule("error", "accelerate", fixes="unsafe")
def optimizer_swapped_for_adam(setup: Setup) -> Iterator[Violation]:
    """With optimizer offload, Accelerate silently replaces the optimizer with `DeepSpeedCPUAdam`.

    So does the Transformers Trainer. Adam, AdamW, Adagrad and the 32-bit Lion of bitsandbytes keep
    their algorithm and are not reported. Any other optimizer, such as SGD, Adafactor or another
    Lion, becomes Adam.
    """
    code = setup.code_optimizer
    if (
        setup.framework in ("accelerate", "transformers")
        and isinstance(code, Known)
        and isinstance(setup.config_optimizer, Absent)
    ):
        name = code.value.name
        if holds(
            _becomes_adam(code.value),
            on(setup, "deepspeed"),
            matches(setup.offloads_optimizer),
            matches(setup.demands_cpu_optimizer),
        ):
            yield Violation(
                f"Optimizer offload is on, so {name} is silently replaced with DeepSpeedCPUAdam. "
                "The job trains with Adam.",
                'add "zero_force_ds_cpu_optimizer": false to the DeepSpeed config, or turn '
                "optimizer offload off.",
                [
                    *label(code, "the optimizer that is replaced"),
                    *label(setup.offloads_optimizer, "the optimizer offload"),
                ],
                autofix=set_in_config(setup, "zero_force_ds_cpu_optimizer", False),
            )


@rule("error", "accelerate")
def several_models_prepared(setup: Setup) -> Iterator[Violation]:
    """`accelerator.prepare` is given several models, but DeepSpeed and FSDP2 accept only one."""
    for action in setup.did("prepare") if setup.framework == "accelerate" else ():
        if action.details["models"] > 1 and holds(on(setup, "deepspeed", "fsdp2")):
            engine = "DeepSpeed" if known(setup.engine) == "deepspeed" else "FSDP2"
            yield Violation(
                f"accelerator.prepare is given {action.details['models']} models, but accepts "
                f"only one under {engine}. The call raises.",
                "prepare only the model that is trained, or combine the models in one nn.Module.",
                [(action.at, "the call"), *label(setup.engine, "the engine")],
            )


@rule("error", "accelerate")
def processes_not_divisible(setup: Setup) -> Iterator[Violation]:
    """Accelerate's `num_processes` is not a multiple of `num_machines`.

    `num_processes` is the total over all machines. Accelerate divides it by `num_machines` and
    rounds down, so the job starts fewer processes than requested.
    """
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
                f"num_processes is {total.value}, which is not a multiple of num_machines "
                f"({machines.value}). Each machine starts {each}, so the job has only "
                f"{each * machines.value} in total.",
                "set num_processes to the total number of GPUs on all machines.",
                [
                    *label(total, "the number of processes"),
                    *label(machines, "the number of machines"),
                ],
            )


@rule("error", "accelerate")
def loader_sharded_twice(setup: Setup) -> Iterator[Violation]:
    """A DataLoader with a `DistributedSampler` is sharded again by `accelerator.prepare`.

    Each rank then reads only a fraction of its own shard, and the remaining samples are silently
    skipped.
    """
    for action in setup.did("make-loader", "sharded-twice"):
        if holds(matches(setup.is_distributed)):
            yield Violation(
                "The DistributedSampler shards the data across the ranks, and accelerator.prepare "
                "shards each rank's part again. Most samples are silently skipped.",
                "remove the sampler, and use shuffle=True.",
                [
                    (action.at, "the sampler"),
                    (action.details["prepared_at"], "the loader is prepared here"),
                ],
            )


@rule("warning", "accelerate")
def schedule_runs_per_process(setup: Setup) -> Iterator[Violation]:
    """A prepared scheduler steps once per process, so the learning rate schedule ends early.

    After `accelerator.prepare`, each call of `scheduler.step()` advances the schedule by
    `num_processes` steps. This is reported when the schedule's length is computed from a loader
    that is already prepared, since that loader counts only one rank's batches, and when it equals
    the number of steps in the training loop.
    """
    call, steps = run_length.scheduler_call(setup), setup.loop.steps
    is_prepared = setup.framework == "accelerate" and present(setup.code_schedule) is True
    if (
        call
        and is_prepared
        and isinstance(steps, Known)
        and not setup.did("call", "sized-by-shard")
    ):
        total = run_length.scheduler_steps(call, "num_training_steps")
        pace = run_length.scheduler_pace(setup, call)
        if equals(total, steps.value) is True and holds(matches(pace, lambda ranks: ranks > 1)):
            yield Violation(
                f"The schedule and the training loop are both {steps.value} steps long, but a "
                f"prepared scheduler advances once for each of the {known(pace)} processes at "
                f"every step. The schedule ends at step {steps.value // known(pace)}.",
                "multiply the scheduler's step counts by accelerator.num_processes.",
                [*label(total, "the schedule's length"), *label(pace, "the processes")],
            )
    for action in setup.did("call", "sized-by-shard"):
        steps_once = setup.uses(*run_length.CHANGES_SCHEDULER_PACE)
        if holds(matches(setup.is_distributed), absent(steps_once)):
            yield Violation(
                "The schedule's length is computed from the prepared loader, which counts only "
                "one rank's batches. A prepared scheduler advances once per process at every "
                "step, so the schedule ends early.",
                "multiply the scheduler's step counts by accelerator.num_processes.",
                [(action.at, "the scheduler"), (action.details["prepared_at"], "prepared here")],
            )
