"""Choose what is read from each package: signatures, the values of choices, and config keys."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from history import deepspeed_config
from history.signatures import Table, assignments, literal, methods, of_class, of_function
from history.source import Definition, Source, is_class, last, strings
from zdoctor.facts.history import ANY, REST, scope_of
from zdoctor.model.syntax import callee_name

# The modules whose public classes and functions are recorded. What the first one of each scope
# exports wins over another definition with the same name.
_MODULES = {
    "transformers": r"training_args(_seq2seq)?|trainer(_seq2seq|_callback)?|optimization"
    r"|utils\.quantization_config|data\.data_collator",
    "trl": r"trainer\.\w+|(commands\.)?scripts\.\w+|commands\.cli_utils|experimental\.\w+",
    "peft": r"config|mapping(_func)?|tuners\.\w+(\.config)?",
    "accelerate": r"accelerator|utils\.dataclasses|parallelism_config"
    r"|commands\.config\.config_args",
    "lightning": r"(pytorch|fabric)(\.(strategies|callbacks|loggers|plugins|profilers))?",
    "deepspeed": r"ops\.(adam|lion|lamb|adagrad)|runtime\.lr_schedules",
}
# For these packages, the modules above are searched for these names alone.
_NAMES = {
    "trl": r"\w*(Config|Trainer|Arguments|Callback)|DataCollator\w+",
    "peft": r"\w*Config|get_peft_model|prepare_model_for_kbit_training",
    "deepspeed": r"(Fused|DeepSpeedCPU)\w+|Warmup\w*LR|OneCycle|LRRangeTest|initialize",
}
# The classes whose public methods are recorded too.
_WITH_METHODS = ("Trainer", "Seq2SeqTrainer", "Accelerator", "Fabric")


def read_tables(source: Source) -> dict[str, Table]:
    """Return one release's tables by name. A table maps keys to their defaults."""
    package, tables = source.package, {}
    for name, found in _definitions(source).items():
        if not is_class(found):
            tables[name] = of_function(source, found)
            continue
        lineage = source.lineage(found)
        if any(isinstance(base, str) and base.endswith("Enum") for base in lineage):
            continue
        tables[name] = of_class(source, lineage) or {REST: ANY}
        for cls in reversed(lineage) if last(name) in _WITH_METHODS else ():
            public = (method for method in _members(cls) if not method.startswith("_"))
            tables.setdefault(f"{name} methods", {}).update(dict.fromkeys(public))
            for method, syntax in methods(cls).items():
                if not method.startswith("_") and len(syntax.args.args) > 2:
                    tables[f"{name}.{method}"] = of_function(
                        source, cls._replace(syntax=syntax), True
                    )
    special = {
        "transformers": _transformers,
        "trl": _trl,
        "accelerate": _accelerate,
        "lightning": _lightning,
        "deepspeed": deepspeed_config.read_tables,
    }.get(package, lambda _: {})
    return tables | {f"{package} {name}": table for name, table in special(source).items()}


def _members(cls: Definition | str) -> list[str]:
    """Return a class's methods, with those that its body imports or assigns."""
    if isinstance(cls, str):
        return []
    imports = (line for line in cls.syntax.body if isinstance(line, ast.ImportFrom))
    imported = [alias.asname or alias.name for line in imports for alias in line.names]
    return [*methods(cls), *assignments(cls), *imported]


def _definitions(source: Source) -> dict[str, Definition]:
    package, found = source.package, {}
    modules = [m for m in source.modules if re.fullmatch(_MODULES[package], m.partition(".")[2])]
    for module in [package] * (package in _NAMES) + modules:
        parsed = source.module(module)
        for name, binding in parsed.bindings.items():
            is_reexport = not isinstance(binding, ast.ClassDef | ast.FunctionDef)
            if not re.fullmatch(_NAMES.get(package, r"[^_]\w*"), name) or name.startswith("_"):
                continue
            if is_reexport and not source.is_package(module):
                continue
            target = source.resolve(module, name)
            if isinstance(target, Definition) and target.name:
                found.setdefault(f"{scope_of(f'{module}.{name}')}.{name}", target)
    return found


def _enum(source: Source, module: str, name: str) -> Table:
    found = source.resolve(module, name)
    values = assignments(found).values() if found else ()
    return dict.fromkeys(literal(source, found.module, value) for value in values)


def _calls(source: Source, *modules: str) -> Iterator[ast.Call]:
    for module in filter(None, map(source.module, modules)):
        yield from (node for node in ast.walk(module.syntax) if isinstance(node, ast.Call))


def _transformers(source: Source) -> dict[str, Table]:
    utils, arguments = "transformers.trainer_utils", "transformers.training_args"
    intervals = _enum(source, utils, "IntervalStrategy")
    return {
        "fsdp_config": _fsdp_config(source),
        "optim": _enum(source, arguments, "OptimizerNames"),
        "lr_scheduler_type": _enum(source, utils, "SchedulerType"),
        "eval_strategy": intervals,
        "logging_strategy": _enum(source, utils, "LoggingStrategy") or intervals,
        "save_strategy": _enum(source, utils, "SaveStrategy") or intervals,
    }


def _fsdp_config(source: Source) -> Table:
    """Return the keys that the Trainer and its arguments look up in `fsdp_config`."""
    keys: Table = {}
    modules = [f"transformers.{name}" for name in ("training_args", "trainer")]
    for module in modules:
        for node in ast.walk(source.module(module).syntax):
            match node:
                case ast.Call(func=ast.Attribute(value=owner), args=[ast.Constant() as key, *rest]):
                    default = literal(source, module, rest[0]) if rest else None
                case ast.Subscript(value=owner, slice=ast.Constant() as key):
                    default = None
                case ast.Compare(left=ast.Constant() as key, comparators=[owner]):
                    default = None
                case ast.For(iter=ast.List() | ast.Tuple()) if "fsdp_config" in ast.unparse(node):
                    keys = dict.fromkeys(strings(node.iter)) | keys
                    continue
                case _:
                    continue
            if callee_name(owner) == "fsdp_config" and keys.get(key.value) is None:
                keys[key.value] = default
    return keys


def _trl(source: Source) -> dict[str, Table]:
    """Return the dataclasses that each `trl` command parses its arguments into."""
    tables = {}
    for module in source.modules:
        if not re.fullmatch(r"trl\.(commands\.)?scripts\.\w+", module):
            continue
        for node in ast.walk(source.module(module).syntax):
            names = [callee_name(item) for item in node.elts] if isinstance(node, ast.Tuple) else []
            if "ModelConfig" in names:
                tables[last(module)] = {
                    f"{'transformers' if 'TrainingArguments' in name else 'trl'}.{name}": None
                    for name in names
                }
    return tables


def _accelerate(source: Source) -> dict[str, Table]:
    flags: Table = {}
    module = "accelerate.commands.launch"
    for call in _calls(source, module):
        if callee_name(call) == "add_argument":
            default = next((each.value for each in call.keywords if each.arg == "default"), None)
            for flag in (each for each in strings(ast.Tuple(call.args)) if each.startswith("--")):
                flags[flag[2:].replace("-", "_")] = default and literal(source, module, default)
    kinds = _enum(source, "accelerate.utils.dataclasses", "DistributedType")
    return {"launch": flags, "distributed_type": kinds}


def _lightning(source: Source) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for half in ("pytorch", "fabric"):
        names = tables[f"{half} strategies"] = {}
        for module in (m for m in source.modules if m.startswith(f"lightning.{half}.strategies.")):
            for cls in source.module(module).bindings.values():
                if isinstance(cls, ast.ClassDef):
                    names.update(dict.fromkeys(_strategy_names(Definition(module, cls))))
    if precision := source.module("lightning.fabric.plugins.precision.precision"):
        bound = precision.bindings.items()
        literals = (value for name, value in bound if name.startswith("_PRECISION_INPUT"))
        tables["precision"] = dict.fromkeys(text for each in literals for text in strings(each))
    return {name: table for name, table in tables.items() if table}


def _strategy_names(cls: Definition) -> Iterator[str]:
    """Yield the names under which a class registers itself, directly or from a table."""
    register = methods(cls).get("register_strategies")
    for node in ast.walk(register) if register else ():
        first = None
        if isinstance(node, ast.Call) and callee_name(node) == "register":
            first = node.args[0]
        elif isinstance(node, ast.Tuple):
            first = node.elts[0]
        if isinstance(first, ast.Attribute):
            first = assignments(cls).get(first.attr)
        if isinstance(first, ast.Constant):
            yield first.value
        elif isinstance(node, ast.For) and isinstance(node.iter, ast.Tuple):
            yield from (item.value for item in node.iter.elts if isinstance(item, ast.Constant))
