"""Compare `zdoctor estimate` with the GPU memory that other projects have published.

    python benchmarks/estimate_accuracy.py [--grid memory.tsv]

With --grid, it compares with a record that model_memory.py made on a GPU instead.
"""

import argparse
import csv
import tempfile
from pathlib import Path
from typing import NamedTuple

from model_configs import write_config
from tabulate import tabulate

import zdoctor

GIB, GB = 2**30, 10**9
PEFT_70B = Path(__file__).parent / "peft-70b"


class Run(NamedTuple):
    title: str
    model: str
    published: float
    # "allocated", "reserved", or "device" for all that nvidia-smi shows.
    measure: str
    keywords: dict
    config_changes: dict = {}  # noqa: RUF012 - never changed


# pytorch/torchtitan, benchmarks/llama3_h100_202412_torchtitan.md, tables 1 and 3.
TORCHTITAN = {"strategy": "fsdp2", "precision": "bf16", "activation_checkpointing": "selective"}
TORCHTITAN |= {"micro_batch": 2, "sequence_length": 8192}
# pytorch/torchtune, README.md, "Optimization flags".
TORCHTUNE = {"precision": "bf16-true", "micro_batch": 2, "sequence_length": 4096}
# Lightning-AI/litgpt, config_hub/finetune/README.md and the YAML files beside it.
LITGPT = {"precision": "bf16-true", "sequence_length": 512}
LORA = {"lora_rank": 32, "lora_targets": "q_proj,v_proj"}
# huggingface/peft, method_comparison/MetaMathQA/results/lora--llama-3.2-3B-rank32.json.
PEFT_3B = LORA | {"precision": "bf16-true", "micro_batch": 4, "sequence_length": 768}


def peft_70b(title, gib, engine, **keywords):
    """huggingface/peft, docs/source/accelerate/deepspeed.md and fsdp.md, of early 2024."""
    target = ("transformers==4.39.0", "accelerate==0.28.0", "trl==0.8.1", "deepspeed==0.14.0")
    keywords |= {"entry": PEFT_70B / f"{engine}.sh", "target": target}
    return Run(f"PEFT, {title}", "llama-2-70b", gib * GIB, "device", keywords)


QLORA = {"arguments": "--quantize", "gpus": 2, "micro_batch": 2, "accumulation": 2}
RUNS = [
    Run("torchtitan, FSDP2 on 8", "llama-3.1-8b", 82.4 * GIB, "reserved", TORCHTITAN | {"gpus": 8}),
    Run("torchtitan, on 128", "llama-3.1-8b", 67.0 * GIB, "reserved", TORCHTITAN | {"gpus": 128}),
    Run("torchtune, packed", "llama-3.2-3b", 60.0 * GIB, "allocated", TORCHTUNE),
    Run("litgpt, LoRA", "llama-3.1-8b", 19.73 * GB, "allocated", LITGPT | LORA),
    Run(
        "litgpt, all weights",
        "tinyllama-1.1b",
        14.10 * GB,
        "allocated",
        LITGPT | {"micro_batch": 4, "accumulation": 8},
    ),
    # litgpt's model has an output layer of its own.
    Run(
        "litgpt, LoRA",
        "llama-3.2-3b",
        9.67 * GB,
        "allocated",
        LITGPT | LORA,
        {"tie_word_embeddings": False},
    ),
    Run("PEFT, LoRA", "llama-3.2-3b", 22.29 * GB, "reserved", PEFT_3B),
    # These are read from plots. That of FSDP with LoRA ranges from 72 to 80, at the last save.
    peft_70b("LoRA, ZeRO-3 on 8", 64, "zero3", micro_batch=8, accumulation=4),
    peft_70b("LoRA, FSDP1 on 8", 72, "fsdp", micro_batch=8, accumulation=4),
    peft_70b("QLoRA, ZeRO-3 on 2", 36.6, "zero3", **QLORA),
    peft_70b("QLoRA, FSDP1 on 2", 35.6, "fsdp", **QLORA),
    peft_70b("QLoRA, FSDP1 on 2, offload", 19.6, "fsdp", **QLORA, offload="all"),
]


def published(folder):
    for run in RUNS:
        model = write_config(folder, run.model, **run.config_changes)
        gpu = zdoctor.estimate(model=model, **run.keywords).gpu
        ours = gpu.allocated_bytes if run.measure == "allocated" else gpu.reserved_bytes
        ours += gpu.context_bytes * (run.measure == "device")
        yield run.title, run.model, run.measure, run.published, ours


def recorded(folder, path):
    """Yield the peaks of the steps, since the recorded job loads and saves in its own way."""
    with path.open(newline="") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if not row["error"]]
    for row in rows:
        rank = int(row["lora"])
        report = zdoctor.estimate(
            model=write_config(folder, row["model"]),
            gpus=int(row["ranks"]),
            precision=row["precision"].removesuffix("-mixed"),
            weight_dtype="fp32" if "mixed" in row["precision"] else "bf16",
            optimizer="adamw-fused" if row["adamw"] == "fused" else "adamw",
            sequence_length=int(row["sequence"]),
            activation_checkpointing=row["checkpointing"] == "True",
            **{key: int(row[key]) for key in ("micro_batch", "accumulation")},
            **{key: row[key] for key in ("strategy", "attention", "offload")},
            **({"lora_rank": rank, "lora_targets": "all-linear"} if rank else {}),
        )
        steady = next(each for each in report.gpu.phases if each.name == "steady-step")
        for measure in ("allocated", "reserved"):
            real = int(row[f"later_steps_{measure}_mib"]) << 20
            ours = getattr(steady, f"{measure}_bytes")
            yield "; ".join(report.settings), row["model"], measure, real, ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--grid", type=Path, help="a record that model_memory.py wrote")
    grid = parser.parse_args().grid
    with tempfile.TemporaryDirectory() as folder:
        rows = [*(recorded(Path(folder), grid) if grid else published(Path(folder)))]
    table = [(*names, real / GIB, ours / GIB, ours / real - 1) for *names, real, ours in rows]
    headers = ("run", "model", "measure", "real GiB", "estimate GiB", "error")
    print(tabulate(table, headers, floatfmt=("", "", "", ".1f", ".1f", "+.1%")))
    for limit in (5, 10):
        close = sum(abs(row[-1]) <= limit / 100 for row in table)
        print(f"within {limit}%: {close} of {len(table)}")


if __name__ == "__main__":
    main()
