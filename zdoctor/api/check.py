"""`zdoctor.check` and its report."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module

from zdoctor.api.checker import CheckOptions, check_files
from zdoctor.model.errors import UsageError
from zdoctor.model.findings import CheckResult, require_fail_on
from zdoctor.reports import formats

Names = str | Sequence[str]


@dataclass(frozen=True)
class CheckReport(CheckResult):
    """The result of `zdoctor.check`, with methods to print it and to assert on it."""

    # A dataclass takes its fields from here, and not from a plain base class.
    __annotations__ = CheckResult.__annotations__
    silenced = field(default_factory=list)
    # These are too long for a repr.
    excerpts = field(repr=False)
    diff = field(default="", repr=False)
    summaries = field(default=None, repr=False)
    understood = field(default=(), repr=False)

    def to_text(self) -> str:
        return self.render("text")

    def to_json(self) -> str:
        return self.render("json")

    def render(self, format: str, fail_on: str = "error") -> str:
        """Return the report in any format that `--format` accepts."""
        require_fail_on(fail_on)
        return formats.render_check(self, format, fail_on)

    def assert_ok(self, fail_on: str = "error") -> None:
        __tracebackhide__ = True
        if self.fails(fail_on):
            raise AssertionError(self.to_text())


def check(
    *paths: str | os.PathLike[str] | object,
    gpus: int | None = None,
    nodes: int | None = None,
    target: Names = (),
    select: Names = (),
    ignore: Names = (),
    effective: bool = False,
    fix: bool = False,
    unsafe_fixes: bool = False,
    arguments: str | Sequence[str | os.PathLike[str]] = (),
    gpu: str | None = None,
    gpu_memory: float | None = None,
) -> CheckReport:
    """Read the setups in `paths` and apply the rules. Raises UsageError if there is no setup.

    `arguments` are those of the shell or Python script among the paths, as a list or as one string
    that is split as the shell would.

    Instead of paths, it also takes a live Lightning or Transformers Trainer, followed by its model
    and, for Lightning, its datamodule or training DataLoader.
    """
    options = CheckOptions(
        gpus,
        nodes,
        listed(target),
        listed(select),
        listed(ignore),
        effective,
        split_words(arguments),
    )._replace(gpu=gpu, gpu_memory=gpu_memory)
    files = [os.fspath(path) for path in paths if isinstance(path, str | os.PathLike)]
    if unsafe_fixes and not fix:
        raise UsageError("unsafe_fixes=True needs fix=True.")
    if len(files) < len(paths):
        if arguments:
            raise UsageError("arguments are a script's, so pass its path and not a live trainer.")
        if fix:
            raise UsageError("fix=True edits files, so pass their paths and not a live trainer.")
        result = import_module("zdoctor.api.live").check_live(paths, options)
    elif fix:
        fix_files = import_module("zdoctor.api.fix").fix
        result = fix_files(files, options, write=True, unsafe=unsafe_fixes)
    else:
        result = check_files(files, options)
    return CheckReport(**vars(result))


def split_words(arguments: str | Sequence[str | os.PathLike[str]]) -> list[str]:
    try:
        return shlex.split(arguments) if isinstance(arguments, str) else [*map(str, arguments)]
    except ValueError as error:
        raise UsageError(f"the arguments {arguments!r} cannot be split: {error}.") from None


def listed(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
