"""Verify the claims in docs/guide/choosing.md on the real frameworks."""

import json
import re

import pytest
from estimating import GIB, shared_worker
from guide_pages import files_of, lightning_at_stage, table_row, with_accumulation, with_argument
from support import ROOT

from zdoctor.cli.main import main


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
    *parts, formula, _peak, _verdict = table_row("choosing.md", engine)
    run, full = guide.run(files), guide.run("lightning-ready").parameters
    parameters, gradients, moments = ({"full": full, "1/N": full // 2}[part] for part in parts)
    assert (run.parameters, run.moments) == (parameters, moments)
    # Between micro-batches, DeepSpeed keeps gradients in `.grad` only if it does not shard them.
    assert run.gradients == (0 if "ZeRO" in engine and gradients < full else gradients)

    sizes = (2, 2, 12) if "ZeRO" in engine else (4, 4, 8)
    size = sum(each / 8 if part == "1/N" else each for each, part in zip(sizes, parts, strict=True))
    terms = formula.split(" + ")
    assert size == sum(int(t.removesuffix("/N")) / (8 if "/N" in t else 1) for t in terms)


def test_the_commands_give_what_the_page_says(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/guide/choosing.md").read_text().replace("\\\n", "")
    job, flags = re.findall(r"^    zdoctor (estimate .*)", page, re.MULTILINE)

    def estimate(command):
        main([*command.split(), "--format", "json"])
        return json.loads(capsys.readouterr().out)

    with shared_worker():
        report = estimate(job)
        assert report["gpu"]["parts"]["activations"] > 1000 * GIB
        assert report["suggestions"][0]["flags"] == ["--micro-batch 1", "--accumulation 64"]
        for engine in ("DDP", "ZeRO-1", "ZeRO-2", "FSDP2", "FSDP1", "ZeRO-3"):
            report = estimate(f"{flags} --strategy {engine.lower().replace('-', '')}")
            peak = f"{report['gpu']['allocated_bytes'] / GIB:.0f} GiB"
            assert table_row("choosing.md", engine)[-2:] == [peak, report["verdict"]]


def test_stage_0_takes_an_extra_step_in_half_precision(guide):
    run = guide.run(with_argument(lightning_at_stage(0), 'precision="bf16-mixed"'))
    assert run.adam_steps == len(run.losses) + 1
