"""Known errors are matched to their rules and causes."""

import pytest
from job_logs import CLOSED, blamed, rank_traceback, torchrun, watchdog

from zdoctor.log_analysis.signatures import signatures
from zdoctor.rules.registry import RULES


def test_every_signature_has_a_fix_and_names_only_existing_rules():
    for each in signatures():
        assert {*each.rules, *[each.name][each.name.startswith("log/") :]} <= RULES.keys()
        assert each.kind == "noise" or (each.fix and (each.cause or each.name in RULES))


@pytest.mark.parametrize(
    ("error", "rule"),
    [
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu-fault"),
        ("RuntimeError: CUDA error: device-side assert triggered", "device-side-assert"),
        ("torch.AcceleratorError: CUDA error: invalid device ordinal", "no-such-gpu"),
        ("OSError: [Errno 28] No space left on device", "disk-full"),
        ("OSError: [Errno 122] Disk quota exceeded", "disk-full"),
        (
            "RuntimeError: unable to write to file </torch_1_2>: No space left on device",
            "shared-memory-full",
        ),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed. ", "killed"),
        ("MemoryError", "host-out-of-memory"),
        ("ValueError: GenerationConfig is invalid: \n- `top_p`", "generation-config-invalid"),
        ("ModuleNotFoundError: No module named 'flash_attn'", "import-failed"),
        (
            "Exception: Current loss scale already at minimum - cannot decrease",
            "loss-scale-at-minimum",
        ),
        ("ValueError: Attempting to unscale FP16 gradients.", "fp16-weights-under-autocast"),
        ("RuntimeError: No backend type associated with device type cpu", "cpu-tensor-under-nccl"),
        ("TypeError: Trainer.__init__() got an unexpected keyword argument 'gpus'", "removed-key"),
        (
            "TypeError: Net.__init__() got an unexpected keyword argument 'gpus'",
            "unrecognised-error",
        ),
        ("TypeError: 'list' object is not callable", "unrecognised-error"),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "unrecognised-error"),
        ("Boom: of the user's own", "unrecognised-error"),
        (
            "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:317, invalid usage\n"
            "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\n"
            "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000",
            "gpu-shared",
        ),
    ],
)
def test_known_errors_are_recognised(triage_lines, error, rule):
    assert blamed(
        triage_lines(rank_traceback(0, CLOSED), rank_traceback(1, error), torchrun(0, 1))
    ) == [(rule, 1)]


def test_error_reported_only_by_the_nccl_watchdog(triage_lines):
    ecc = (
        "[rank5]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:1515] [PG 0 Rank 5] Process group watchdog "
        "thread terminated with exception: CUDA error: uncorrectable ECC error encountered"
    )
    assert blamed(triage_lines(watchdog(0), ecc, torchrun(5, -6))) == [("gpu-fault", 5)]


def test_error_with_several_causes_lists_each_rule_as_undecided(triage_lines):
    report = triage_lines(rank_traceback(1, "RuntimeError: CUDA error: invalid device ordinal"))
    rules = ("more-ranks-than-gpus", "global-rank-as-device", "gpu-hidden-from-task")
    assert report.findings[0].rules == rules == tuple(each.rule for each in report.undecided)
