"""Says where a job's trainer or model was not found, so that a report does not pass in silence."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from zdoctor.frontends.registry import JOB_CALLS, find_frontend
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.setup import Setup
from zdoctor.model.syntax import callee_name
from zdoctor.model.values import Absent, Location
from zdoctor.parsers.tree import NotAnalyzed, Unparsable

_NO_MODEL = "so the model and the training loop were not checked"


def missing_parts(setups: list[Setup], workspace: Workspace) -> Iterator[tuple[Location, str]]:
    """Yield a gap for each Python job whose model or trainer the interpreter did not reach."""
    for setup in setups:
        if not (setup.at and workspace.kinds.get(setup.at.path) == "python"):
            continue
        is_named = setup.at.path in workspace.named or (workspace.named and setup.launcher)
        # In a folder, most scripts that show no sign of training only evaluate.
        if (why := _why(setup)) and (is_named or _trains(setup)):
            yield setup.at, why


def _trains(setup: Setup) -> bool:
    is_trainer = setup.framework in ("lightning", "transformers")
    return is_trainer or bool(setup.calls("backward"))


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
            may_call = any(f"{name}(" in text for name in JOB_CALLS)
            calls = _job_calls(workspace.files.python(path)) if may_call else []
        except (Unparsable, NotAnalyzed):
            continue
        for line, name in calls[:1]:
            why = f"the script could not be followed as far as this {name}, so it was not checked"
            yield Location(path, line), why


def _job_calls(tree: ast.Module) -> list[tuple[int, str]]:
    """Return the line and name of each call that would start a job of a supported framework."""
    packages, calls = {}, []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                packages[alias.asname or alias.name.partition(".")[0]] = package
        elif isinstance(node, ast.Call):
            name = callee_name(node)
            # `nn.DataParallel` runs in one process.
            if name.endswith(JOB_CALLS) and name != "DataParallel":
                calls.append((node.lineno, name, ast.unparse(node.func).partition(".")[0]))
    return sorted(
        (line, name)
        for line, name, root in calls
        if (frontend := find_frontend(packages.get(root, ""))) and name.endswith(frontend.job_calls)
    )
