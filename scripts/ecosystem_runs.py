"""Run one version of `zdoctor check` in a checkout, for ecosystem.py."""

import compileall
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
# `python -m zdoctor` would put the checkout on sys.path, where its own yaml.py, say, would be
# imported. A script puts its own folder there instead, which also selects the version.
STARTER = "import runpy\nrunpy.run_module('zdoctor', run_name='__main__')\n"


class InputError(Exception):
    """A folder, revision or list of faults cannot be used."""


class Finding(NamedTuple):
    path: str
    line: int
    severity: str
    rule: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.severity}[{self.rule}] {self.message}"


class Run(NamedTuple):
    """The result of one check."""

    cpu_s: float
    output: str = ""
    findings: Sequence[Finding] = ()
    undecided: Sequence[str] = ()
    unchecked: Sequence[str] = ()
    crash: str | None = None


class Version(NamedTuple):
    """A copy of zdoctor that is ready to run."""

    starter: Path
    timeout_s: int

    def check(self, checkout: Path, arguments: Sequence[str] = (".",), seed: int = 1) -> Run:
        package_folder, started_s = str(self.starter.parent), children_cpu_s()
        try:
            process = subprocess.run(
                [sys.executable, self.starter, "check", "--format", "json", *arguments],
                cwd=checkout,
                env={**os.environ, "PYTHONHASHSEED": str(seed), "PYTHONPATH": package_folder},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self.timeout_s,
            )
        except subprocess.TimeoutExpired:
            return Run(children_cpu_s() - started_s, crash=f"no result in {self.timeout_s} s")
        return read_result(process, children_cpu_s() - started_s)


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def read_result(process: "subprocess.CompletedProcess[str]", cpu_s: float) -> Run:
    try:
        report = json.loads(process.stdout)
    except ValueError:
        report = None
    last_line = "".join(process.stderr.strip().splitlines()[-1:])
    if report is None and process.returncode == 2:
        return Run(cpu_s, last_line, unchecked=[last_line])
    if report is None or process.returncode not in (0, 1, 2):
        return Run(cpu_s, crash=f"exit {process.returncode}: {last_line}")
    return Run(
        cpu_s,
        process.stdout,
        [Finding(*(each[key] for key in Finding._fields)) for each in report["findings"]],
        [each["rule"] for each in report["undecided"]],
        [f"{each['path']}: not checked: {each['reason']}" for each in report["unchecked"]],
    )


def prepare(source: str, folder: Path, timeout_s: int) -> Version:
    """Copy zdoctor from a source folder or a git revision into `folder`."""
    package = Path(source, "zdoctor")
    if (package / "__main__.py").is_file():
        shutil.copytree(package, folder / "zdoctor", ignore=shutil.ignore_patterns("__pycache__"))
    else:
        archive = subprocess.run(
            ["git", "-C", ROOT, "archive", "--format=zip", "--end-of-options", source, "zdoctor"],
            capture_output=True,
        )
        if archive.returncode:
            raise InputError(
                f"{source} is neither a folder that holds zdoctor/ nor a git revision "
                f"({archive.stderr.decode(errors='replace').strip()})"
            )
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    # Otherwise the first repository's time would include the compilation.
    compileall.compile_dir(folder, quiet=2)
    starter = folder / "start_zdoctor.py"
    starter.write_text(STARTER)
    return Version(starter, timeout_s)


def checkouts_in(folder: Path, only: Sequence[str] | None) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    names = [each.name for each in folder.iterdir() if each.is_dir() and each.name[0] != "."]
    if not names:
        raise InputError(f"{folder} has no checkouts: put each repository in a folder of its own")
    if missing := sorted(set(only or ()) - set(names)):
        raise InputError(f"{folder} has no checkout named {', '.join(missing)}")
    return [folder / name for name in sorted(set(only or names))]
