"""Reads and caches the user's files, and resolves the paths by which they refer to each other."""

from __future__ import annotations

import ast
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.util import decode_source

from zdoctor.model.values import Location
from zdoctor.parsers.dialects import parse_as
from zdoctor.parsers.encoding import decode, utf8_bom, why_not_utf8
from zdoctor.parsers.tree import Node, NotAnalyzed, Unparsable

MAX_FILE_BYTES = 2_000_000
# How many parent directories are searched for a referenced file outside a git repository.
_PARENTS_OUTSIDE_A_REPOSITORY = 2


class Files:
    """Reads and parses each file at most once.

    Paths are in the form that reports show: relative to the working directory if the file is inside
    it, and absolute otherwise.
    """

    def __init__(self, read: Callable[[str], bytes] | None = None) -> None:
        """`read` replaces reading from disk, so that a fix can be tried before it is written."""
        self.python = cache(self._parse_python)
        self.read_bytes = cache(read or _read_bytes)
        self._without_comments = cache(self._strip_comments)
        self.mentions = cache(self._search)
        self.lines = cache(self._split_lines)
        # Every caller gets the same tree, so callers must not modify it.
        self.tree = cache(self._parse_config)

    def text(self, path: str) -> str:
        """Return the text that a framework gets from `open(path)`, with any byte-order mark.

        Raises `Unparsable` if the file is not UTF-8, because the framework would fail on it.
        """
        data = self.read_bytes(path)
        if problem := why_not_utf8(data):
            raise Unparsable(Location(path, problem.line), problem.cause, "save it as UTF-8")
        return _unix_lines(utf8_bom(data) + decode(data))

    def display_text(self, path: str) -> str:
        """Return the text as an editor would show it, with undecodable bytes replaced."""
        return _unix_lines(decode(self.read_bytes(path), "replace"))

    def _split_lines(self, path: str) -> list[str]:
        try:
            return self.display_text(path).split("\n")
        except NotAnalyzed:
            return []

    def _search(self, path: str, pattern: str) -> bool:
        """Return whether a Python file matches `pattern` outside its comments."""
        return re.search(pattern, self._without_comments(path)) is not None

    def _strip_comments(self, path: str) -> str:
        return re.sub(r"#.*", "", self.display_text(path))

    def _parse_config(self, path: str, dialect: str) -> Node:
        return parse_as(self.text(path), path, dialect)

    def _parse_python(self, path: str) -> ast.Module:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(decode_source(self.read_bytes(path)), path)
        except SyntaxError as error:
            at = Location(path, error.lineno or 1, max(error.offset or 1, 1))
            fix = "correct the syntax, or run zdoctor on a Python at least as new as the job's"
            raise Unparsable(at, f"not valid Python: {error.msg}", fix) from None
        except (ValueError, LookupError) as error:
            raise Unparsable(Location(path), f"not valid Python: {error}") from None
        except (RecursionError, MemoryError):
            raise NotAnalyzed("it nests too deeply for Python's parser") from None


def display_path(path: str) -> str:
    """Return `path` relative to the working directory if it is inside it, or else absolute."""
    absolute = os.path.abspath(path)
    relative = os.path.relpath(absolute)
    return absolute if relative.split(os.sep)[0] == os.pardir else relative


def folders_above(path: str) -> list[str]:
    """Return the file's folder and its parents, up to the repository root or working directory."""
    folders = [os.path.dirname(os.path.abspath(path))]
    while not os.path.exists(os.path.join(folders[-1], ".git")):
        parent = os.path.dirname(folders[-1])
        if parent == folders[-1]:
            here = os.getcwd()
            levels = folders.index(here) if here in folders else _PARENTS_OUTSIDE_A_REPOSITORY
            return folders[: levels + 1]
        folders.append(parent)
    return folders


def find(reference: str, referrer: str, working_dir: str = os.curdir) -> str | None:
    """Resolve a path named in the file `referrer`, or return None if no such file exists.

    The working directory is tried first, then the referrer's folder and its parents.
    """
    return next(existing(reference, [working_dir, *folders_above(referrer)]), None)


def existing(name: str, folders: Iterable[str]) -> Iterator[str]:
    """Yield the path of `name` in each of the folders that contains such a file."""
    candidates = (os.path.join(folder, name) for folder in folders)
    return (display_path(path) for path in candidates if os.path.isfile(path))


def _read_bytes(path: str) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise NotAnalyzed("it is not a regular file")
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise NotAnalyzed(f"it cannot be read ({error.strerror})") from None
    if len(data) > MAX_FILE_BYTES:
        raise NotAnalyzed(f"it is larger than {MAX_FILE_BYTES // 1_000_000} MB")
    return data


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
