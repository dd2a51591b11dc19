"""Rules for the launch command: torchrun, deepspeed, accelerate launch or plain Python."""

import re
from collections.abc import Iterator

from zdoctor.model.launch import Launcher
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Known, Location, Unknown, known_or
from zdoctor.rules.base import Answer, Violation, absent, holds, label, matches, present, rule

_LAUNCHER_FLAGS = {
    "torchrun": ("nproc_per_node", "nnodes"),
    "deepspeed": ("num_gpus", "include", "hostfile"),
    "accelerate": ("config_file", "num_processes", "multi_gpu"),
}
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_SETS_RANK = ("RANK=", "WORLD_SIZE=", "environ.?=", "submitit.*", "idr_*")
# With one of these, the script's flags are not only those of its `add_argument` calls.
_OTHER_PARSERS = (
    *("HfArgumentParser", "TrlParser", "*CLI", "sys.argv", "fire.*", "click.*", "typer.*"),
    *("tyro.*", "draccus.*", "jsonargparse.*", "simple_parsing.*", "absl.*"),
)
_READ_BY_RANKS = re.compile(r"CUDA_VISIBLE_DEVICES|PL_DEEPSPEED_CONFIG_PATH|NCCL_\w+")


def launched_by(setup: Setup, *tools: str) -> Launcher | None:
    """Return the job's launch command, if it has one that uses one of `tools` (default: any)."""
    launcher = setup.launcher
    is_command = launcher is not None and not isinstance(launcher.script, Absent)
    return launcher if launcher and is_command and (not tools or launcher.tool in tools) else None


@rule("error", "launchers")
def command_cut_short(setup: Setup) -> Iterator[Violation]:
    """A line of the launch command does not end in a backslash, so the flags after it are lost.

    A space after the backslash, or a comment between the lines, has the same effect.
    """
    if setup.launcher and (at := setup.launcher.cut_off_at):
        yield Violation(
            "The launch command ends before this line, so the job runs without the remaining "
            "arguments. The shell reports an error only after the job has finished.",
            "end the previous line with a backslash, with no space or comment after it.",
            [
                (at, "not part of the command"),
                (at._replace(line=max(at.line - 1, 1), column=1), "the command ends here"),
            ],
        )


@rule("error", "launchers")
def stray_character(setup: Setup) -> Iterator[Violation]:
    """A script has a pasted dash, curly quote or no-break space in place of the plain character.

    Word processors, chat programs and web pages substitute these, and neither the shell nor an
    argument parser knows them. A backslash that ends up as an argument is reported too. The finding
    is a warning if the character is outside the launch command and the variables.
    """
    strays = setup.launcher.stray_characters if setup.launcher else ()
    for stray in {each.at[:2]: each for each in reversed(strays)}.values():
        yield Violation(
            *_stray_message(stray.character),
            [(stray.at, "here")],
            "error" if stray.is_vital else "warning",
        )


def _stray_message(character: str) -> tuple[str, str]:
    if character == "\\":
        return (
            "This backslash is passed to the program as an argument, since it is in single quotes "
            "or has a space after it. An argument parser rejects it.",
            "remove the backslash.",
        )
    import unicodedata  # Few checks get here, and every import costs time.

    name = f"U+{ord(character):04X} ({unicodedata.name(character, 'unnamed').lower()})"
    if "quotation" in name:
        effect, plain = "quotes nothing, and becomes part of the value", "straight quotes"
    elif unicodedata.category(character) in ("Pd", "Sm"):
        effect, plain = "is not a hyphen, so the flag is rejected or ignored", "hyphens"
    else:
        effect, plain = "separates nothing, and becomes part of a word", "ordinary spaces"
    return f"The character {name} {effect}.", f"retype it with {plain}."


@rule("error", "launchers")
def launcher_flag_after_script(setup: Setup) -> Iterator[Violation | Unknown]:
    """A launcher flag comes after the script's name, so it is passed to the script instead."""
    if launcher := launched_by(setup, *_LAUNCHER_FLAGS):
        for name in _LAUNCHER_FLAGS[launcher.tool]:
            flag = launcher.script_flags[name]
            if not isinstance(flag, Known) or getattr(launcher.options[name], "at", None):
                continue
            if isinstance(is_own := _script_takes(setup, name, flag.at), Unknown):
                yield is_own
            elif not is_own:
                yield Violation(
                    f"--{name} comes after the script's name, so {launcher.tool} never sees it "
                    "and starts the job with the default value.",
                    "move it before the script's name.",
                    label(flag, "passed to the script"),
                    "error" if setup.framework or launcher.tool == "torchrun" else "warning",
                )


def _script_takes(setup: Setup, name: str, at: Location | None) -> Answer:
    """Test whether the script has a flag of this name itself."""
    if setup.launcher and at in setup.launcher.refused_at:
        return False
    spellings = (f"--{name}", f"--{name.replace('_', '-')}")
    flags = (call.arguments[n] for call in setup.calls("add_argument", "option") for n in "012")
    if any(known_or(flag, None) in spellings for flag in flags):
        return True
    if absent(setup.uses(*_OTHER_PARSERS)) is True:
        return False
    return Unknown(f"to know whether the script has its own --{name} flag")


@rule("error", "launchers")
def launcher_given_python(setup: Setup) -> Iterator[Violation]:
    """The launcher is given `python` as its script."""
    launcher = launched_by(setup, *_LAUNCHER_FLAGS)
    if launcher and matches(launcher.script, re.compile(r"python[\d.]*").fullmatch) is True:
        yield Violation(
            f"{launcher.tool} starts Python itself, so it looks for a script named python. Every "
            "rank fails immediately.",
            "remove the word python.",
            label(launcher.script, "the script"),
        )


@rule("error", "launchers")
def local_rank_not_accepted(setup: Setup) -> Iterator[Violation]:
    """The launcher passes a local rank flag that the script's argument parser does not define.

    `deepspeed` adds `--local_rank`. `torch.distributed.launch` adds `--local-rank`, with a hyphen.
    """
    for flag in setup.stray_flags:
        instead = (
            "pass --no_local_rank to deepspeed" if flag.name == "--local_rank" else "use torchrun"
        )
        yield Violation(
            f"The launcher adds {flag.name} to the script's arguments, and the script's parser "
            "rejects it. Every rank exits immediately.",
            f'call add_argument("{flag.name}", type=int) on the parser, or {instead}.',
            [(flag.at, "the launcher"), (flag.also_at, "the parser")],
        )


@rule("error", "launchers")
def launcher_missing(setup: Setup) -> Iterator[Violation]:
    """A script that joins a process group is started with plain `python`, which sets no rank."""
    launcher = launched_by(setup, "python")
    if launcher is None or setup.framework != "torch":
        return
    for call in setup.calls("os.environ[]"):
        name = known_or(call.arguments["0"], "")
        is_needed = name in _RANK_VARIABLES and not call.guards and "try" not in call.within
        if is_needed and holds(
            absent(launcher.environment[name]), absent(setup.uses(f"{name}=", *_SETS_RANK))
        ):
            yield Violation(
                f"The script reads {name}, which a launcher sets, but it is started with plain "
                "python. It raises a KeyError.",
                "start the script with torchrun.",
                [(launcher.at, "the command"), (call.at, "read here")],
            )
            return
    for action in setup.did("init-group"):
        if (
            action.details["needs_launcher"]
            and not action.guards
            and holds(absent(launcher.environment["RANK"]), absent(setup.uses(*_SETS_RANK)))
        ):
            yield Violation(
                "init_process_group needs a launcher to set RANK and WORLD_SIZE, but the script "
                "is started with plain python. The call raises a ValueError.",
                "start the script with torchrun.",
                [(launcher.at, "the command"), (action.at, "the call")],
            )


@rule("error", "launchers")
def stale_local_rank(setup: Setup) -> Iterator[Violation]:
    """`LOCAL_RANK` is exported, so Lightning assumes that the other ranks are already started."""
    launcher = launched_by(setup, "python")
    if (
        launcher
        and not launcher.allocation
        and matches(setup.devices, lambda count: count > 1) is True
    ) and (
        present(variable := launcher.environment["LOCAL_RANK"]) is True
        and absent(launcher.environment["WORLD_SIZE"]) is True
    ):
        yield Violation(
            "LOCAL_RANK is exported, so Lightning does not start the other ranks. The only "
            "process waits for them until it times out.",
            "unset LOCAL_RANK.",
            [*label(variable, "exported here"), *label(setup.devices, "the devices")],
        )


@rule("warning", "launchers")
def variable_not_exported(setup: Setup) -> Iterator[Violation]:
    """An environment variable that the job needs is set on its own line, without `export`."""
    for name in launcher.unexported if (launcher := launched_by(setup)) else ():
        assert launcher is not None
        if _READ_BY_RANKS.fullmatch(name) and present(value := launcher.unexported[name]) is True:
            yield Violation(
                f"{name} is set but not exported. Unless the calling shell exports it, the job "
                "never sees it.",
                f"put export before {name}.",
                label(value, "set here")[:1],
            )
