"""Verify the claims in docs/guide/choosing.md on the real frameworks."""

import pytest
from guide_pages import files_of, lightning_at_stage, table_row, with_accumulation, with_argument


@pytest.mark.parametrize(
    ("engine", "files"),
    [
        ("DDP", files_of("lightning-ready")),
        ("ZeRO-1", with_accumulation(lightning_at_stage(1))),
        ("ZeRO-2", with_accumulation(lightning_at_stage(2))),
        ("ZeRO-3", with_accumulation(files_of("lightning-zero3"))),
        ("FSDP1", files_of("lightning-fsdp1")),
        ("FSDP2", files_of("lightning-fsdp2")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_per_rank_memory_matches_the_table(engine, files, guide):
    *parts, formula, total = table_row("choosing.md", engine)
    run, full = guide.run(files), guide.run("lightning-ready").parameters
    parameters, gradients, moments = ({"full": full, "1/N": full // 2}[part] for part in parts)
    assert (run.parameters, run.moments) == (parameters, moments)
    # Between micro-batches, DeepSpeed keeps gradients in `.grad` only if it does not shard them.
    assert run.gradients == (0 if "ZeRO" in engine and gradients < full else gradients)

    sizes = (2, 2, 12) if "ZeRO" in engine else (4, 4, 8)
    size = sum(each / 8 if part == "1/N" else each for each, part in zip(sizes, parts, strict=True))
    terms = formula.split(" + ")
    assert size == sum(int(t.removesuffix("/N")) / (8 if "/N" in t else 1) for t in terms)
    assert total == f"{7 * size:g} GB"


def test_stage_0_takes_an_extra_step_in_half_precision(guide):
    run = guide.run(with_argument(lightning_at_stage(0), 'precision="bf16-mixed"'))
    assert run.adam_steps == len(run.losses) + 1
