"""The generated history of the frameworks agrees with the releases that are installed."""

import importlib
import inspect
import json
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

import pytest

from zdoctor.facts import facts, history

pytestmark = [pytest.mark.older, pytest.mark.filterwarnings("ignore")]

# The modules in which each package's classes are looked up.
HOMES = {
    "transformers": ["", ".optimization", ".trainer_callback", ".utils.quantization_config"],
    "trl": [""],
    "peft": [""],
    "accelerate": ["", ".utils.dataclasses", ".commands.config.config_args"],
    "lightning.pytorch": ["", ".strategies", ".callbacks", ".loggers", ".plugins", ".profilers"],
    "lightning.fabric": ["", ".strategies", ".loggers", ".plugins"],
    "deepspeed": ["", ".ops.adam", ".runtime.lr_schedules"],
}


def data(name):
    return json.loads(Path(history.FOLDER, f"{name}.json").read_text())


def installed_object(scope, dotted):
    name, _, method = dotted.partition(".")
    for home in HOMES[scope]:
        try:
            found = getattr(importlib.import_module(scope + home), name)
        except (AttributeError, ImportError, RuntimeError):
            continue
        # Transformers has a placeholder for each class whose backend is not installed.
        if callable(found) and not (hasattr(found, "is_dummy") or "dummy" in found.__module__):
            return getattr(found, method, None) if method else found
    return None


@pytest.mark.parametrize("scope", HOMES)
def test_arguments_and_defaults_are_those_of_the_installed_release(scope):
    names = [key for key in data(history.package_of(scope)) if key.startswith(f"{scope}.")]
    wrong, compared = [], 0
    for name in names:
        real = installed_object(scope, dotted := name.removeprefix(f"{scope}."))
        owner, _, method = dotted.partition(".")
        known = history.signature(f"{scope}.{owner}", version, method)
        if real is None or known is None:
            continue
        compared += 1
        callee = real.__init__ if inspect.isclass(real) else real
        parameters = dict(inspect.signature(callee).parameters)
        named = {
            key: each.default
            for key, each in parameters.items()
            if key not in ("self", "cls")
            and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        }
        is_closed = all(each.kind != each.VAR_KEYWORD for each in parameters.values())
        # A decorator takes a deprecated name, which the signature does not show.
        if is_closed and not hasattr(callee, "__wrapped__"):
            wrong += [f"{name} has no {key}" for key in known.defaults.keys() - named.keys()]
        wrong += [f"{name} lacks {key}" for key in named.keys() - known.defaults.keys()]
        for key in named.keys() & known.defaults.keys():
            default = getattr(named[key], "value", named[key])
            expected = history.REQUIRED if default is inspect.Parameter.empty else default
            if known.defaults[key] not in (history.COMPUTED, expected):
                wrong.append(f"{name}: {key} defaults to {default!r}, not {known.defaults[key]!r}")
    assert wrong == []
    assert compared >= 8


@pytest.mark.parametrize("package", history.PACKAGES)
def test_an_import_is_missing_only_if_the_installed_release_lacks_it(package):
    release, wrong, compared = version(package), [], 0
    for module, ranges in data(f"{package}-imports").items():
        parts = module.split(".")
        parents = (".".join(parts[:end]) for end in range(2, len(parts) + 1))
        # The deeper modules would take too long to import.
        if len(parts) > 2 + (package == "lightning") or any(
            history.missing(p, release) for p in parents
        ):
            continue
        try:
            imported = importlib.import_module(module)
        except (ImportError, RuntimeError):
            continue
        for name in {name for listed in ranges.values() for name in listed.split()}:
            if history.missing(f"{module}.{name}", release):
                compared += 1
                wrong += [f"{module}.{name}"] * hasattr(imported, name)
    assert wrong == []
    assert compared > 10


@pytest.mark.requires("deepspeed==0.20.3")
def test_deepspeeds_keys_are_those_that_it_reads_when_it_runs():
    observed = facts("deepspeed")
    keys = history.table("deepspeed config", observed["version"])
    strict = history.table("deepspeed strict sections", observed["version"])
    for name, section in observed["sections"].items():
        read = {key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == name}
        # `allgather_size` is read only beside the deprecated `"zero_optimization": true`.
        assert (read - {"allgather_size"}, name in strict) == (
            {*section["keys"]},
            section["strict"],
        )
    assert (
        sorted(history.table("deepspeed refused keys", observed["version"])) == observed["removed"]
    )


def test_the_strategy_names_are_those_that_lightning_registers():
    from lightning.fabric.strategies import STRATEGY_REGISTRY
    from lightning.pytorch.strategies import StrategyRegistry

    for half, registry in (("pytorch", StrategyRegistry), ("fabric", STRATEGY_REGISTRY)):
        known = history.table(f"lightning {half} strategies", version("lightning"))
        assert {*known, "single_tpu"} == set(registry)


@pytest.mark.parametrize(
    "name",
    [
        "transformers.Trainer",
        "transformers.Seq2SeqTrainer",
        "accelerate.Accelerator",
        "lightning.pytorch.Trainer",
        "lightning.fabric.Fabric",
    ],
)
def test_the_methods_are_those_of_the_installed_class(name):
    cls, table = resolve_name(name), f"{name} methods"
    known = history.table(table, version(history.package_of(name)))
    assert {each for each in history.keys_of_any_release(table) if hasattr(cls, each)} == {*known}


def test_the_launch_flags_are_those_of_accelerates_parser():
    from accelerate.commands.launch import launch_command_parser

    flags = {flag for action in launch_command_parser()._actions for flag in action.option_strings}
    names = {flag[2:].replace("-", "_") for flag in flags if flag.startswith("--")}
    assert set(history.table("accelerate launch", version("accelerate"))) == names


def test_a_version_outside_the_data_counts_as_the_nearest_release():
    first, last = history.first_read("peft"), history.releases("peft")[-1]
    assert history.arguments("peft.LoraConfig", "0.1") == history.arguments(
        "peft.LoraConfig", first
    )
    assert history.arguments("peft.LoraConfig", "99") == history.arguments("peft.LoraConfig", last)
    assert history.arguments("peft.NoSuchConfig", last) is None
    assert history.arguments("numpy.ndarray", "2") is None
