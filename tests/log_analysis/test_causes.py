"""Failures of clusters and of scripts get the right cause, and advice that fits it."""

import pytest
from job_logs import OOM, SITE, blamed, nccl_error, rank_traceback, steps, traceback

from zdoctor.log_analysis.phrases import required_texts
from zdoctor.log_analysis.signatures import signatures

MEMLOCK = "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"


@pytest.mark.parametrize(
    ("result", "reason", "rule", "advice"),
    [
        ("ncclSystemError", MEMLOCK, "memlock-too-low", "ulimit -l"),
        ("ncclSystemError", MEMLOCK.replace("_iova2", ""), "memlock-too-low", "ulimit -l"),
        ("ncclInvalidUsage", "Multiple Ranks are using the same GPU/Partition.", "gpu-shared", ""),
        *(
            ("ncclUnhandledCudaError", reason, "peer-gpu-hidden", "--gpus-per-node")
            for reason in (
                "Cuda failure 101 'invalid device ordinal'",
                "Cuda failure 'invalid device ordinal'",
            )
        ),
        ("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'", "cuda-out-of-memory", ""),
        ("ncclInternalError", "Bootstrap : no socket interface found", "interface-not-found", ""),
        ("ncclSystemError", "Call to ibv_modify_qp failed", "network-fault", "NCCL_IB_HCA"),
        ("ncclInternalError", "Something new", "nccl-error", "NCCL_DEBUG"),
    ],
)
def test_nccl_errors_are_judged_by_their_last_line(triage_lines, result, reason, rule, advice):
    report = triage_lines(rank_traceback(3, nccl_error(result, reason)))
    assert blamed(report) == [(rule, 3)]
    assert advice in report.findings[0].fix
    assert reason in report.findings[0].error


def test_nccl_warning_explains_an_error_that_gives_no_reason(triage_lines):
    report = triage_lines(
        f"gpu1:70:91 [0] misc/ibvwrap.cc:262 NCCL WARN {MEMLOCK}",
        traceback("RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:8, unhandled system error"),
    )
    assert blamed(report) == [("memlock-too-low", None)]


def test_memory_that_malloc_refuses_is_still_host_memory(triage_lines):
    report = triage_lines(rank_traceback(1, "OSError: [Errno 12] Cannot allocate memory"))
    assert blamed(report) == [("host-out-of-memory", 1)]


@pytest.mark.parametrize("error", [OOM, "RuntimeError: Triton Error [CUDA]: out of memory"])
def test_out_of_gpu_memory_points_to_estimate(triage_lines, error):
    [finding] = triage_lines(rank_traceback(1, error)).findings
    assert (finding.rule, "`zdoctor estimate`" in finding.fix) == ("log/cuda-out-of-memory", True)


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("srun: error: Unable to create step for job 7: More processors requested", "step-refused"),
        ("srun: error: Task launch for StepId=7.0 failed on node gpu9: x", "task-launch-failed"),
        (
            "slurmstepd: error: execve(): /spool/job7/slurm_script: No such file",
            "task-launch-failed",
        ),
        ("sbatch: error: Batch job submission failed: Invalid qos specification", "job-refused"),
        ("sbatch: fatal: Could not establish a configuration source", "slurm-unreachable"),
        ("slurmstepd: error: pyxis: container start failed with error code: 1", "container-failed"),
        ("slurmstepd: error: Exceeded job memory limit", "host-out-of-memory"),
        ("train.sh: 3: torchrun: not found", "command-not-found"),
        ("srun: error: Munge encode failed: Socket communication error", "slurm-unreachable"),
        ("/spool/slurm_script: line 9: torchrun: command not found", "command-not-found"),
        (
            "python: aio.cpp:12: int wait(int): Assertion `n >= 0' failed.",
            "native-assertion-failed",
        ),
    ],
)
def test_errors_without_a_traceback(triage_lines, line, rule):
    assert blamed(triage_lines("Starting", line)) == [(rule, None)]


@pytest.mark.parametrize(
    ("error", "rule"),
    [
        ("RuntimeError: mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)", "shape-mismatch"),
        ("RuntimeError: Expected all tensors to be on the same device", "device-mismatch"),
        ("ImportError: /env/flash.so: undefined symbol: _ZN3c104cuda", "binary-mismatch"),
        ("AttributeError: 'Trainer' object has no attribute 'tokenizer'", "api-mismatch"),
        ("omegaconf.errors.ConfigAttributeError: Missing key rate", "config-key-missing"),
        ("OSError: You are trying to access a gated repo.", "hub-access-denied"),
        ("ValueError: the tokenizer does not have a padding token.", "pad-token-missing"),
        (
            "TypeError: Net.forward() got an unexpected keyword argument 'id'",
            "batch-has-unknown-key",
        ),
    ],
)
def test_errors_of_scripts(triage_lines, error, rule):
    assert blamed(triage_lines(steps(0, 9), rank_traceback(1, error))) == [(rule, 1)]


@pytest.mark.parametrize(
    ("error", "file", "function", "rule"),
    [
        ("NameError: name 'x' is not defined", "/job/model.py", "forward", "script-error"),
        ("KeyError: 'text'", "/job/data.py", "__getitem__", "script-error"),
        ("KeyError: 'text'", f"{SITE}/pandas/core/frame.py", "__getitem__", "unrecognised-error"),
        ("KeyError: 'text'", r"C:\env\site-packages\pandas\frame.py", "get", "unrecognised-error"),
        ("RuntimeError: no more shards", "/job/data.py", "load", "unrecognised-error"),
        ("ValueError: a needs b", f"{SITE}/trl/sft_config.py", "__post_init__", "settings-refused"),
        (
            "ValueError: a needs b",
            f"{SITE}/trl/sft_trainer.py",
            "compute_loss",
            "unrecognised-error",
        ),
        (
            "TypeError: on_step() missing 1 required positional argument: 'index'",
            f"{SITE}/lightning/pytorch/trainer/call.py",
            "_call_callback_hooks",
            "api-mismatch",
        ),
    ],
)
def test_other_errors_are_judged_by_where_they_were_raised(
    triage_lines, error, file, function, rule
):
    report = triage_lines(
        "Traceback (most recent call last):",
        '  File "/job/train.py", line 4, in <module>',
        f'  File "{file}", line 9, in {function}',
        error,
    )
    assert blamed(report) == [(rule, None)]


def test_a_scripts_own_message_is_preferred_to_the_python_error_behind_it(triage_lines):
    report = triage_lines(
        traceback("KeyError: 'wiki'", top="load", through="/job/data.py"),
        "The above exception was the direct cause of the following exception:",
        traceback("ValueError: no dataset is called wiki", through="/job/data.py"),
    )
    assert report.findings[0].error == "ValueError: no dataset is called wiki"


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        (r"out of (GPU|host) memory", ["out of GPU memory", "out of host memory"]),
        (r"rank \d+ has left\.|gone", [" has left.", "gone"]),
        (r"(very )?slow links?", ["slow link"]),
        (r"(?!no )error [a-z|]+ in", ["error "]),
    ],
)
def test_plain_texts_that_a_pattern_requires(pattern, texts):
    assert required_texts(pattern) == texts


def test_every_signature_can_be_ruled_out_by_a_plain_text():
    texts = {text for each in signatures() if each.says for text in required_texts(each.says)}
    assert min(map(len, texts)) >= 4
