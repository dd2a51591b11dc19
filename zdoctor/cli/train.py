"""Train a model under DDP, FSDP or DeepSpeed ZeRO, with checkpoints that any of them resumes."""

import argparse
import signal
from pathlib import Path

from zdoctor.cli import common, trainers

EXAMPLES = """\
  zdoctor train tiny-gpt.yaml --cpu 2 --stop-at 20
  zdoctor train tiny-gpt.yaml --strategy zero2 --resume  # continue under another engine
  zdoctor train tiny-gpt.yaml --set optimizer.lr=1e-3 --output runs/slower
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a trainer config, such as examples/tiny-gpt.yaml")
    trainers.add_job_flags(parser)
    add("--output", type=Path, metavar="DIR", help="the run's folder (default: runs/<config name>)")
    add("--stop-at", type=common.count, metavar="STEP", help="save and stop after this step")
    add("--resume", action="store_true", help="continue from the newest checkpoint in DIR, if any")


def run(arguments: argparse.Namespace) -> int:
    trainer = trainers.from_config(arguments, arguments.config, arguments.output)
    report = trainer.fit(resume=arguments.resume, stop_at=arguments.stop_at)
    if trainer.is_first_rank:
        common.write_lines(report.to_text())
    return 128 + signal.SIGTERM if report.ended_by == "signal" else common.OK
