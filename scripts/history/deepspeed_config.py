"""Find the config keys that a release of DeepSpeed reads, by following its parser's source."""

from __future__ import annotations

import ast
from typing import NamedTuple

from history.signatures import Table, annotated, assignments, literal, methods
from history.source import Definition, Source, is_class, strings
from zdoctor.facts.history import COMPUTED
from zdoctor.model.syntax import callee_name

_PARSER = "deepspeed.runtime.config"


class _Section(NamedTuple):
    """A value that is the part of the config at this dotted key."""

    key: str


Values = set[object]


class _Reader:
    """Evaluates the parser with sets of possible values, and takes every branch."""

    def __init__(self, source: Source) -> None:
        self._source, self._running = source, []
        self.keys: Table = {}
        self.strict: Table = {}

    def run(self, function: Definition, given: dict[str, Values], cls: Definition | None) -> Values:
        if function in self._running:
            return set()
        self._running.append(function)
        names = function.syntax.args.args[::-1]
        for name, default in zip(names, function.syntax.args.defaults[::-1], strict=False):
            given.setdefault(name.arg, {literal(self._source, function.module, default)})
        frame = _Frame(function.module, given, cls, set())
        for statement in function.syntax.body:
            self._value(statement, frame)
        self._running.pop()
        return frame.returned

    def _value(self, syntax: ast.AST, frame: _Frame) -> Values:
        match syntax:
            case ast.Name() | ast.Attribute() | ast.Constant() if not _is_call_result(syntax):
                if (name := ast.unparse(syntax)) in frame.names:
                    return frame.names[name]
                return {literal(self._source, frame.module, syntax)}
            case ast.Tuple() | ast.List():
                return {value for item in syntax.elts for value in self._value(item, frame)}
            case ast.Assign():
                target = ast.unparse(syntax.targets[0])
                values = self._value(syntax.value, frame)
                frame.names[target] = frame.names.get(target, set()) | values
            case ast.For() | ast.comprehension():
                frame.names[ast.unparse(syntax.target)] = self._value(syntax.iter, frame)
                for statement in getattr(syntax, "body", ()):
                    self._value(statement, frame)
            case ast.DictComp():
                self._value(syntax.generators[0], frame)
                # `{key: section.get(key) for key in ...}` is a part of that section.
                parts = (v for v in self._value(syntax.value, frame) if isinstance(v, _Section))
                return {_Section(part.key.rpartition(".")[0]) for part in parts}
            case ast.ImportFrom():
                module = self._source.module(frame.module).absolute(syntax)
                for alias in syntax.names:
                    found = self._source.resolve(module, alias.name)
                    frame.names[alias.asname or alias.name] = {found}
            case ast.Return(value=ast.expr() as value):
                frame.returned.update(self._value(value, frame))
            case ast.Subscript():
                return self._read(
                    self._value(syntax.value, frame), self._value(syntax.slice, frame)
                )
            case ast.Compare(ops=[ast.In() | ast.NotIn()]):
                section = self._value(syntax.comparators[0], frame)
                self._read(section, self._value(syntax.left, frame))
            case ast.Call():
                return self._call(syntax, frame)
            case _:
                parts = [self._value(each, frame) for each in ast.iter_child_nodes(syntax)]
                return set().union(*parts) if isinstance(syntax, ast.BoolOp | ast.IfExp) else set()
        return set()

    def _read(self, sections: Values, keys: Values, default: Values | None = None) -> Values:
        found: Values = set()
        for section in (each for each in sections if isinstance(each, _Section)):
            for key in (each for each in keys if isinstance(each, str) and each != COMPUTED):
                dotted = f"{section.key}.{key}".lstrip(".")
                found.add(_Section(dotted))
                if self.keys.get(dotted, COMPUTED) == COMPUTED:
                    is_known = default and len(default) == 1 and not isinstance(*default, _Section)
                    self.keys[dotted] = next(iter(default)) if is_known else COMPUTED
        return found

    def _call(self, call: ast.Call, frame: _Frame) -> Values:
        arguments = [self._value(each, frame) for each in call.args]
        keywords = {each.arg: self._value(each.value, frame) for each in call.keywords}
        name, cls = callee_name(call), None
        owner = self._value(call.func.value, frame) if isinstance(call.func, ast.Attribute) else ()
        if name in ("get", "pop") and arguments:
            return self._read(owner, *arguments[:2])
        if name in ("keys", "copy", "deepcopy", "dict"):
            return set().union(owner, *arguments)
        given = set().union(*arguments, *keywords.values())
        is_own_method = frame.cls and ast.unparse(call.func) == f"self.{name}"
        if not (is_own_method or any(isinstance(each, _Section) for each in given)):
            return set()
        if is_own_method:
            cls = frame.cls
            keywords |= {key: each for key, each in frame.names.items() if key.startswith("self.")}
            target = Definition(cls.module, methods(cls)[name]) if name in methods(cls) else None
        else:
            target = next(iter(frame.names.get(name, ())), None)
            target = target or self._source.lookup(frame.module, call.func)
        if is_class(target) and self._is_model(target):
            for section in (each for each in given if isinstance(each, _Section)):
                self._model(target, section.key)
            return set()
        if is_class(target) and "Engine" not in target.name:
            init = methods(cls := target).get("__init__")
            target = init and Definition(cls.module, init)
        if not (isinstance(target, Definition) and isinstance(target.syntax, ast.FunctionDef)):
            return set()
        names = [each.arg for each in target.syntax.args.args][bool(cls) :]
        return self.run(target, dict(zip(names, arguments, strict=False)) | keywords, cls)

    def _is_model(self, cls: Definition) -> bool:
        return any("BaseModel" in str(base) for base in self._source.lineage(cls)[-2:])

    def _model(self, model: Definition, section: str) -> None:
        """Record a pydantic model's fields and their aliases, and whether it rejects other keys."""
        classes = [cls for cls in self._source.lineage(model) if isinstance(cls, Definition)]
        settings = (
            line
            for cls in classes
            for line in cls.syntax.body
            if getattr(line, "name", "") == "Config"
            or (isinstance(line, ast.Assign) and callee_name(line.targets[0]) == "model_config")
        )
        extra = (
            s for line in settings for s in strings(line) if s in ("forbid", "allow", "ignore")
        )
        if section and next(extra, None) == "forbid":
            self.strict[section] = None
        for cls in classes:
            # Pydantic 1 also takes a field without an annotation.
            fields = [(name, value, value) for name, value in assignments(cls).items()]
            fields += [(line.target.id, line.value, line.annotation) for line in annotated(cls)]
            for name, value, annotation in fields:
                if name != "model_config" and not name.startswith("_"):
                    self._field(cls.module, f"{section}.{name}".lstrip("."), value, annotation)

    def _field(self, module: str, key: str, value: ast.expr | None, annotation: ast.expr) -> None:
        alias = None
        if isinstance(value, ast.Call) and callee_name(value) == "Field":
            options = {each.arg: each.value for each in value.keywords}
            alias = options.get("alias") and literal(self._source, module, options["alias"])
            value = value.args[0] if value.args else options.get("default")
        for each in {key, f"{key.rpartition('.')[0]}.{alias}" if alias else key}:
            self.keys[each] = literal(self._source, module, value)
            for name in (node for node in ast.walk(annotation) if isinstance(node, ast.Name)):
                inner = self._source.lookup(module, name)
                if is_class(inner) and self._is_model(inner):
                    self._model(inner, each)


class _Frame(NamedTuple):
    module: str
    names: dict[str, Values]
    cls: Definition | None
    returned: Values


def _is_call_result(syntax: ast.AST) -> bool:
    return any(isinstance(each, ast.Call | ast.Subscript) for each in ast.walk(syntax))


def read_tables(source: Source) -> dict[str, Table]:
    """Return the keys with their defaults, the sections that take no others, and refused keys."""
    reader, parser = _Reader(source), source.resolve(_PARSER, "DeepSpeedConfig")
    reader.run(Definition(_PARSER, methods(parser)["__init__"]), {"config": {_Section("")}}, parser)
    entry = source.resolve("deepspeed", "initialize")
    reader.run(entry, {"config": {_Section("")}}, None)
    refused = [
        f"{prefix}{literal(source, _PARSER, key)}"
        for prefix, name in (("", "TOP_LEVEL"), ("zero_optimization.", "ZERO"))
        if (found := source.resolve(_PARSER, f"_REMOVED_{name}_CONFIG_KEYS"))
        for key in found.syntax.keys
    ]
    gone = tuple(f"{key}." for key in refused)
    return {
        "config": {key: v for key, v in reader.keys.items() if not f"{key}.".startswith(gone)},
        "strict sections": reader.strict,
        "refused keys": dict.fromkeys(refused),
    }
