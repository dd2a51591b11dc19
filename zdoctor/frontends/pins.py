"""Read the requirements that a project's files state, in each format that has them."""

from __future__ import annotations

import ast
import fnmatch
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from zdoctor.model.values import Location
from zdoctor.parsers.files import Files, display_path
from zdoctor.parsers.tree import Map, NotAnalyzed, Seq, Unparsable, text_of


class Line(NamedTuple):
    """One requirement as it is written, in pip's or conda's syntax."""

    text: str
    at: Location
    # True for an extra, a dependency group or another file that not every install uses.
    is_optional: bool = False


Reader = Callable[[str, Files], Iterator[Line]]
_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"\s*(?:-r|-c|--requirement|--constraint)[\s=]*(\S+)")


def read_folder(folder: str, files: Files, unchecked: dict[str, str]) -> list[Line]:
    """Return the requirements of the files in a folder. A damaged one goes into `unchecked`."""
    names = _listing(folder)
    names += [f"requirements/{name}" for name in _listing(os.path.join(folder, "requirements"))]
    lines: list[Line] = []
    for pattern, read, is_optional in _FORMATS:
        for name in fnmatch.filter(names, pattern):
            names.remove(name)
            path = display_path(os.path.join(folder, name))
            try:
                found = list(read(path, files))
            except (NotAnalyzed, Unparsable, ValueError, OSError, RecursionError) as error:
                # An optional pattern also matches files that are not requirements at all.
                if not is_optional:
                    unchecked.setdefault(path, f"its pins could not be read: {error}")
                continue
            lines += (line._replace(is_optional=line.is_optional or is_optional) for line in found)
    return lines


def _listing(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _requirements(path: str, files: Files, seen: tuple[str, ...] = ()) -> Iterator[Line]:
    for number, line in enumerate(files.lines(path), 1):
        yield from _pip_line(_COMMENT.sub("", line), Location(path, number), files, (*seen, path))


def _pip_line(text: str, at: Location, files: Files, seen: tuple[str, ...] = ()) -> Iterator[Line]:
    if not (include := _INCLUDE.match(text)):
        yield Line(text, at)
    elif (path := display_path(os.path.join(os.path.dirname(at.path), include[1]))) not in seen:
        yield from _requirements(path, files, seen)


def _setup_py(path: str, files: Files) -> Iterator[Line]:
    """Yield every string in a list, since the lists reach `setup()` in too many ways to follow."""
    module = files.python(path)
    nodes = list(ast.walk(module))
    extras = [value for node in nodes if isinstance(node, ast.Dict) for value in node.values]
    extras += [
        node.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript)
    ]
    for node in nodes:
        for item in node.elts if isinstance(node, ast.List | ast.Tuple | ast.Set) else ():
            if isinstance(item, ast.Constant) and isinstance(item.value, str):
                yield Line(item.value, Location(path, item.lineno), node in extras)


def _setup_cfg(path: str, files: Files) -> Iterator[Line]:
    import configparser

    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(files.display_text(path))
    except configparser.Error as error:
        raise ValueError(error.message.partition("\n")[0]) from None
    section = "options.extras_require"
    extras = parser.items(section) if parser.has_section(section) else []
    main = parser.get("options", "install_requires", fallback="")
    for listed in (main, *(value for _, value in extras)):
        for text in (_COMMENT.sub("", line).strip() for line in listed.split("\n")):
            yield Line(text, _line_with(re.escape(text), path, files), listed is not main)


def _toml(path: str, files: Files) -> Iterator[Line]:
    """Read pyproject.toml in the standard's layout or Poetry's, a Pipfile or pixi.toml."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    def walk(key: str, node: object, is_optional: bool) -> Iterator[Line]:
        is_list = key in ("dependencies", "packages", "pypi-dependencies") or is_optional
        if isinstance(node, list) and is_list:
            for text in (each for each in node if isinstance(each, str)):
                yield Line(text, _line_with(re.escape(text), path, files), is_optional)
        elif isinstance(node, dict) and key.endswith(("dependencies", "packages")):
            for name, value in node.items():
                if key.startswith("optional"):
                    yield from walk(name, value, True)
                else:
                    at = _line_with(rf"^\s*[\"']?{re.escape(name)}[\"']?\s*=", path, files)
                    yield Line(_poetry(name, value), at, is_optional or key.startswith("dev"))
        elif isinstance(node, dict) and key not in _NOT_THE_JOBS:
            for name, value in node.items():
                yield from walk(name, value, is_optional or name in _GROUPS)

    return walk("", tomllib.loads(files.display_text(path)), False)


_GROUPS = ("dependency-groups", "group", "feature", "dev-dependencies")
_NOT_THE_JOBS = ("build-system", "hatch", "tox", "setuptools")


def _poetry(name: str, value: Any) -> str:
    """Return a `name = constraint` entry in pip's syntax, with `|` between alternatives."""
    if isinstance(value, list):
        return name
    if isinstance(value, dict):
        if revision := value.get("tag") or value.get("rev") or value.get("ref"):
            return f"{name} @ git+@{revision}"
        value = value.get("version", "*")

    def convert(found: re.Match[str]) -> str:
        sign, version = found[1] or "==", found[2]
        if sign not in ("^", "~"):
            return f"{'==' if sign == '=' else sign}{version},"
        parts = [int(part) for part in re.findall(r"\d+", version)[:3]]
        kept = next((i for i, n in enumerate(parts) if n), len(parts) - 1) if sign == "^" else 1
        *same, raised = parts[: kept + 1]
        return f">={version},<{'.'.join(map(str, [*same, raised + 1]))},"

    text = re.sub(r"(\^|~=|~|[<>!=]=?)?\s*(\d[\w.*+]*)[\s,]*", convert, str(value).lstrip("*"))
    return f"{name}{text.replace('||', '|')}"


def _toml_lock(path: str, files: Files) -> Iterator[Line]:
    """Read the lock of uv, Poetry or PDM. These can have megabytes, which TOML parses slowly."""
    with open(path, encoding="utf-8-sig") as file:
        text = file.read()
    pins: dict[str, Line] = {}
    number, position = 1, 0
    for found in re.finditer(r'\nname = "([^"]+)"\s*\nversion = "([^"]+)"', text):
        number, position = number + text.count("\n", position, found.end()), found.end()
        # A lock can have a version for each platform or Python. The last is the newest.
        pins[found[1]] = Line(f"{found[1]}=={found[2]}", Location(path, number))
    return iter(pins.values())


def _pipfile_lock(path: str, files: Files) -> Iterator[Line]:
    lock = json.loads(files.display_text(path))
    packages = lock.get("default") if isinstance(lock, dict) else None
    for name, entry in packages.items() if isinstance(packages, dict) else ():
        yield Line(_poetry(name, entry), _line_with(f'"{re.escape(name)}":', path, files))


def _conda(path: str, files: Files) -> Iterator[Line]:
    if "dependencies" not in files.display_text(path):
        return
    root = files.tree(path, "yaml")
    listed = root.node("dependencies") if isinstance(root, Map) else None
    for item in listed.items if isinstance(listed, Seq) else ():
        pip = item.node("pip") if isinstance(item, Map) else None
        for each in pip.items if isinstance(pip, Seq) else [item]:
            yield from _pip_line(text_of(each) or "", each.at or Location(path), files)


def _dockerfile(path: str, files: Files) -> Iterator[Line]:
    is_install = False
    for number, line in enumerate(files.lines(path), 1):
        line = _COMMENT.sub("", line).strip()
        is_install |= bool(re.search(r"\b(pip3?|conda|mamba) install\b", line))
        for word in re.findall(r"[\w.\[\]-]+[<>=~!]=?\d[^\s\"'\\;&]*", line) if is_install else ():
            yield Line(word, Location(path, number))
        is_install &= line.endswith("\\") or not line


def _line_with(pattern: str, path: str, files: Files) -> Location:
    """Return the first line that matches. The TOML, INI and JSON parsers keep no positions."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", files.display_text(path))
    found = re.search(pattern, text, re.MULTILINE)
    return Location(path, text.count("\n", 0, found.end()) + 1 if found else 1)


# Each file name, its reader, and whether its requirements are optional. The first match is used.
_FORMATS: tuple[tuple[str, Reader, bool], ...] = (
    ("requirements.txt", _requirements, False),
    ("pyproject.toml", _toml, False),
    ("setup.cfg", _setup_cfg, False),
    ("setup.py", _setup_py, False),
    ("Pipfile", _toml, False),
    ("pixi.toml", _toml, False),
    ("environment.y*ml", _conda, False),
    *((f"{tool}.lock", _toml_lock, False) for tool in ("uv", "poetry", "pdm")),
    ("Pipfile.lock", _pipfile_lock, False),
    ("*requirements*.txt", _requirements, True),
    ("requirements*.in", _requirements, True),
    ("constraints*.txt", _requirements, True),
    ("*env*.y*ml", _conda, True),
    ("conda*.y*ml", _conda, True),
    ("Dockerfile", _dockerfile, True),
)
