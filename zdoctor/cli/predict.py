"""Complete prompts with a checkpoint, or compute its outputs for a dataset, as JSON Lines."""

import argparse
import os
import sys
from pathlib import Path

from zdoctor.cli import common, trainers
from zdoctor.model.errors import UsageError

EXAMPLES = """\
  zdoctor predict runs/tiny-gpt --prompt "The "
  zdoctor predict runs/tiny-gpt --input prompts.txt --output completions.jsonl
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trainers.add_checkpoint_arguments(parser)
    add, prompts = parser.add_argument, parser.add_mutually_exclusive_group()
    prompts.add_argument(
        "--prompt", action="append", metavar="TEXT", help="a text to complete; may be repeated"
    )
    prompts.add_argument(
        "--input", type=Path, metavar="FILE", help="a file with one prompt per line"
    )
    add("--max-new-tokens", type=common.count, default=64, metavar="N", help="(default: 64)")
    add("--output", metavar="FILE", help="write to FILE instead of stdout")
    add("--force", action="store_true", help="replace FILE if it exists")


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output
    common.require_writable(output)
    if output and os.path.isfile(output) and not arguments.force:
        raise UsageError(f"{output} exists; pass --force to replace it.")
    trainer = trainers.from_checkpoint(arguments)
    prompts = arguments.input or arguments.prompt
    with trainer.prediction_lines(prompts, arguments.max_new_tokens) as lines:
        if output is None:
            sys.stdout.writelines(lines)
        elif trainer.is_first_rank:
            try:
                with open(output, "w") as file:
                    file.writelines(lines)
            except OSError as error:
                raise UsageError(f"cannot write {output}: {error.strerror}.") from error
    return common.OK
