"""Train a tiny sharded model here, and check its loss and its checkpoints."""

import argparse

import zdoctor
from zdoctor.cli import common
from zdoctor.model.train_config import PRECISIONS, STRATEGIES
from zdoctor.reports.formats import FORMATS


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
    common.add_report_flags(parser, FORMATS)
    common.add_also_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    wanted = common.wanted_reports(arguments, [arguments.config] if arguments.config else [])

    def write(report: "zdoctor.ProbeReport") -> None:
        for name, file in wanted:
            common.write_report(report.render(name), file)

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
