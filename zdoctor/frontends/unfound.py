"""Says where a job's trainer or model was not found, so that a report does not pass in silence."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from zdoctor.frontends.registry import FRONTENDS
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import Setup
from zdoctor.model.values import Absent, Location
from zdoctor.parsers.tree import NotAnalyzed, Unparsable

# Any program may have a function with one of the others' names.
_JOB_CALLS = tuple(
    n for each in FRONTENDS for n in each.job_calls if n not in ("initialize", "CLI")
)
_NO_MODEL = "so the model and the training loop were not checked"


def missing_parts(setups: list[Setup], workspace: Workspace) -> Iterator[tuple[Location, str]]:
    """Yield a gap for each Python job whose model or trainer the interpreter did not reach."""
    for setup in setups:
        if setup.at and workspace.kinds.get(setup.at.path) == "python" and (why := _why(setup)):
            # In a folder, most scripts that show no sign of training only evaluate.
            if (
                setup.at.path in workspace.named
                or _is_named_job(setup, workspace)
                or _trains(setup)
            ):
                yield setup.at, why


def _is_named_job(setup: Setup, workspace: Workspace) -> bool:
    return bool(workspace.named) and setup.launcher is not None


def _trains(setup: Setup) -> bool:
    is_trainer = setup.framework in ("lightning", "transformers")
    return is_trainer or not isinstance(setup.uses("backward"), Absent)


def _why(setup: Setup) -> str | None:
    match setup.framework:
        case "lightning" if setup.trains and not setup.hooks:
            return "this Trainer's LightningModule was not found, so its code was not checked"
        case "transformers" if isinstance(setup.trainer_class, Absent):
            return f"no Trainer that takes these arguments was found, {_NO_MODEL}"
        case "accelerate" | "fabric" if not (setup.trains or setup.did("wrap")):
            return f"no model that {setup.framework.title()} sets up was found, {_NO_MODEL}"
        case "torch" if isinstance(setup.engine, Absent):
            return "no model in DDP or FSDP was found, so the rules for those were not applied"
    return None


def unreached_jobs(scripts: Iterable[str], workspace: Workspace) -> Iterator[tuple[Location, str]]:
    """Yield a gap for each of these scripts that builds a trainer, and that is part of no job."""
    for path in scripts:
        if path in workspace.kinds or path in workspace.unchecked or path in workspace.named:
            continue
        try:
            text = workspace.files.display_text(path)
            may_call = any(f"{name}(" in text for name in _JOB_CALLS)
            nodes = ast.walk(workspace.files.python(path)) if may_call else ()
        except (Unparsable, NotAnalyzed):
            continue
        for call in nodes:
            if isinstance(call, ast.Call):
                name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
                if str(name).endswith(_JOB_CALLS):
                    why = f"the script could not be followed into {name}, so it was not checked"
                    yield Location(path, call.lineno), why
                    break
