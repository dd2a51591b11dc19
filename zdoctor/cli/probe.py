"""Train a tiny sharded model on this hardware, and check its loss and its checkpoints."""

import argparse

import zdoctor
from zdoctor.cli import common
from zdoctor.model.train_config import PRECISIONS, STRATEGIES
from zdoctor.reports.formats import FORMATS, render_probe

EXAMPLES = """\
  zdoctor probe --gpus 8                        # every engine, on 8 GPUs
  zdoctor probe --cpu 2 --strategy fsdp2,zero3  # two engines, without a GPU
  zdoctor probe train.py --precision fp32,bf16  # with your Trainer's settings and callbacks
  zdoctor probe --checkpoint-dir /scratch/me    # also test that storage
  srun zdoctor probe --min-bandwidth 100        # every GPU of a SLURM allocation
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "config",
        nargs="?",
        metavar="CONFIG",
        help="a config, script or folder whose settings to use (default: probe only the hardware)",
    )
    common.add_device_flags(parser)
    add("--share-gpu", action="store_true", help="run all N ranks of --gpus on the first GPU")
    add("--strategy", metavar="NAMES", help=f"any of {','.join(STRATEGIES)} (default: all)")
    add("--precision", metavar="NAMES", help=f"any of {','.join(PRECISIONS)} (default: fp32)")
    add("--model", metavar="MODULE:FACTORY", help="a function that returns (model, batch)")
    add("--timeout", type=float, metavar="SECONDS", help="a time limit for the whole command")
    purpose = "fail if an all-reduce has a lower bus bandwidth"
    add("--min-bandwidth", type=float, metavar="GB/S", help=purpose)
    add(
        "--log-dir",
        metavar="DIR",
        help="create the log folder in DIR (default: a temporary folder)",
    )
    add(
        "--checkpoint-dir",
        metavar="DIR",
        help="save checkpoints in a new folder in DIR, to test that storage",
    )
    common.add_report_flags(parser, FORMATS)
    common.add_also_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    wanted = common.wanted_reports(arguments, [arguments.config] if arguments.config else [])

    def write(report: "zdoctor.ProbeReport") -> None:
        for name, file in wanted:
            common.write_report(render_probe(report, name, common.paint(file)), file)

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
        min_bandwidth=arguments.min_bandwidth,
    )
    return common.exit_code(report.status)
