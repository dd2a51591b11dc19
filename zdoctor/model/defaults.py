"""Decides whether a default is known to be in force, or something unseen may have replaced it."""

from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, Unknown, Value, known_or

SCRIPT_NEEDED = Unknown("the training script, which was not read")
# The code may do these by itself, where the framework's setting is left at its default.
_DONE_BY_CODE = {
    "clipping": (
        *("*clip_grad*", "*grad_clip*", "*clip_by*", "max_grad_norm=", "register_hook"),
        *("grad.clamp*", "grad.data.clamp*", "grad.mul_", "grad.data.mul_", "grad.div_"),
    ),
    "precision": (
        *("autocast", "half", "bfloat16", "float16", "double", "MixedPrecision*"),
        *("*Precision", "*PrecisionPlugin", "ACCELERATE_MIXED_PRECISION="),
    ),
    "accumulation": ("GradientAccumulationScheduler", "GradientAccumulationPlugin"),
}
# A subclass of the Transformers Trainer builds these in the hooks that it overrides.
SCHEDULER_HOOKS = ("create_scheduler", "create_optimizer_and_scheduler")
_BUILT_BY_HOOKS = {
    "optimizer": ("create_optimizer", "create_optimizer_and_scheduler"),
    "learning_rate": ("create_optimizer", "create_optimizer_and_scheduler"),
    "schedule": SCHEDULER_HOOKS,
    "warmup": SCHEDULER_HOOKS,
}
_SET_BY_DEEPSPEED = ("precision", "optimizer", "schedule", "warmup", "clipping")


def in_force(setup: Setup, name: str, default: Known[object]) -> Value[object]:
    """Return the default of the setting `name`, or an Unknown that says what may replace it."""
    # These are computed from other values, or cannot be changed outside the files that were read.
    is_config_stage = name == "sharding" and setup.deepspeed.at is not None
    if name in ("world_size", "global_batch") or is_config_stage or setup.framework == "espnet":
        return default
    if not setup.has_script:
        return SCRIPT_NEEDED
    if setup.framework == "transformers":
        return _replaced_in_trainer(setup, name) or _done_by_code(setup, name) or default
    if known_or(setup.engine, None) == "deepspeed":
        return default
    if isinstance(setup.engine, Unknown) and name in (*_SET_BY_DEEPSPEED, "accumulation"):
        return setup.engine
    return _done_by_loop(setup, name) or _done_by_code(setup, name) or default


def _replaced_in_trainer(setup: Setup, name: str) -> Unknown | None:
    # A script that is checked without its launch command is taken to run as it is written.
    may_be_deepspeed = setup.launcher or isinstance(setup.arguments["deepspeed"], Unknown)
    if isinstance(setup.engine, Unknown) and may_be_deepspeed and name in _SET_BY_DEEPSPEED:
        return setup.engine
    for hook in _BUILT_BY_HOOKS.get(name, ()):
        if hook in setup.hooks:
            return Unknown(f"to know what {hook} builds at {setup.hooks[hook]}")
    if name in _BUILT_BY_HOOKS and "optimizers" in setup.trainer_arguments.values:
        return Unknown("to know what the Trainer is given as optimizers")
    return None


def _done_by_loop(setup: Setup, name: str) -> Unknown | None:
    """A loop that does its own optimization has no default unless all of it was followed."""
    is_manual = isinstance(setup.trait("manual-optimization"), Known)
    if name == "clipping" and (clips := setup.did("clip")):
        return Unknown(f"the threshold of the clipping at {clips[0].at}")
    if name == "accumulation" and (
        is_manual
        or (setup.framework == "accelerate" and isinstance(setup.loop.accumulation, Absent))
    ):
        return Unknown("to know how the training loop accumulates gradients")
    is_followed = setup.did("backward") and setup.did("step")
    if name in ("clipping", "precision") and setup.framework != "lightning" and not is_followed:
        return Unknown("the training loop, which could not be followed to its optimizer step")
    return None


def _done_by_code(setup: Setup, name: str) -> Unknown | None:
    if name not in _DONE_BY_CODE or (name, setup.framework) == ("clipping", "transformers"):
        return None
    if known_or(setup.engine, None) == "deepspeed":
        return None
    found = setup.uses(*_DONE_BY_CODE[name])
    if isinstance(found, Known):
        word = found.value.rstrip("=").rpartition(".")[2]
        return Unknown(f"to know what {word} does to it at {found.at}")
    return found if isinstance(found, Unknown) else None
