"""Rules for PEFT adapters."""

import re
from collections.abc import Iterator
from fnmatch import fnmatch

from zdoctor.model.setup import Setup
from zdoctor.model.spec import AdapterSpec
from zdoctor.model.spelling import nearest
from zdoctor.model.values import Absent, Known, Unknown, Value, known_or
from zdoctor.rules.base import (
    Label,
    Violation,
    absent,
    either,
    equals,
    holds,
    label,
    matches,
    on,
    present,
    rule,
    version_at_least,
)

# The names that models give their input embeddings.
_EMBEDDINGS = ("*embed*", "*wte*", "*shared*")
# The modules that sit at the top of a model, so that their bare name is their whole path.
_TOP_LEVEL = ("lm_head", "score", "classifier", "embed_out", "output", "proj_out")
_UNFREEZES = ("requires_grad=", "requires_grad_", "set_requires_grad")
_GATHERS = ("GatheredParameters", "unwrap_model_for_generation", "gather_params_ctx")


def _adapter(setup: Setup) -> AdapterSpec | None:
    adapter = setup.model.adapter
    return adapter.value if isinstance(adapter, Known) and setup.trains else None


@rule("error", "peft")
def target_modules_not_found(setup: Setup) -> Iterator[Violation | Unknown]:
    """`target_modules` or `modules_to_save` names a module that the model does not have.

    PEFT raises if no target is found, and silently skips a missing name if another one is found.
    It also raises if `target_modules` is left out for a type of model that it has no default for.

    The model's type comes from the `config.json` in its folder or in the Hugging Face cache.
    Without that file, and for a model with its own code, the rule is undecided.
    """
    adapter = _adapter(setup)
    if adapter is None or known_or(adapter.method, "") not in ("lora", "ia3", "adalora"):
        return
    if isinstance(adapter.targets, Known) and isinstance(adapter.targets.value, str):
        yield from _bad_pattern(adapter.targets.value, label(adapter.targets, "one string"))
        return
    if isinstance(adapter.targets, Unknown):
        return
    from zdoctor.facts import architectures

    release = setup.releases.get("transformers")
    found = architectures.architecture_of(setup.model, release.version if release else None)
    if not isinstance(found, Known):
        if isinstance(found, Unknown) and isinstance(adapter.targets, Known):
            yield found
        return
    kind, modules = found.value.model_type, found.value.modules
    model_labels = [*label(setup.model.name, "the model"), (found.at, f"its type is {kind}")]
    has_parameters = not isinstance(adapter.options["target_parameters"], Absent)
    if isinstance(adapter.targets, Absent):
        is_lora = equals(adapter.method, "lora") is True and found.at == setup.model.config.at
        if is_lora and not has_parameters and not architectures.has_lora_default(kind):
            yield Violation(
                f"target_modules is not set, and PEFT has no default for the model type {kind}. "
                "It raises a ValueError.",
                'list the modules to adapt, or set target_modules to "all-linear".',
                [(adapter.options.at, "the adapter's config"), *model_labels],
            )
        return
    for key, listed in (
        ("target_modules", adapter.targets),
        ("modules_to_save", adapter.modules_to_save),
    ):
        names = known_or(listed, ())
        missing = [name for name in names if not _may_name_a_module(name, modules, key)]
        if not missing:
            continue
        raises = key == "target_modules" and len(missing) == len(names) and not has_parameters
        meant = nearest(missing[0], sorted(modules - {*names}))
        yield Violation(
            f"{key} has {', '.join(missing)}, but a {kind} model has no such module. "
            + ("PEFT raises a ValueError." if raises else "PEFT silently trains only the others."),
            f"did you mean {meant}?" if meant and len(missing) == 1 else _choices(modules, key),
            [*label(listed, key), *model_labels],
            "error" if raises else "warning",
        )


def _may_name_a_module(name: str, modules: frozenset[str], key: str) -> bool:
    """Return whether PEFT may match `name`, which is the end of a module's dotted path."""
    last = next((part for part in reversed(name.split(".")) if not part.isdigit()), "")
    if key == "modules_to_save":
        # These names need not start at a dot.
        return any(module.endswith(last) for module in modules)
    return not last or last in modules or name == "all-linear"


def _choices(modules: frozenset[str], key: str) -> str:
    pattern = "proj|dense|attn$|fc|query|key|value" if key == "target_modules" else "embed|head|wte"
    names = [name for name in sorted(modules) if re.search(pattern, name) and name != "self_attn"]
    return f"name this model's modules, such as {', '.join(names[:8] or sorted(modules)[:8])}."


def _bad_pattern(text: str, labels: list[Label]) -> Iterator[Violation]:
    """Report a string that is meant as one or more names, but that PEFT reads as a pattern."""
    if re.fullmatch(r"[\w,| ]+", text) and not set(text.split("|")) & set(_TOP_LEVEL):
        names = re.findall(r"\w+", text)
        yield Violation(
            f"target_modules is the string {text!r}. PEFT reads a string as a regular expression "
            "that must match a module's whole path, finds no such module, and raises a ValueError.",
            'write "all-linear".'
            if text in ("all", "all_linear")
            else f"pass a list, {names}, or a pattern, '.*({'|'.join(names)})'.",
            labels,
        )


@rule("error", "peft")
def saved_adapter_is_frozen(setup: Setup) -> Iterator[Violation]:
    """A saved adapter is loaded without `is_trainable=True`, and then trained.

    PEFT loads an adapter for inference by default, so the model has nothing to train.
    """
    adapter = _adapter(setup)
    if (
        adapter
        and equals(adapter.is_trainable, False) is True
        and setup.framework == "transformers"
        and setup.did("collective", "train")
        and holds(absent(setup.uses(*_UNFREEZES, "set_adapter", "enable_adapter*")))
    ):
        yield Violation(
            "The adapter is loaded for inference, so all of the model's parameters are frozen. "
            "Training either raises, or runs without changing any weight.",
            "pass is_trainable=True where a saved adapter is loaded, and leave inference_mode off.",
            [*label(adapter.is_trainable, "frozen here"), (setup.at, "trained here")],
        )


@rule("error", "peft")
def merge_under_zero3(setup: Setup) -> Iterator[Violation]:
    """`merge_and_unload` is called on a model whose weights ZeRO-3 has partitioned.

    Outside a forward pass, each large weight is an empty tensor. The merge either raises, or
    silently gives a model that is saved with empty tensors.
    """
    for action in setup.did("call", "merge-adapter")[:1]:
        if holds(on(setup, "deepspeed"), equals(setup.zero_stage, 3)) and holds(
            absent(setup.uses(*_GATHERS))
        ):
            yield Violation(
                "merge_and_unload is called at ZeRO stage 3, where each rank holds empty "
                "placeholders for the weights. After all of training, the merge raises or the "
                "merged model is saved with empty tensors.",
                "save only the adapter here, and merge it in a separate script without DeepSpeed.",
                [(action.at, "merged here"), *label(setup.zero_stage, "stage 3")],
            )


@rule("error", "peft", since="torch 2.10", until="transformers 5.1")
def empty_group_breaks_scheduler(setup: Setup) -> Iterator[Violation]:
    """With LoRA under DeepSpeed, the Trainer's scheduler has one parameter group too many.

    LoRA trains no bias or norm, so the group without weight decay is empty, and DeepSpeed removes
    it after the scheduler is created. From torch 2.10, the scheduler raises on that mismatch.
    Transformers 5.1 creates the scheduler later.
    """
    adapter = _adapter(setup)
    if not (
        adapter
        and equals(adapter.method, "lora") is True
        and isinstance(setup.trainer_class, Known)
        and on(setup, "deepspeed") is True
        and not any(hook.startswith("create_") for hook in setup.hooks)
    ):
        return
    options, releases = adapter.options, setup.releases
    sources = {releases[name].source for name in ("torch", "transformers") if name in releases}
    if holds(
        absent(setup.config_optimizer),
        absent(setup.config_schedule),
        absent(adapter.modules_to_save),
        either(absent(options["bias"]), equals(options["bias"], "none")),
        either(absent(options["lora_bias"]), equals(options["lora_bias"], False)),
        # For the other tasks, PEFT also trains the model's head, which may have a bias.
        either(absent(options["task_type"]), matches(options.text("task_type"), _is_generative)),
    ) and holds(absent(setup.uses(*_UNFREEZES))):
        yield Violation(
            "LoRA leaves the Trainer's parameter group without weight decay empty, and DeepSpeed "
            "removes it. The scheduler's first step raises \"zip() argument 2 is longer than "
            'argument 1".',
            "use Transformers 5.1 or later, or torch before 2.10, or put a scheduler in the "
            "DeepSpeed config.",
            [*label(setup.model.adapter, "the adapter"), *label(setup.engine, "DeepSpeed")],
            # Versions from different sources may never be installed together.
            "error" if len(sources) == 1 else "warning",
        )


def _is_generative(task: str) -> bool:
    return task.endswith("_LM")


@rule("warning", "peft")
def new_tokens_frozen(setup: Setup) -> Iterator[Violation]:
    """Tokens are added and the embeddings are resized, but the adapter leaves them frozen.

    The new rows keep their initial values, so the model can neither read nor predict these tokens
    well. A new padding token alone is not reported.
    """
    adapter, added = _adapter(setup), setup.data.added_tokens
    if not (
        adapter
        and present(added) is True
        and matches(setup.model.embeddings_resized) is True
        and equals(adapter.method, "lora") is True
    ):
        return
    if holds(
        _leaves_embeddings(adapter.modules_to_save),
        _leaves_embeddings(adapter.targets),
        absent(adapter.options["trainable_token_indices"]),
    ) and holds(absent(setup.uses(*_UNFREEZES))):
        yield Violation(
            "Tokens are added, but the adapter trains neither the embeddings nor these tokens' "
            "rows. The new rows silently keep their initial values.",
            'set modules_to_save=["embed_tokens", "lm_head"], under this model\'s names, '
            "or pass the new token ids as trainable_token_indices.",
            [
                *label(added, "added here"),
                *label(setup.model.embeddings_resized, "resized here"),
                (adapter.options.at, "the adapter's config"),
            ],
        )


def _leaves_embeddings(listed: Value[tuple[str, ...] | str]) -> bool | Unknown:
    def lacks(names: tuple[str, ...] | str) -> bool:
        each = [names] if isinstance(names, str) else names
        return not any(fnmatch(name, pattern) for name in each for pattern in _EMBEDDINGS)

    return either(absent(listed), matches(listed, lacks))


@rule("error", "peft")
def reentrant_checkpointing_with_adapter(setup: Setup) -> Iterator[Violation]:
    """Reentrant gradient checkpointing is used on a model with an adapter.

    It is the default before Transformers 5, and fails in two ways. For a PeftModel, the Trainer
    turns DDP's `find_unused_parameters` on, which raises with reentrant checkpointing. And before
    Transformers 5, no gradient flows through frozen embeddings into a checkpointed layer, unless
    `enable_input_require_grads` is called.
    """
    model, adapter = setup.model, _adapter(setup)
    mode = model.gradient_checkpointing
    if not (
        adapter and equals(mode, "reentrant") is True and equals(adapter.method, "lora") is True
    ):
        return
    labels = [*label(mode, "reentrant checkpointing"), *label(model.adapter, "the adapter")]
    fix = 'set gradient_checkpointing_kwargs={"use_reentrant": False}'
    is_trl = known_or(setup.trainer_class, "").startswith("trl.")
    if (
        not is_trl
        and not version_at_least(setup, "transformers 5.0")
        and holds(
            either(absent(model.inputs_require_grad), equals(model.inputs_require_grad, False)),
            _leaves_embeddings(adapter.modules_to_save),
            _leaves_embeddings(adapter.targets),
        )
        and holds(absent(setup.uses("enable_input_require_grads", *_UNFREEZES)))
    ):
        yield Violation(
            "The embeddings are frozen, so the inputs of the checkpointed layers need no gradient, "
            "and reentrant checkpointing computes none for the adapter. The first backward pass "
            "raises, or silently trains only the layers after the last checkpoint.",
            f"{fix}, or call model.enable_input_require_grads().",
            labels,
        )
    elif (
        isinstance(setup.trainer_class, Known)
        and _is_peft_model(setup)
        and holds(
            on(setup, "ddp"),
            matches(setup.is_distributed),
            either(absent(setup.finds_unused), matches(setup.finds_unused)),
            either(*(test(setup.arguments.flag("ddp_static_graph")) for test in (absent, _is_off))),
        )
        and holds(absent(setup.uses("_set_static_graph", "static_graph=")))
    ):
        yield Violation(
            "DDP has find_unused_parameters on, which is the Trainer's default for a PeftModel. "
            'With reentrant checkpointing, the first backward pass raises "Expected to mark a '
            'variable ready only once".',
            f"{fix}, or set ddp_find_unused_parameters=False.",
            [*labels, *label(setup.finds_unused, "find_unused_parameters")],
        )


def _is_off(switch: Value[bool]) -> bool | Unknown:
    return equals(switch, False)


def _is_peft_model(setup: Setup) -> bool:
    return not setup.calls("add_adapter", "load_adapter", "inject_adapter_in_model")
