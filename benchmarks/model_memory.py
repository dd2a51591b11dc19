"""Record one rank's peak GPU memory, and checkpoint sizes, for Transformers models on each engine.

    python benchmarks/model_memory.py [--model a,b] > memory.tsv

It needs one 80 GB GPU. Each row is three optimizer steps in new processes, with random weights and
random tokens, and its columns hold every setting. model_memory_job.py has the job.
`estimate_accuracy.py --grid memory.tsv` compares the record with the estimates.
"""

import argparse
import csv
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from zdoctor.environment import devices
from zdoctor.train.launcher import new_supervisor


@dataclass(frozen=True)
class Row:
    model: str
    strategy: str = "ddp"
    ranks: int = 1
    # With "nccl", the ranks share the GPU. With "fake", only rank 0 runs, on torch's fake process
    # group: its tensors and kernels are real, but its collectives move nothing and take no time.
    backend: str = "nccl"
    # "bf16-mixed" keeps fp32 weights, or under ZeRO an fp32 copy. "bf16-true" keeps neither.
    precision: str = "bf16-mixed"
    # The rank of a LoRA adapter on all linear layers, or 0 to train every weight.
    lora: int = 0
    micro_batch: int = 1
    sequence: int = 1024
    accumulation: int = 1
    checkpointing: bool = False
    attention: str = "sdpa"
    # The implementation of torch's AdamW: "fused" or "foreach".
    adamw: str = "fused"
    # What is kept in host memory: "none", "optimizer", or "all" for the parameters too.
    offload: str = "none"
    saves: bool = False


PHASES = ("setup", "first_step", "later_steps", "save")
RESULTS = [
    *("parameters", "trainable"),
    *(f"{phase}_{kind}_mib" for phase in PHASES for kind in ("allocated", "reserved")),
    *("between_steps_allocated_mib", "allocator_retries", "host_peak_mib", "checkpoint_bytes"),
    *("gpu", "versions", "error"),
]
SHARDED = ("fsdp1", "fsdp2", "zero1", "zero2", "zero3")
TRUE = "bf16-true"


def on_fake_ranks(row, strategies=SHARDED, ranks=8):
    return [replace(row, strategy=each, ranks=ranks, backend="fake") for each in strategies]


def grid():
    small = Row("gpt2", micro_batch=4)
    yield replace(small, saves=True)
    yield replace(small, precision=TRUE, saves=True)
    yield replace(small, lora=16, saves=True)
    yield replace(small, attention="eager")
    yield replace(small, micro_batch=16)
    # The same jobs on real and on fake ranks show how far the fake ones can be trusted.
    for strategy in ("ddp", *SHARDED):
        yield replace(small, strategy=strategy, ranks=2, saves=True)
    yield from on_fake_ranks(small, ranks=2)

    for name in ("t5-base", "mixtral-0.5b"):
        other = Row(name, micro_batch=4, sequence=512)
        yield from (other, replace(other, checkpointing=True))
        yield from on_fake_ranks(other, ("fsdp2", "zero2"))

    qwen = Row("qwen2.5-0.5b")
    yield from (qwen, replace(qwen, adamw="foreach"), replace(qwen, accumulation=2))
    yield from (replace(qwen, precision=TRUE), replace(qwen, micro_batch=4))
    for attention in ("sdpa", "eager"):
        yield replace(qwen, sequence=2048, attention=attention)
        yield replace(qwen, sequence=4096, attention=attention, checkpointing=True)
    yield from on_fake_ranks(replace(qwen, accumulation=2))
    yield from on_fake_ranks(replace(qwen, offload="optimizer"), ("zero1", "zero2", "zero3"))
    yield from on_fake_ranks(replace(qwen, offload="all"), ("fsdp1", "fsdp2", "zero3"))

    one = Row("llama-3.2-1b", sequence=2048, checkpointing=True)
    yield from (one, replace(one, checkpointing=False), replace(one, precision=TRUE, lora=16))
    yield from (replace(one, strategy="zero2"), replace(one, strategy="zero3"))
    yield from on_fake_ranks(one)

    three = Row("llama-3.2-3b", sequence=2048, checkpointing=True)
    yield from (replace(three, precision=TRUE), replace(three, precision=TRUE, lora=16))
    yield from on_fake_ranks(replace(three, checkpointing=False), ("fsdp2", "zero3"), 4)

    eight = Row("llama-3.1-8b", sequence=4096, checkpointing=True)
    yield from on_fake_ranks(eight)
    yield from on_fake_ranks(eight, ("fsdp2", "zero3"), 64)
    yield from on_fake_ranks(replace(eight, offload="all"), ("zero3",), 64)
    adapter = replace(eight, precision=TRUE, lora=16)
    yield from (adapter, replace(adapter, checkpointing=False, sequence=2048))
    yield from on_fake_ranks(adapter, ("fsdp2",))
    yield from on_fake_ranks(replace(eight, lora=16), ("zero3",))


def measure(supervisor, row, kind):
    """Return rank 0's results for `row`, or the error that stopped it."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"settings": asdict(row), "kind": kind, "folder": folder}
        processes = row.ranks if row.backend == "nccl" else 1
        outcome = supervisor.run("row", "model_memory_job:run", arguments, processes)
    if outcome.failure:
        print(outcome.logs[0].read_text()[-3000:], file=sys.stderr)
        return {"error": outcome.failure.detail.partition(" (log: ")[0][:200]}
    return next(each for each in outcome.of_kind("result") if each["rank"] == 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", help="only the rows of these models")
    models = parser.parse_args().model
    rows = [row for row in grid() if not models or row.model in models.split(",")]
    if not rows:
        parser.error(f"the models are {', '.join(dict.fromkeys(row.model for row in grid()))}")
    chosen, columns = devices.choose(2, None, share_gpu=True), [*asdict(rows[0]), *RESULTS]
    table = csv.DictWriter(
        sys.stdout, columns, extrasaction="ignore", delimiter="\t", lineterminator="\n"
    )
    table.writeheader()
    with (
        tempfile.TemporaryDirectory() as logs,
        new_supervisor(
            chosen, Path(logs), SHARDED, silence_s=120, modules=["model_memory_job"]
        ) as supervisor,
    ):
        for row in rows:
            table.writerow({**asdict(row), **measure(supervisor, row, chosen.kind)})
            sys.stdout.flush()


if __name__ == "__main__":
    main()
