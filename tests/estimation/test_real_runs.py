"""Estimates against the tensors and the checkpoints of real runs on CPU ranks."""

import pytest
from estimating import phase
from measured_jobs import Case, files_of
from measuring import measurer
from support import write

import zdoctor

ENGINES = ("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3")
# With these, the activations make the peak, and without them the weights and the optimizer do.
LONG = {"batch": 4, "length": 256}
OPTIMIZER, PARAMETERS = (
    ("offload_optimizer", {"device": "cpu"}),
    ("offload_param", {"device": "cpu"}),
)


def plain(strategy, **settings):
    return Case("deepspeed" if "zero" in strategy else "torch", strategy, **settings)


QUICK = [plain(each, precision="bf16") for each in ENGINES]
SLOW = [
    *(plain(each) for each in ENGINES),
    *(plain(each, precision="bf16", **LONG) for each in ENGINES),
    *(Case("transformers", each, "bf16", accumulation=2) for each in ENGINES),
    *(Case("lightning", each, "bf16") for each in ("ddp", "fsdp1", "zero1", "zero2", "zero3")),
    *(
        Case("transformers", e, "bf16", lora=True, **LONG)
        for e in ("ddp", "fsdp2", "zero2", "zero3")
    ),
    *(Case("transformers", each, "bf16", saves_shards=True) for each in ("fsdp2", "zero3")),
    *(Case("transformers", each, "bf16", "tied") for each in ("ddp", "fsdp1", "zero2")),
    *(plain(each, checkpointing=True, **LONG) for each in ("ddp", "fsdp2", "zero3")),
    *(plain(each, model="mixtral", **LONG) for each in ("ddp", "zero2")),
    *(plain(each, ranks=4) for each in ("fsdp1", "zero3")),
    plain("ddp", precision="bf16-true"),
    plain("ddp", attention="eager", **LONG),
    plain("ddp", model="t5", attention="eager", **LONG),
    plain("fsdp2", ranks=4, shard_ranks=2),
    plain("zero2", precision="bf16", zero=(OPTIMIZER,)),
    plain("zero3", precision="bf16", zero=(OPTIMIZER, PARAMETERS)),
]


@pytest.fixture(scope="module")
def measure(tmp_path_factory):
    with measurer(tmp_path_factory.mktemp("logs")) as run:
        yield run


@pytest.mark.usefixtures("models")
@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)], ids=str
)
def test_the_peak_and_the_checkpoint_are_those_of_a_real_run(case, measure, tmp_path):
    write(tmp_path, files_of(case))
    peak = measure(tmp_path, case.ranks, case.accumulation)
    saved = sum(each.stat().st_size for each in (tmp_path / "out").rglob("*") if each.is_file())

    report = zdoctor.estimate(tmp_path / "run.sh", sequence_length=case.length)
    # On the CPU, what is offloaded shares its memory with what is not.
    offloaded = phase(report.host, "training").peak_bytes // case.ranks
    estimated = phase(report.gpu, "steady-step").allocated_bytes + offloaded
    assert estimated == pytest.approx(peak, rel=0.05)
    assert report.checkpoint.bytes == pytest.approx(saved, rel=0.02)
