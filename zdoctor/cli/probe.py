"""Train a tiny sharded model here, and check its loss and its checkpoints."""

import argparse

import zdoctor
from zdoctor.cli import common
from zdoctor.model.job import PRECISIONS, STRATEGIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "config",
        nargs="?",
        metavar="CONFIG",
        help="any setup that check reads, to take settings from",
    )
    common.add_device_flags(parser)
    add("--share-gpu", action="store_true", help="put all of --gpus N on the first GPU")
    add("--strategy", metavar="NAMES", help=f"any of {','.join(STRATEGIES)} (default: all)")
    add("--precision", metavar="NAMES", help=f"any of {','.join(PRECISIONS)} (default: fp32)")
    add("--model", metavar="MODULE:FACTORY", help="a function that returns (model, batch)")
    add("--timeout", type=float, metavar="SECONDS", help="a limit on the whole command")
    add(
        "--log-dir",
        metavar="DIR",
        help="where to make the folder of logs (default: a temporary one)",
    )
    add("--checkpoint-dir", metavar="DIR", help="save in a new folder here, to test that storage")
    common.add_report_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    common.require_writable(arguments.output)

    def write(report: "zdoctor.ProbeReport") -> None:
        text = report.to_json() if arguments.format == "json" else report.to_text()
        common.write_report(text, arguments.output, filter(None, [arguments.config]))

    report = zdoctor.probe(
        arguments.config,
        gpus=arguments.gpus,
        cpu=arguments.cpu,
        strategy=arguments.strategy,
        precision=arguments.precision,
        timeout=arguments.timeout,
        log_dir=arguments.log_dir,
        progress=True,
        checkpoint_dir=arguments.checkpoint_dir,
        share_gpu=arguments.share_gpu,
        model=arguments.model,
        on_report=write,
    )
    return {"pass": common.OK, "fail": common.FAULT}.get(report.status, common.NOT_CHECKED)
