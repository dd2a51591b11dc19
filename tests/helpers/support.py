"""Paths and small utilities that are shared by all tests."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ZDOCTOR = str(Path(sys.executable).with_name("zdoctor"))
TINY_GPT = str(ROOT / "examples" / "tiny-gpt.yaml")

PRELUDE = """\
import argparse, collections, copy, functools, json, os, threading
from pathlib import Path
import lightning as L
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader
class Net(L.LightningModule):
    def train_dataloader(self):
        return DataLoader(torch.randn(64, 8), batch_size=4)
    def configure_optimizers(self):
        return AdamW(self.parameters(), lr=0.01)
"""


def script(code):
    """Return `code` after `PRELUDE`, which has common imports and the LightningModule `Net`."""
    return PRELUDE + textwrap.dedent(code)


def write(folder, files):
    """Write `files`, a mapping of path to content. A dict becomes JSON, and text is dedented."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            content = json.dumps(content, indent=1)
        if isinstance(content, str):
            content = textwrap.dedent(content).encode()
        path.write_bytes(content)


def found(report):
    """Return each finding as "<severity> <rule>", leaving out notes."""
    return [f"{f.severity} {f.rule}" for f in report.findings if f.severity != "note"]


def undecided(report):
    """Return the names of the rules that could not be decided."""
    return {each.rule for each in report.undecided}


def run(*arguments, cwd=None, env=None):
    """Run the `zdoctor` command in a subprocess, and capture its output."""
    return subprocess.run(
        [ZDOCTOR, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=300,
    )


def faulty(*faults):
    """Return environment variables that make faults/sitecustomize.py inject the named faults."""
    return {
        "PYTHONPATH": str(ROOT / "tests" / "helpers" / "faults"),
        "PLANTED_FAULTS": ",".join(faults),
    }


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
