"""Merge a checkpoint of zdoctor train into one safetensors file. Needs no GPU."""

import argparse
from importlib import import_module
from pathlib import Path

from zdoctor.cli import common
from zdoctor.model.errors import UsageError
from zdoctor.reports.terminal import printable
from zdoctor.train.devices import not_installed
from zdoctor.train.store import find_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a run's folder, or one checkpoint in it")
    add("--output", type=Path, required=True, metavar="FILE", help="the .safetensors file to write")
    add("--force", action="store_true", help="replace FILE if it exists")


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output
    if missing := not_installed("export", ("torch", "numpy", "safetensors")):
        raise UsageError(missing)
    if output.suffix != ".safetensors":
        raise UsageError(f"--output is {output}, and must end in .safetensors.")
    if output.exists() and not arguments.force:
        raise UsageError(f"{output} exists; pass --force to replace it.")
    checkpoint = find_checkpoint(arguments.folder, common.say)
    weights = import_module("zdoctor.train.export").export(checkpoint, output)
    summary = f"Wrote {weights:,} fp32 weights of step {checkpoint.step} to {output}."
    common.write_report(f"{printable(summary)}\n", None)
    return common.OK
