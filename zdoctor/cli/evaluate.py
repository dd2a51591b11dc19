"""Compute a checkpoint's loss on validation data, under any strategy."""

import argparse
import json

from zdoctor.cli import common, trainers

EXAMPLES = """\
  zdoctor evaluate runs/tiny-gpt --data held-out.txt
  zdoctor evaluate runs/spirals --config spirals.yaml  # for a run that names your own code
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trainers.add_checkpoint_arguments(parser)
    parser.add_argument(
        "--data",
        metavar="FILE",
        help="a file, folder or Hub name to use instead of the config's validation data",
    )
    common.add_report_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    common.require_writable(arguments.output)
    path = json.dumps(arguments.data, ensure_ascii=False)
    keys = (f"path={path}", "factory=", "arguments=", "split=")
    other_data = [f"validation.{each}" for each in keys]
    trainer = trainers.from_checkpoint(arguments, other_data if arguments.data else [])
    result = trainer.evaluate()
    if trainer.is_first_rank:
        text = result.to_json() if arguments.format == "json" else result.to_text()
        common.write_report(
            text, arguments.output, filter(None, (arguments.data, arguments.config))
        )
    return common.FAULT if result.loss is None else common.OK
