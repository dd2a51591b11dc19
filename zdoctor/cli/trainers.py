"""The flags that `train`, `evaluate` and `predict` share, and the Trainer built from them."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zdoctor.cli import common
from zdoctor.model.train_config import STRATEGIES

if TYPE_CHECKING:
    from zdoctor.api.train import Trainer


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    common.add_device_flags(parser)
    add("--strategy", choices=STRATEGIES, metavar="NAME", help=f"one of {', '.join(STRATEGIES)}")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a config key")


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a run's folder, or one checkpoint in it")
    add("--config", metavar="CONFIG", help="the run's config (default: the checkpoint's settings)")
    add_job_flags(parser)


def from_config(
    arguments: argparse.Namespace,
    config: str | dict[str, Any],
    output: Path | None,
    overrides: Sequence[str] = (),
) -> Trainer:
    from zdoctor.api.train import Trainer

    strategy = [f"strategy={arguments.strategy}"] if arguments.strategy else []
    overrides = [*arguments.set, *strategy, *overrides]
    return Trainer(
        config, output=output, gpus=arguments.gpus, cpu=arguments.cpu, overrides=overrides
    )


def from_checkpoint(arguments: argparse.Namespace, overrides: Sequence[str] = ()) -> Trainer:
    from zdoctor.train.inference import saved_settings

    config = arguments.config or saved_settings(arguments.folder)
    return from_config(arguments, config, arguments.folder, overrides)
