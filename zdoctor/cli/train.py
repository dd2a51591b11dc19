"""Train a small GPT on DDP, FSDP or DeepSpeed ZeRO, with save and resume."""

import argparse
import signal
from pathlib import Path

from zdoctor.cli import common
from zdoctor.model.job import STRATEGIES
from zdoctor.reports.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a trainer config, such as examples/tiny-gpt.yaml")
    common.add_device_flags(parser)
    add("--strategy", choices=STRATEGIES, metavar="NAME", help=f"one of {', '.join(STRATEGIES)}")
    add("--output", type=Path, metavar="DIR", help="the run's folder (default: runs/<config name>)")
    add("--stop-at", type=common.count, metavar="STEP", help="save and stop after this step")
    add("--resume", action="store_true", help="continue from the newest whole checkpoint in DIR")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a config key")


def run(arguments: argparse.Namespace) -> int:
    from zdoctor.frontends.trainer_config import load_job
    from zdoctor.train.session import train

    strategy = [f"strategy={arguments.strategy}"] if arguments.strategy else []
    summary = train(
        load_job(arguments.config, [*arguments.set, *strategy]),
        arguments.output or Path("runs", Path(arguments.config).stem),
        gpus=arguments.gpus,
        cpu=arguments.cpu,
        stop_at=arguments.stop_at,
        resume=arguments.resume,
        say=common.say,
    )
    common.write_report("".join(f"{printable(line)}\n" for line in summary.lines), None)
    if summary.was_stopped:
        return 128 + signal.SIGTERM
    return common.OK if summary.ok else common.FAULT
