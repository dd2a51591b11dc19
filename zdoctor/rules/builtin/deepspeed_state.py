"""Rules for weights and optimizer state that DeepSpeed silently loses, mixes up or advances."""

from collections.abc import Iterator

from zdoctor.model import effective
from zdoctor.model.actions import Action
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, Location
from zdoctor.rules.base import (
    Answer,
    Violation,
    absent,
    either,
    equals,
    holds,
    known,
    label,
    matches,
    on,
    rule,
    version_at_least,
)

# These copy the model's weights to DeepSpeed's fp32 copy, or write both.
_UPDATES_COPY = ("refresh_fp32_params", "_restore_from_bit16_weights", "safe_set_*_fp32_param")
_FRAGMENT_FUNCTIONS = ("deepspeed.*safe_get_full_*", "deepspeed.*safe_set_full_*")


def _uses_adam(setup: Setup) -> Answer:
    return matches(effective.optimizer(setup), lambda used: "adam" in used.name.lower())


def _resumed_at(setup: Setup) -> Location | None:
    """Return where the job loads a DeepSpeed checkpoint together with its optimizer state."""
    if isinstance(by_trainer := setup.trait("resumes"), Known):
        return by_trainer.at
    whole = [
        call.at
        for call in setup.calls("DeepSpeedEngine.load_checkpoint", "Accelerator.load_state")
        if not {"load_module_only", "load_optimizer_states"} & call.arguments.values.keys()
    ]
    return next(iter([*whole, *(each.at for each in setup.did("load-weights", "resume"))]), None)


def _is_trained_from(load: Action, setup: Setup) -> bool:
    """Return whether the job goes on to train from these weights, with nothing else restored."""
    later, calls = setup.actions[setup.actions.index(load) :], setup.calls("load_state_dict")
    own = next((call for call in calls if call.at == load.at), None)
    # A load in the training loop, or of the model's own state dict, puts back what was there.
    if own is None or load.loops or "weights" in own.marks:
        return False
    return (
        any(action.kind == "backward" for action in later)
        and not any(action.kind == "joint-save" and "load" in action.name for action in later)
        and not any(call.guards == own.guards and call.order > own.order for call in calls)
    )


@rule("error", "deepspeed")
def weights_loaded_after_initialize(setup: Setup) -> Iterator[Violation]:
    """Weights are loaded into a model that DeepSpeed has already copied, so they are overwritten.

    At stages 1 and 2, and in half precision, the optimizer updates an fp32 copy that DeepSpeed
    makes at initialization. `load_state_dict` does not change that copy, so the first step replaces
    the loaded weights. It is not reported if the job also loads the optimizer's state, or refreshes
    the copy.
    """
    if setup.framework not in ("deepspeed", "accelerate", "fabric"):
        return
    for load in setup.did("load-weights", "into-wrapped"):
        is_half = either(matches(setup.fp16), matches(setup.bf16))
        if _is_trained_from(load, setup) and holds(
            on(setup, "deepspeed"),
            matches(setup.zero_stage, lambda stage: stage < 3),
            either(matches(setup.zero_stage), is_half),
            absent(setup.trait("partly-frozen")),
            absent(setup.model.adapter),
            absent(setup.uses(*_UPDATES_COPY)),
        ):
            yield Violation(
                "The weights are loaded after DeepSpeed has made its fp32 copy of the model. The "
                "first optimizer step overwrites them with that copy, so the job silently trains "
                "from the initial weights.",
                "load the weights before the model is given to DeepSpeed.",
                [(load.at, "the load"), (load.details["wrapped_at"], "DeepSpeed copies it here")],
            )


@rule("note", "deepspeed", since="deepspeed 0.17.6")
def bf16_without_zero_steps_early(setup: Setup) -> Iterator[Violation]:
    """In bf16 at stage 0, DeepSpeed takes an optimizer step on zero gradients at initialization.

    Adam counts that step, so its bias correction is one step ahead and its first updates are
    smaller than under DDP or any other stage.
    """
    conditions = (
        *(on(setup, "deepspeed"), equals(setup.zero_stage, 0), matches(setup.bf16)),
        *(_uses_adam(setup), absent(setup.trait("pipeline"))),
    )
    if setup.framework and setup.trains and all(each is True for each in conditions):
        yield Violation(
            "bf16 is on at ZeRO stage 0, where DeepSpeed takes one optimizer step on zero "
            "gradients at initialization. That shifts Adam's bias correction, so the loss curve "
            "differs from the one under DDP or ZeRO.",
            "use ZeRO stage 1, which also needs less memory.",
            [*label(setup.bf16, "bf16 is enabled"), *label(setup.zero_stage, "stage 0")],
        )


@rule("warning", "deepspeed", until="deepspeed 0.20.4")
def universal_resume_mixes_groups(setup: Setup) -> Iterator[Violation]:
    """A universal checkpoint at stage 3 gives every parameter group the first group's settings.

    This affects DeepSpeed 0.18.0 to 0.20.3. It is reported if the code passes parameter groups to
    its optimizer, or if the Transformers Trainer builds the optimizer with a weight decay, from
    which it exempts biases and norm layers by a second group.
    """
    universal, used = setup.deepspeed.flag("checkpoint.load_universal"), effective.optimizer(setup)
    if effective.uses_config_optimizer(setup) or not version_at_least(setup, "deepspeed 0.18.0"):
        return
    decay = setup.arguments.number("weight_decay")
    by_trainer = setup.framework == "transformers" and matches(decay)
    by_code = matches(used, lambda optimizer: "parameter groups" in optimizer.options)
    if matches(universal) is True and holds(
        equals(setup.zero_stage, 3), either(by_trainer, by_code)
    ):
        lost = (
            f"weight decay of {known(decay):g} then applies to biases and norm layers too"
            if by_trainer is True
            else "other groups silently lose their own learning rate and weight decay"
        )
        yield Violation(
            "At ZeRO stage 3, this DeepSpeed version restores a universal checkpoint by copying "
            f"the first parameter group's settings to every group. The {lost}.",
            "upgrade to DeepSpeed 0.20.4, or resume the original checkpoint on the same number of "
            "GPUs.",
            [
                *label(universal, "the universal checkpoint"),
                *label(decay if by_trainer is True else used, "the parameter groups"),
            ],
        )


@rule("warning", "deepspeed", since="deepspeed 0.18.0")
def nvme_resume_drops_optimizer(setup: Setup) -> Iterator[Violation]:
    """With the optimizer offloaded to NVMe, a resume does not restore Adam's moments.

    DeepSpeed copies the offloaded files back but never loads the optimizer's own state, so the
    optimizer takes itself to be new and resets them. It is reported where the job resumes.
    """
    device = setup.deepspeed.text("zero_optimization.offload_optimizer.device")
    if (
        equals(device, "nvme") is True
        and (resumed_at := _resumed_at(setup))
        and holds(equals(setup.zero_stage, 3), _uses_adam(setup))
    ):
        yield Violation(
            "The optimizer is offloaded to NVMe, and DeepSpeed does not restore its state from a "
            "checkpoint there. After the resume, Adam silently starts again with empty moments.",
            'offload the optimizer to "cpu", or warm the learning rate up again after a resume.',
            [*label(device, "the offload"), (resumed_at, "the job resumes here")],
        )


@rule("warning", "deepspeed")
def round_robin_mixes_up_parameters(setup: Setup) -> Iterator[Violation]:
    """With `round_robin_gradients`, DeepSpeed's `safe_get_full_*` functions return the wrong data.

    That option reorders the parameters in ZeRO's flat buffers, but the map from each parameter to
    its part of the fp32 weights and optimizer state keeps the old order. Training is not affected.
    The `safe_set_full_*` functions use the same map.
    """
    option = setup.deepspeed.flag("zero_optimization.round_robin_gradients")
    if matches(option) is not True:
        return
    # Gradients are looked up in another way.
    calls = [call for call in setup.calls(*_FRAGMENT_FUNCTIONS) if not call.name.endswith("_grad")]
    if calls and holds(
        matches(setup.zero_stage, (1, 2).__contains__), matches(setup.is_distributed)
    ):
        yield Violation(
            f"round_robin_gradients is on, so {calls[0].name.rpartition('.')[2]} silently uses "
            "the wrong part of DeepSpeed's buffers, which belongs to other parameters.",
            "turn round_robin_gradients off.",
            [*label(option, "the option"), (calls[0].at, "the call")],
        )
