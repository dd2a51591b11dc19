"""Rewrite the `trl` command as the `accelerate launch` or `torchrun` command that it runs."""

from __future__ import annotations

from zdoctor.facts import facts
from zdoctor.parsers.tree import Node, Scalar, text_of

_EIGHT_GPUS = "--num_machines 1 --num_processes 8 --mixed_precision bf16"
_FSDP = (
    "--use_fsdp --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP "
    "--fsdp_state_dict_type FULL_STATE_DICT --fsdp_version"
)
# The Accelerate configs that TRL ships, as flags.
SHIPPED_CONFIGS = {
    "fsdp1": f"{_EIGHT_GPUS} {_FSDP} 1",
    "fsdp2": f"{_EIGHT_GPUS} {_FSDP} 2",
    "multi_gpu": f"{_EIGHT_GPUS} --multi_gpu",
    "single_gpu": "--num_processes 1 --mixed_precision bf16",
    "zero1": f"{_EIGHT_GPUS} --use_deepspeed --zero_stage 1 --gradient_accumulation_steps 1",
    "zero2": f"{_EIGHT_GPUS} --use_deepspeed --zero_stage 2",
    "zero3": f"{_EIGHT_GPUS} --use_deepspeed --zero_stage 3 --zero3_save_16bit_model true",
}
# The launchers have these flags too, but the script's parser sees them first.
_THE_SCRIPTS = ("--config", "--debug", "--gradient_accumulation_steps", "--use_cpu")


def expand(words: list[Node], start: int) -> list[Node]:
    """Return a command, whose word at `start` is `trl`, with the launcher's flags moved before it.

    Without any such flag, TRL picks the launcher by the machine, and the command stays as it is.
    """
    known = facts("launchers")
    takes = {**known["torchrun"], **known["accelerate"], "--accelerate_config": "="}
    at, is_accelerate = words[start].at, False
    own: list[Node] = []
    rest: list[Node] = []
    remaining = iter(words[start + 1 :])
    for word in remaining:
        name, has_value, text = (text_of(word) or "").partition("=")
        if name not in takes or name in _THE_SCRIPTS:
            rest.append(word)
            continue
        is_accelerate |= name not in known["torchrun"]
        value: Node | None = Scalar(text, word.at) if has_value else None
        value = value or (next(remaining, None) if takes[name].endswith("=") else None)
        if name != "--accelerate_config":
            own += [Scalar(name, word.at), *filter(None, [value])]
        elif flags := SHIPPED_CONFIGS.get(text_of(value) or ""):
            own[:0] = (Scalar(each, word.at) for each in flags.split())
        elif value:
            own += [Scalar("--config_file", word.at), value]
    launcher = ["accelerate", "launch"] if is_accelerate else ["torchrun"] * bool(own)
    return [*words[:start], *(Scalar(each, at) for each in launcher), *own, words[start], *rest]
