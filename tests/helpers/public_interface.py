"""Lists zdoctor's public interface, one line per item. Run it to record new items."""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
import pkgutil
import tempfile
import typing
from importlib import import_module
from pathlib import Path
from unittest import mock

import zdoctor
from zdoctor import plugin, pytest_plugin
from zdoctor.cli.main import main
from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.workspace import Workspace
from zdoctor.log_analysis.signatures import signatures
from zdoctor.model import actions, setup

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests" / "data" / "public-interface.json"

# The classes that users reach through a report or a Setup. A class may be renamed, so each is
# listed under the attribute that leads to it.
REACHED_THROUGH = {
    "CheckReport.findings": "findings:Finding",
    "CheckReport.undecided": "findings:Undecided",
    "CheckReport.unchecked": "findings:Unchecked",
    "CheckReport.unmended": "findings:SkippedFix",
    "CheckReport.effective": "effective:Effective",
    "Finding.related": "findings:Related",
    "Finding.at": "values:Location",
    "Finding.mend": "autofix:Autofix",
    "Finding.mend.edits": "autofix:Edit",
    "ProbeReport.runs": "probe:RunResult",
    "ProbeReport.checks": "probe:ProbeCheck",
    "ProbeReport.environment": "environment:Fact",
    "RehearsalReport.phases": "rehearsal:Phase",
    "RehearsalReport.changes": "rehearsal:Change",
    "RehearsalReport.obstacles": "rehearsal:Obstacle",
    "TriageReport.findings": "triage:LogFinding",
    "TriageReport.follow_on": "triage:Mention",
    "Setup.actions": "actions:Action",
    "Setup.actions.guards": "actions:Guard",
    "Setup.arguments": "settings:Settings",
    "Setup.arguments.values": "settings:Section",
    "Setup.launcher": "launch:Launcher",
    "Setup.launcher.allocation": "launch:Allocation",
    "Setup.parts": "object_spec:Parts",
    "Setup.releases": "setup:Release",
    "Setup.code_optimizer": "setup:Optimizer",
    "Setup.config_schedule": "setup:Schedule",
    "Setup.callback_state": "setup:Unpicklable",
    "Setup.saved_modules": "setup:SavedModule",
    "Setup.ignored_arguments": "setup:IgnoredArgument",
    "Setup.fills": "setup:AutoValue",
    "Setup.loader": "setup:Loader",
    "Setup.callbacks": "setup:NamedLocation",
    "Setup.stray_keys": "setup:UnknownKey",
    "Setup.removed_keys": "setup:RemovedKey",
    "Setup.duplicate_keys": "setup:DuplicateKey",
    "Setup.invalid_values": "setup:InvalidValue",
    "Setup.missing_files": "setup:FileFault",
}


def python_names():
    for module in (zdoctor, plugin):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    for label, path in REACHED_THROUGH.items():
        yield from _described(label, pkgutil.resolve_name(f"zdoctor.model.{path}"))
    yield from (f"Setup.{name}" for name in (*vars(plugin.Setup()), "model_name"))
    for alias, home in {
        "Framework": setup,
        "Engine": setup,
        "Trait": setup,
        "Kind": actions,
    }.items():
        yield from (f"{alias} {value}" for value in typing.get_args(getattr(home, alias)))


def _described(label, thing):
    yield label
    if not inspect.isclass(thing):
        yield from _parameters(label, thing)
        return
    yield from (f"{label} is a {base.__name__}" for base in thing.__mro__ if _is_base(base))
    if dataclasses.is_dataclass(thing):
        yield f"{label} is a dataclass"
    if inspect.isfunction(thing.__init__) or issubclass(thing, tuple):
        yield from _parameters(label, thing)
    for name, member in inspect.getmembers(thing):
        is_inherited = hasattr(tuple, name) or hasattr(Exception, name)
        if not (name.startswith("_") or is_inherited):
            yield f"{label}.{name}"
            if inspect.isfunction(member):
                yield from _parameters(f"{label}.{name}", member)


def _is_base(cls):
    return cls in (tuple, Exception, zdoctor.TrainingError)


def _parameters(label, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"{label}({each.name})"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{label}({each.name}) is argument {position}"
        if each.default is not each.empty:
            yield f"{label}({each.name}={each.default!r})"


def preflight_callbacks():
    for name in ("lightning", "transformers"):
        label, cls = f"zdoctor.{name}.Preflight", import_module(f"zdoctor.{name}").Preflight
        yield from _parameters(label, cls)
        yield from (f"{label}.{each}" for each in vars(cls()) if not each.startswith("_"))
    label = "zdoctor.pytorch_lightning.Preflight"
    yield from _parameters(label, import_module("zdoctor.pytorch_lightning").Preflight)


def action_details():
    for folder in sorted(ROOT.glob("rules/*/*/bad")):
        for each in find_setups([str(folder)], Workspace(2, None, {})):
            yield from (f"{act.kind} {key}" for act in each.actions for key in act.details)


def flags():
    """Each command's flags with their choices, from the parser that `main` builds."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = zdoctor.UsageError
        _printed()
    [[parser, _]] = (call.args for call in parse.call_args_list)
    yield from parser._option_string_actions
    for command, own in parser._subparsers._group_actions[0].choices.items():
        for action in own._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"{command} {flag}"
                yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def pytest_names():
    parser, config = mock.Mock(), mock.Mock(**{"getoption.return_value": None})
    pytest_plugin.pytest_addoption(parser)
    pytest_plugin.pytest_configure(config)
    yield from (call.args[0] for call in parser.getgroup().addoption.call_args_list)
    yield from (call.args[1].partition(":")[0] for call in config.addinivalue_line.call_args_list)
    for each in vars(pytest_plugin).values():
        if type(each).__name__ == "FixtureFunctionDefinition":
            yield f"fixture {each.name}"


def rule_names():
    yield from (rule["name"] for rule in json.loads(_printed("rules", "--format=json"))["rules"])
    yield from (signature.name for signature in signatures())


def json_keys():
    broken = str(ROOT / "examples" / "broken")
    with tempfile.NamedTemporaryFile("w") as log:
        print("[rank1]: torch.OutOfMemoryError: CUDA out of memory.", file=log)
        print("[rank0]: RuntimeError: Connection closed by peer", file=log, flush=True)
        commands = [
            ("check", broken, "--effective", "--diff", "--unsafe-fixes"),
            ("explain", "batch-arithmetic"),
            ("triage", log.name),
            ("rules",),
            ("env",),
        ]
        for name, *arguments in commands:
            yield from _keys(name, json.loads(_printed(name, *arguments, "--format=json")))
    yield from _keys("evaluate", json.loads(zdoctor.Evaluation(1, 1.0, 1, 1).to_json()))
    # Other tests validate real reports and configs against these schemas.
    for schema in ROOT.glob("reports/*.schema.json"):
        paths = _keys(schema.name, json.loads(schema.read_text()))
        yield from (path for path in paths if path.split(".")[-2] == "properties")


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(path, item)
    elif isinstance(value, dict) and not path.endswith(".versions"):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", item)


def _printed(*arguments):
    with (
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        main(arguments)
    return output.getvalue()


PARTS = {
    part.__name__: part
    for part in (
        *(python_names, preflight_callbacks, action_details),
        *(flags, pytest_names, rule_names, json_keys),
    )
}

if __name__ == "__main__":
    recorded = json.loads(RECORD.read_text())
    merged = {name: sorted({*recorded.get(name, ()), *part()}) for name, part in PARTS.items()}
    RECORD.write_text(json.dumps(merged, indent=0) + "\n")
