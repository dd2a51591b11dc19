"""Predict a job's GPU memory, host memory and disk space, without a GPU or the weights."""

import argparse
from typing import Any

import zdoctor
from zdoctor.cli import common
from zdoctor.estimation.options import CHOICES, Overrides
from zdoctor.reports.formats import FORMATS, render_estimate

EXAMPLES = """\
  zdoctor estimate job.sbatch                            # on the GPU of its --gres
  zdoctor estimate train.py --gpus 8 --gpu A100-80GB --suggest
  zdoctor estimate job.sbatch --gpu H100 --micro-batch 4 # a flag overrides the files
  zdoctor estimate --model Qwen/Qwen2.5-7B --sequence-length 4096 --gpu L40S --lora-rank 16
"""
parse = common.parse_with_script_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [ENTRY] [-- SCRIPT_ARG...]"
    parser.add_argument(
        "entry",
        nargs="?",
        metavar="ENTRY",
        help="a script, config or folder with the job's settings",
    )
    common.add_gpu_flags(parser)
    purpose = "list changes that fit for a tight job too, and not only for one that is too big"
    parser.add_argument("--suggest", action="store_true", help=purpose)
    purpose = "run the code that comes with a model on the Hub or in its folder"
    parser.add_argument("--trust-remote-code", action="store_true", help=purpose)
    purpose = "the package version that the job runs on"
    common.add_repeated_flag(parser, "--target", "PACKAGE==VERSION", purpose)
    common.add_report_flags(parser, FORMATS)
    common.add_also_flag(parser)
    add = parser.add_argument_group("the job's settings, which override ENTRY").add_argument

    def number(flag: str, purpose: str) -> None:
        add(flag, type=common.count, metavar="N", help=purpose)

    def choice(flag: str, purpose: str) -> None:
        names = CHOICES[flag[2:].replace("-", "_")]
        add(flag, choices=names, metavar="NAME", help=f"{purpose}: {', '.join(names)}")

    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    add(
        "--model",
        metavar="NAME",
        help="a name on the Hub, a folder, or MODULE:FACTORY that returns (model, batch)",
    )
    number("--gpus", "the job's total number of GPUs")
    choice("--strategy", "the engine")
    number("--shard-gpus", "for FSDP's hybrid sharding, the GPUs that share one copy of the model")
    choice("--offload", "what is kept in host memory")
    choice("--precision", "mixed precision, or with -true no fp32 weights")
    choice(
        "--weight-dtype", "the dtype that the model is loaded in, if --precision does not imply it"
    )
    choice("--quantization", "how bitsandbytes stores the frozen weights")
    choice("--optimizer", "the optimizer")
    number("--micro-batch", "the samples in one forward pass of one rank")
    number("--accumulation", "the micro-batches in one optimizer step")
    number("--sequence-length", "the tokens in one sample")
    number("--target-length", "the tokens in the labels of an encoder-decoder")
    add("--activation-checkpointing", **switch, help="recompute each block in the backward pass")
    add(
        "--selective-checkpointing",
        action="store_const",
        const="selective",
        dest="activation_checkpointing",
        help="recompute all but attention and every other matrix product",
    )
    choice("--attention", "the implementation of attention")
    add("--fused-loss", **switch, help="never hold the logits of the whole batch")
    add("--expandable-segments", **switch, help="set that option of the CUDA allocator")
    number("--lora-rank", "train a LoRA adapter of this rank")
    add("--lora-targets", metavar="NAME,...", help="its layers, or all-linear (default: PEFT's)")


def run(arguments: argparse.Namespace) -> int:
    wanted = common.wanted_reports(arguments, [arguments.entry] if arguments.entry else [])
    names = (*Overrides._fields, "gpu", "gpu_memory", "suggest", "target", "arguments")
    report = zdoctor.estimate(arguments.entry, **{name: getattr(arguments, name) for name in names})
    for name, file in wanted:
        text = render_estimate(report, name, common.paint(file))
        common.write_report(text, file, report.files)
    return common.FAULT if report.verdict == "too-big" else common.OK
