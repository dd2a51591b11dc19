"""Reads the Python files that no shell script starts, of which a repository can have hundreds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.prefilter import Prefilter
from zdoctor.frontends.program import Program
from zdoctor.frontends.python import ScriptAnalysis, interpret, read_script
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.objects import Arguments, Bound, Class, Function, Instance
from zdoctor.parsers.tree import Node

if TYPE_CHECKING:
    from zdoctor.frontends.definitions_index import DefinitionsIndex

# With more candidates than this, each is first tested for whether it starts a job at all.
_FEW = 3


def read_unlaunched(
    paths: list[str],
    context_of: Callable[[str], LaunchContext],
    prefilter: Prefilter,
    workspace: Workspace,
) -> dict[str, ScriptAnalysis]:
    """Return the analysis of each file that may start a job, unless another file imports it."""
    files = workspace.files
    candidates = [path for path in paths if prefilter.may_start_a_job(path)]
    scripts = {path for path in candidates if "__main__" in files.display_text(path)}
    index = None
    if len(candidates) > _FEW:
        from zdoctor.frontends.definitions_index import DefinitionsIndex

        index = DefinitionsIndex(prefilter)
    imported, found = set(workspace.kinds), {}
    for path in sorted(candidates, key=lambda each: each not in scripts):
        if path in imported and path not in scripts:
            continue
        if index is None or _starts_a_job(path, context_of(path), index, workspace):
            found[path] = read_script(path, context_of(path), workspace)
            imported.update(found[path].sources.keys() - {path})
    return {p: found[p] for p in candidates if p in found and (p in scripts or p not in imported)}


def _starts_a_job(
    path: str, context: LaunchContext, index: DefinitionsIndex, workspace: Workspace
) -> bool:
    """Interpret the script without entering the functions that cannot lead to a job.

    Most scripts import their repository's training code and only evaluate or convert something.
    """
    names = index.names_that_lead_to_a_job(path)
    if names is None:
        return False
    # What is left out makes conditions unknown, so any fault that this run meets may be false.
    scratch = Workspace(workspace.gpus, workspace.nodes, workspace.targets)
    scratch.files = workspace.files
    program = Program(path, context, scratch)
    program.argparse.switches_are_unknown = True

    def leads_to_a_job(node: Node) -> bool:
        if isinstance(node, Instance | Bound):
            return leads_to_a_job(node.cls if isinstance(node, Instance) else node.receiver)
        if isinstance(node, Function) and (node.owner or node.closure.in_function):
            return node.closure.in_function or leads_to_a_job(node.owner or node)
        return isinstance(node, Function | Class) and node.name in names

    def enters(function: Function, arguments: Arguments) -> bool:
        return not program.setups and any(map(leads_to_a_job, (function, *arguments.nodes())))

    program.interpreter.limits.enters = enters
    return bool(interpret(program).setups or scratch.unchecked or scratch.faults.unparsable_files)
