"""Triage of logs in the wording of GPUs, SLURM and other launchers, which tests cannot run."""

import json
import random

import pytest

from zdoctor.api.triage import triage
from zdoctor.log_analysis.signatures import signatures
from zdoctor.rules.registry import RULES

SITE = "/env/lib/python3.11/site-packages"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
CLOSED = "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:91"


def raised(error, prefix="", top="<module>", through=f"{SITE}/torch/nn/modules/linear.py"):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/job/train.py", line 40, in {top}',
        "    loss = model(batch)",
        f'  File "{through}", line 125, in forward',
        '    raise KeyError("no error")',
        *error.split("\n"),
    ]
    return [prefix + line for line in lines]


def on(rank, error, **options):
    return raised(error, f"[rank{rank}]: ", **options)


def steps(first, last):
    return [f"step {n}: loss {5 / (n + 1):.4f}" for n in range(first, last)]


def watchdog(rank, work=70, kind="ALLREDUCE"):
    head = f"[rank{rank}]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:616] "
    timeout = (
        f"[Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={work}, "
        f"OpType={kind}, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600012 milliseconds."
    )
    group = f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}] "
    return [
        head + timeout,
        f"{head}{group}Exception (either an error or timeout) detected by watchdog at work: {work}"
        f", last enqueued NCCL work: {work}, last completed NCCL work: {work - 1}.",
        f"{head}{group}Process group watchdog thread terminated with exception: {timeout}",
        "terminate called after throwing an instance of 'c10::DistBackendError'",
        f"  what():  {group}Process group watchdog thread terminated with exception: {timeout}",
    ]


def torchrun(rank, code, local_rank=None, host="gpu1"):
    local_rank = rank if local_rank is None else local_rank
    return [
        f"E0301 10:00:01.000 7 torch/distributed/elastic/multiprocessing/api.py:869] failed "
        f"(exitcode: {code}) local_rank: {local_rank} (pid: 9) of binary: /env/bin/python",
        *raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
        "Root Cause (first observed failure):",
        "[0]:",
        f"  host      : {host}",
        f"  rank      : {rank} (local_rank: {local_rank})",
        f"  exitcode  : {code} (pid: 9)",
        "  error_file: <N/A>",
    ]


def under(prefix, lines):
    return [prefix + line for line in lines]


def mixed(*logs, seed=0):
    """Each log's lines in their order, shuffled among the others'."""
    turns = [index for index, log in enumerate(logs) for _ in log]
    random.Random(seed).shuffle(turns)
    readers = [iter(log) for log in logs]
    return [next(readers[turn]) for turn in turns]


@pytest.fixture
def read(tmp_path):
    def run(*parts):
        lines = [line for part in parts for line in ([part] if isinstance(part, str) else part)]
        (tmp_path / "job.log").write_text("".join(f"{line}\n" for line in lines))
        report = triage(tmp_path / "job.log")
        for finding in report.findings:
            assert finding.at.line <= len(lines)
        return report

    return run


def blamed(report):
    return [(each.rule.removeprefix("log/"), each.rank) for each in report.findings]


def test_signatures_name_only_rules_that_exist_and_say_what_to_do():
    for each in signatures():
        assert {*each.rules, *[each.name][each.name.startswith("log/") :]} <= RULES.keys()
        assert each.kind == "noise" or (each.fix and (each.cause or each.name in RULES))


@pytest.mark.parametrize("seed", range(20))
def test_the_real_error_is_found_in_any_interleaving(read, seed):
    peers = [watchdog(0), watchdog(1), on(3, CLOSED), steps(0, 2)]
    lines = [*steps(0, 30), *mixed(*peers, on(2, OOM), seed=seed), *torchrun(0, -6)]
    report = read(lines)
    assert blamed(report) == [("cuda-out-of-memory", 2)]
    assert lines[report.findings[0].at.line - 1] == f"[rank2]: {OOM}"
    assert str(report.findings[0].related[0].at) == "/job/train.py:40:1"
    assert {(0, 1), (3,)} <= {each.ranks for each in report.follow_on}


@pytest.mark.parametrize(
    ("prefix", "rank", "host"),
    [
        ("[rank3]: ", 3, None),
        ("[default1]:[rank9]: ", 9, None),
        (" 3: ", 3, None),
        ("[Rank 3] ", 3, None),
        ("1: [rank11]: ", 11, None),
        ("worker-1: [rank3]: ", 3, "worker-1"),
        ("10.0.0.2: ", None, "10.0.0.2"),
        ("master: ", None, "master"),
        ("[1,3]<stderr>:", 3, None),
        ("[1,mpirank:3,algo-1]<stderr>:", 3, None),
        ("\x1b[36m(RayTrainWorker pid=77, ip=10.0.0.2)\x1b[0m [rank3]: ", 3, "10.0.0.2"),
        ("2026-03-01T10:00:00.123456Z [rank3]: ", 3, None),
        ("[2026-03-01 10:00:00] 3: ", 3, None),
        ("[pod/job-worker-1/pytorch] ", None, "job-worker-1"),
        ("some tool's own prefix || ", None, None),
    ],
)
def test_prefixes(read, prefix, rank, host):
    [finding] = read(raised("StopIteration", prefix)).findings
    assert (finding.error, finding.rank, finding.host) == ("StopIteration", rank, host)


def test_a_label_or_a_local_rank_is_not_taken_for_the_rank(read):
    assert blamed(read(raised(OOM, "[default1]:"))) == [("cuda-out-of-memory", None)]
    for prefix in ("1: ", "1: [default1]:"):
        other = under("0: ", torchrun(0, -6, host="gpu0"))
        [finding] = read(raised(OOM, prefix), other, under("1: ", torchrun(9, 1, 1))).findings
        assert (finding.rank, finding.local_rank, finding.host) == (9, 1, "gpu1")


def test_without_prefixes_the_launcher_names_the_rank_unless_a_peer_failed_too(read):
    assert blamed(read(raised(OOM), torchrun(2, 1))) == [("cuda-out-of-memory", 2)]
    lines = mixed(raised(OOM), raised(CLOSED))
    assert blamed(read(lines, torchrun(2, 1))) == [("cuda-out-of-memory", None)]


def test_ranks_that_write_into_one_line(read):
    name, message = "AssertionError", "Check batch related parameters."
    report = read(raised(f"{name}{name}: : {message}{message}"))
    assert blamed(report) == [("batch-arithmetic", None)]
    first, *rest = on(1, OOM)
    report = read(
        f"\r 5%|#| 5/100 [00:01<00:19, 5it/s]{first}", rest[:-1], on(0, CLOSED)[0] + rest[-1]
    )
    assert blamed(report) == [("cuda-out-of-memory", 1)]


def test_all_ranks_with_the_error_are_listed(read):
    [finding] = read(mixed(*(on(rank, OOM) for rank in (1, 2, 3, 6)))).findings
    assert finding.ranks == (1, 2, 3, 6)


DURING = ["", "During handling of the above exception, another exception occurred:", ""]


def test_chains(read):
    cleanup = on(1, "AttributeError: 'NoneType' object has no attribute 'close'")
    during = under("[rank1]: ", DURING)
    assert blamed(read(on(1, OOM), during, cleanup)) == [("cuda-out-of-memory", 1)]
    report = read(on(1, CLOSED), during, cleanup, on(0, "ValueError: bad"))
    assert (blamed(report), report.findings[0].error) == (
        [("unrecognised-error", 0)],
        "ValueError: bad",
    )
    [finding] = read(on(1, "ImportError: no apex"), during, on(1, "ValueError: bad")).findings
    assert (finding.rule, finding.error) == ("log/unrecognised-error", "ValueError: bad")
    assert "ImportError: no apex" in finding.related[-1].message


def test_an_error_that_a_parent_process_quotes(read):
    spawn = raised("torch.multiprocessing.spawn.ProcessRaisedException: ")
    quoted = ["", "-- Process 1 terminated with the following error:", *raised(OOM, top="_wrap")]
    [finding] = read(spawn, quoted).findings
    assert (finding.rule, finding.local_rank) == ("log/cuda-out-of-memory", 1)

    first, *rest = raised("KeyError: 'text'", top="wrapper")
    [finding] = read(torchrun(5, 1), f"  traceback : {first}", under("  ", rest)).findings
    assert (finding.error, finding.rank) == ("KeyError: 'text'", 5)

    ray = raised("ray.exceptions.RayTaskError(KeyError): ray::Worker.run() (pid=7, ip=10.0.0.2)")
    assert read(ray, rest).findings[0].error == "KeyError: 'text'"


def test_tracebacks_in_other_dress(read):
    rich = ["╭── Traceback (most recent call last) ──╮", "│ /job/train.py:9 in <module> │", "╰──╯"]
    one_line = json.dumps({"level": "error", "text": "\n".join(raised(OOM))})
    for log in ([*rich, OOM], one_line, raised(OOM)[3:], OOM):
        assert blamed(read(log)) == [("cuda-out-of-memory", None)]
    [finding] = read(on(4, "")[:3]).findings
    assert (finding.rank, "breaks off" in finding.error) == (4, True)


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
def test_causes(read, error, rule):
    assert blamed(read(on(0, CLOSED), on(1, error), torchrun(0, 1))) == [(rule, 1)]


def test_an_error_that_only_the_watchdog_thread_reports(read):
    ecc = (
        "[rank5]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:1515] [PG 0 Rank 5] Process group watchdog "
        "thread terminated with exception: CUDA error: uncorrectable ECC error encountered"
    )
    assert blamed(read(watchdog(0), ecc, torchrun(5, -6))) == [("gpu-fault", 5)]


def test_a_shared_message_names_no_one_rule(read):
    report = read(on(1, "RuntimeError: CUDA error: invalid device ordinal"))
    rules = ("more-ranks-than-gpus", "global-rank-as-device")
    assert report.findings[0].rules == rules == tuple(each.rule for each in report.undecided)


STEP = "slurmstepd: error: *** STEP 7.0 ON gpu1 CANCELLED AT 2026-03-01T10:00:00"
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."
SIGNALLED = raised("torch.distributed.elastic.multiprocessing.api.SignalException: got signal: 15")
DEEPSPEED = (
    "[ERROR] [launch.py:321:sigkill_handler] ['t.py', '--local_rank=7'] exits with return code = "
)


@pytest.mark.parametrize(
    ("lines", "rule", "rank"),
    [
        ([*watchdog(0), *torchrun(1, -9)], "killed", 1),
        (
            [*torchrun(1, -9), OOM_KILL, "srun: error: gpu1: task 0: Out Of Memory"],
            "host-out-of-memory",
            1,
        ),
        (
            [OOM_KILL, "srun: error: gpu1: task 3: Out Of Memory", f"{STEP} ***"],
            "host-out-of-memory",
            3,
        ),
        (["srun: error: gpu1: task 3: Segmentation fault (core dumped)"], "segmentation-fault", 3),
        (
            raised("ProcessExitedException: process 1 terminated with signal SIGKILL"),
            "killed",
            None,
        ),
        (["during training, rank 1 died of signal 9 (Killed) (log: rank1.log)"], "killed", 1),
        (
            ["during training, rank 1 raised MemoryError: x (log: rank1.log)"],
            "host-out-of-memory",
            1,
        ),
        (torchrun(2, -7), "bus-error", 2),
        (torchrun(2, -6), "aborted", 2),
        ([DEEPSPEED + "-11"], "segmentation-fault", None),
        ([DEEPSPEED + "1"], "rank-failed", None),
        ([*on(0, CLOSED), *torchrun(1, 3)], "rank-failed", 1),
        (["/var/spool/slurm_script: line 9:  8156 Killed   python train.py"], "killed", None),
        (
            [
                "mpirun noticed that process rank 3 with PID 0 on node gpu1 "
                "exited on signal 9 (Killed)."
            ],
            "killed",
            3,
        ),
        (
            [f"{STEP} DUE TO TIME LIMIT ***", *SIGNALLED, "srun: error: gpu1: task 0: Killed"],
            "time-limit",
            None,
        ),
        ([*SIGNALLED, *on(1, CLOSED), f"{STEP} DUE TO PREEMPTION ***"], "preempted", None),
        ([f"{STEP} ***", *SIGNALLED, *on(1, "ValueError: closed file")], "stopped", None),
        ([*on(2, OOM), f"{STEP} DUE TO TIME LIMIT ***"], "cuda-out-of-memory", 2),
        ([*watchdog(1), f"{STEP} DUE TO TIME LIMIT ***"], "collective-timeout", 0),
        ([*watchdog(0), *watchdog(1), *torchrun(1, -9)], "collective-timeout", None),
        (["[rank1]: ERROR no shard for this rank", *torchrun(1, 1)], "unrecognised-error", 1),
    ],
)
def test_deaths_without_a_traceback(read, lines, rule, rank):
    assert blamed(read(steps(0, 20), lines)) == [(rule, rank)]


def test_timeouts_alone_show_who_was_absent(read):
    waiting = mixed(*map(watchdog, (0, 1, 2)))
    report = read("dist_world_size=4", waiting, torchrun(0, -6))
    assert blamed(report) == [("collective-timeout", 3)]
    assert "collective-on-some-ranks" in report.findings[0].rules
    # The launcher stopped the others before they could time out.
    assert blamed(read("dist_world_size=8", waiting)) == [("collective-timeout", None)]
    late = (
        "[rank5]:[E301 10:00:00.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0 Rank 5] Received a "
        "dump signal due to a collective timeout. Last enqueued NCCL work: 69, last completed: 69."
    )
    assert blamed(read("dist_world_size=8", waiting, late)) == [("collective-timeout", 5)]
    [finding] = read(waiting, watchdog(3, kind="BROADCAST")).findings
    assert (finding.rank, "rank 3 in BROADCAST" in finding.message) == (3, True)


HARMLESS = [
    [
        "WARNING download failed, retrying",
        *raised("TimeoutError: slow", top="fetch"),
        *steps(9, 10),
    ],
    [*raised("OSError: truncated image", top="load"), *steps(9, 14)],
    [*raised("OSError: truncated image"), *steps(9, 19)],
    [*steps(9, 19), "Exception ignored in: <function Pool.__del__>", *raised("OSError: bad file")],
    ["--- Logging error ---", *raised("TypeError: not all arguments converted")],
    under(
        "[rank0]:W0301 10:00:00.1 7 torch/_dynamo/convert_frame.py:1] ",
        raised("KeyError: 1", top="f"),
    ),
    ["WARNING: CUDA out of memory, skipping batch", *steps(9, 10)],
    [*raised(OOM, top="find_batch_size"), *steps(9, 14)],
    ["ERROR could not reach the tracker", "Training finished"],
    ["[rank1]:[W301 10:00:00.1 TCPStore.cpp:125] [c10d] recvValue failed: Broken pipe"],
    ["[W socket.cpp:464] The server socket has failed to bind (98 - Address already in use)."],
    ["word error rate: 0.2", "TORCH_NCCL_ASYNC_ERROR_HANDLING=1", "timeout: 1800", "Killed: 0"],
    ["df: /root/.triton/autotune: No such file or directory", "collect2: error: ld returned 1"],
    ["gpu1:7:7 [0] NCCL WARN NET/IB : Got completion with error 12", *steps(9, 14)],
]


@pytest.mark.parametrize("lines", HARMLESS)
def test_what_the_job_outlived_is_not_the_failure(read, lines):
    report = read(steps(0, 9), lines)
    assert report.findings == []
    assert "Nothing recognised" in report.to_text()
    assert "does not show that the job was sound" in report.unchecked[0].reason
    report = read(steps(0, 9), lines, on(1, "ValueError: bad"), torchrun(1, 1))
    assert (blamed(report), report.findings[0].error) == (
        [("unrecognised-error", 1)],
        "ValueError: bad",
    )


def test_a_crash_stands_though_buffered_progress_follows_it(read):
    for crash in (
        on(1, OOM),
        [*raised(OOM, "1: "), "srun: error: gpu1: task 1: Exited with exit code 1"],
    ):
        assert blamed(read(crash[:6], steps(0, 60), crash[6:])) == [("cuda-out-of-memory", 1)]
    warning = ["/env/x.py:1: UserWarning: could not do it, falling back", "  warnings.warn("]
    assert blamed(read(warning, raised(OOM), steps(0, 1))) == [("cuda-out-of-memory", None)]


def test_a_flood_of_caught_errors_does_not_hide_the_crash(read):
    names = (f"OSError: {''.join(random.Random(n).choices('abcdef', k=9))}" for n in range(900))
    noise = [line for name in names for line in (*raised(name, top="load"), *steps(0, 3))]
    report = read(noise, on(1, OOM), noise)
    assert blamed(report) == [("cuda-out-of-memory", 1)]
    assert 0 < len(report.passed_over) <= 400


def test_an_error_is_the_cause_if_its_rank_falls_silent_while_the_others_go_on(read):
    caught, peers = raised(OOM, "2: ", top="train"), under("[rank0]: ", steps(0, 9))
    assert blamed(read(caught, peers, watchdog(0), watchdog(1))) == [("cuda-out-of-memory", 2)]
    own = under("[rank2]: ", steps(0, 9))
    for error in (caught, on(2, OOM, top="train")):
        assert blamed(read(error, own, watchdog(0), watchdog(1))) == [("collective-timeout", 2)]
