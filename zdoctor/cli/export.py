"""Merge a checkpoint of zdoctor train into safetensors. Needs no GPU."""

import argparse
from pathlib import Path

from zdoctor.cli import common

EXAMPLES = """\
  zdoctor export runs/tiny-gpt --output tiny-gpt.safetensors
  zdoctor export runs/distilgpt2 --output tuned  # a folder for from_pretrained
  zdoctor export runs/chat --output tuned --merge  # with the adapter added to the weights
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a run's folder, or one checkpoint in it")
    add(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="a .safetensors file; or, for a Hugging Face model, a folder for from_pretrained",
    )
    add("--merge", action="store_true", help="write the whole model, and not only its LoRA adapter")
    add("--force", action="store_true", help="replace FILE if it exists")


def run(arguments: argparse.Namespace) -> int:
    from zdoctor.train.inference import export

    output = arguments.output
    checkpoint, weights = export(
        arguments.folder, output, arguments.force, common.say, arguments.merge
    )
    common.write_lines(
        f"Wrote {weights:,} fp32 parameters from step {checkpoint.step} to {output}."
    )
    return common.OK
