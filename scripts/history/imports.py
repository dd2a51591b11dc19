"""Read the names that can be imported from each module, and keep those that come and go."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from history.source import Import, Source, last, strings
from zdoctor.model.syntax import callee_name

# Only the existence of these modules is recorded: they are most of the source, and jobs seldom
# import from them. The models that are excepted are those that training code often patches.
_NOT_READ = re.compile(
    r"transformers\.models\.(?!(llama|mistral|mixtral|qwen2|gpt2|auto)($|\.modeling_(?!tf_|flax_)))"
    r"|transformers\.(commands|cli|kernels|onnx|tools|agents|benchmark|testing_utils|utils\.dumm)"
    r"|transformers\.(pipelines|quantizers|distributed|exporters|loss|data)\."
    r"|.*(_tf_|_flax_|\.tf_|\.flax_|\.convert_|\.test_utils|\.scripts\.(?!utils))"
    r"|lightning\.(?!pytorch|fabric)|.*\._graveyard|.*\.demos|accelerate\.commands\."
    r"|deepspeed\.(inference|module_inject|autotuning|model_implementations|compile)\."
    r"|deepspeed\.ops\.(op_builder|transformer|sparse_attention)\.|trl\.commands\.scripts"
    r"|peft\.tuners\.(?!lora)\w+\.|trl\.experimental\.\w+\."
)
# Transformers 5 serves these from other classes when they are asked for.
_FALLS_BACK = re.compile(r"\w+(Tokenizer|TokenizerFast|ImageProcessorFast)")


class Names(NamedTuple):
    """What one release lets a program import."""

    # The names in each module that was read. None stands for any name.
    modules: dict[str, set[str] | None]
    # The names that some module defines, as opposed to those that it imports from other packages.
    own: set[str]
    # Names that the package patches into its modules at run time.
    patched: set[str]


def read_names(source: Source) -> Names:
    children = defaultdict(set)
    for module in source.modules:
        parts = module.split(".")
        for depth in range(1, len(parts)):
            children[".".join(parts[:depth])].add(parts[depth])
    names = Names({}, {child for each in children.values() for child in each}, set())
    for module in source.modules:
        if "._graveyard." in module:
            names.patched.update(_patched(source.module(module).syntax))
        if not _NOT_READ.match(module):
            found = _bound(source, module, names.own)
            names.modules[module] = None if found is None else found | children[module]
    if source.package == "transformers" and b"define_import_structure" in source.text(
        source.package
    ):
        models = (m for m in source.modules if m.startswith("transformers.models."))
        exported = {name for module in models for name in source.cached(module, _listed)}
        names.modules["transformers"] |= exported
        names.own.update(exported)
    return names


def _bound(source: Source, module: str, own: set[str]) -> set[str] | None:
    parsed = source.module(module)
    if parsed is None or parsed.is_dynamic:
        return None
    names = {*parsed.bindings, *parsed.lazy_names}
    own.update(name for name, each in parsed.bindings.items() if not isinstance(each, Import))
    if parsed.is_lazy:
        own.update(parsed.lazy_names)
    for star in parsed.stars:
        if module.startswith(f"{star}.") or star in (module, "transformers.models"):
            continue
        is_absent = star.startswith(f"{source.package}.") and star not in source.modules
        if module == "transformers.models" or is_absent:
            continue
        if parsed.is_lazy and star.startswith("transformers.models."):
            names.update(source.cached(star, _listed))
        elif (more := _bound(source, star, own)) is None:
            return None
        else:
            names |= more
    return names


def _patched(module: ast.Module) -> Iterator[str]:
    """Yield the names that a module sets on other modules, or enters in `sys.modules`."""
    for node in ast.walk(module):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield from map(last, strings(node.slice))
        elif isinstance(node, ast.Call) and callee_name(node) == "setattr":
            yield from strings(node.args[1])
        elif isinstance(node, ast.Tuple):
            # A row of a table that a loop patches from: a module, a name and a class.
            yield from (last(each) for each in strings(node) if each.count(".") != 1)


def _listed(source: Source, module: str) -> list[str]:
    """Return a model file's `__all__`, without parsing the rest of the file."""
    found = re.search(rb"^__all__ = (\[.*?\])", source.text(module), re.MULTILINE | re.DOTALL)
    is_exported = found and not last(module).startswith(("modular_", "convert_"))
    return strings(ast.parse(found[1])) if is_exported else []


def changing_names(releases: list[Names]) -> dict[str, dict[str, list[bool]]]:
    """Return, by module, the names that only some releases have, and which releases those are."""
    own = set().union(*(release.own for release in releases))
    tables: dict[str, dict[str, list[bool]]] = {}
    for module in sorted({module for release in releases for module in release.modules}):
        states = _states(module, releases)
        for name in sorted(own.intersection(set().union(*filter(None, states)))):
            present = [
                state is None or name in state or name in release.patched
                for state, release in zip(states, releases, strict=True)
            ]
            if _FALLS_BACK.fullmatch(name):
                present = [any(present[: index + 1]) for index in range(len(present))]
            if not all(present) and not name.startswith("__") and name.isidentifier():
                tables.setdefault(module, {})[name] = present
    return tables


def _states(module: str, releases: list[Names]) -> list[set[str] | None]:
    """Return a module's names in each release.

    A release without the module repeats its neighbour, since the parent's table reports the module
    itself. If the parent still has the name, it is an alias, which may serve any name.
    """
    parent, _, name = module.rpartition(".")
    states = []
    neighbour = next(each.modules[module] for each in releases if module in each.modules)
    for release in releases:
        neighbour = release.modules.get(module, neighbour)
        siblings = release.modules.get(parent, ())
        is_alias = siblings is None or name in siblings or name in release.patched
        states.append(None if module not in release.modules and is_alias else neighbour)
    return states
