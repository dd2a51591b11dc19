"""Which ranks the processes of a job run, and which nodes the checks on them blame."""

import pytest

from zdoctor import UsageError
from zdoctor.environment.devices import FoundGpu
from zdoctor.launch.placement import Placement
from zdoctor.model.probe import ProbeCheck, ProbeResult, RunResult, named_ranks
from zdoctor.probes import blame, node_checks
from zdoctor.probes.members import Member, Rank, assign_ranks
from zdoctor.reports import formats


def member(host, gpus=range(8), local_rank=0, **more):
    found = tuple(FoundGpu("H100", f"GPU-{host}-{number}") for number in gpus)
    return Member(host, local_rank, "", found, is_complete=True, **more)


def ranks_of(*members, asked=None, size=None, **more):
    placement = Placement("srun", 0, size or len(members), 0, 1, "a", 1, **more)
    return assign_ranks(dict(enumerate(members)), placement, True, asked)


def tasks(host, count, is_bound=False):
    return [member(host, [n] if is_bound else range(8), n) for n in range(count)]


@pytest.mark.parametrize(
    "members",
    [
        [member("a"), member("b")],
        [*tasks("a", 8), *tasks("b", 8)],
        [*tasks("a", 8, True), *tasks("b", 8, True)],
        [*tasks("a", 3), *tasks("b", 32)],
    ],
    ids=["a-task-per-node", "a-task-per-gpu", "bound-tasks", "any-number-of-tasks"],
)
def test_every_gpu_gets_one_rank(members):
    ranks = ranks_of(*members)
    assert sorted(rank.gpu.uuid for rank in ranks) == [
        f"GPU-{h}-{n}" for h in "ab" for n in range(8)
    ]
    assert all(members[e.process].gpus[e.local_rank] == e.gpu for e in ranks)
    assert all(rank.local_rank < rank.local_size for rank in ranks)


def test_uneven_nodes_have_their_own_local_sizes():
    for asked in (None, 12):
        ranks = ranks_of(member("a"), member("b", range(4)), asked=asked)
        assert [rank[2:4] for rank in ranks] == [(n, size) for size in (8, 4) for n in range(size)]


def test_torchrun_and_the_flag_choose_fewer_gpus_and_the_check_says_so():
    members = [*tasks("a", 2), *tasks("b", 2)]
    for ranks in (ranks_of(*members, is_one_per_gpu=True), ranks_of(*members, asked=4)):
        assert [rank.gpu.uuid for rank in ranks] == ["GPU-a-0", "GPU-a-1", "GPU-b-0", "GPU-b-1"]
        check = node_checks.gpus(dict(enumerate(members)), ranks, 4)
        assert check.detail == "the probe uses only 4 of the 16 GPUs that it can see"
    with pytest.raises(UsageError, match="started 4 processes"):
        ranks_of(*members, asked=8, is_one_per_gpu=True)


@pytest.mark.parametrize(
    ("expected", "asked"), [((8, "SLURM has allocated 8"), None), ((0, ""), 24)]
)
def test_a_node_that_has_lost_a_gpu_is_blamed(expected, asked):
    members = [member(h, range(7 if h == "b" else 8), expected_gpus=expected) for h in "abc"]
    ranks = ranks_of(*members, asked=asked)
    check = node_checks.gpus(dict(enumerate(members)), ranks, asked)
    assert (check.status, {ranks[rank].host for rank in check.ranks}) == ("fail", {"b"})


@pytest.mark.parametrize(
    ("arrived", "excluded"), [((0, 1, 3), ["n3"]), ((0,), ["n1"])], ids=["one", "the-first"]
)
def test_a_node_that_is_cut_off_is_named_from_slurm_s_list(arrived, excluded, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", "n[1-4]")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "1(x4)")
    members = {number: member(f"n{number + 1}") for number in arrived}
    ranks = assign_ranks(members, Placement("srun", 0, 4, 0, 1, "n1", 1), True, None)
    assert located(node_checks.arrival(members, ranks, 4), ranks).exclude == excluded


def test_a_different_gpu_driver_is_reported_but_passes():
    def check(used, **versions):
        usual = {"torch": "2.13.0", "driver": "580"}
        members = [member(h, [0], versions=usual | (versions if h == "b" else {})) for h in "abc"]
        return node_checks.versions(dict(enumerate(members)), ranks_of(*members), used)

    found = check(["torch"], driver="570", deepspeed="1")
    assert (found.status, "driver is 570 on rank 1 (b)" in found.detail) == ("pass", True)
    assert check(["deepspeed"], deepspeed="1").ranks == (1,)


def located(check, ranks, is_of_a_run=False):
    runs = [RunResult("ddp", "fp32", "cuda", len(ranks), [check] * 7 if is_of_a_run else [])]
    result = ProbeResult(runs, "", {}, [], "logs", [] if is_of_a_run else [check])
    return blame.locate(result, ranks, is_scheduled=True)


def test_a_failure_has_its_host_and_gpu_and_the_report_ends_with_the_flag():
    ranks = ranks_of(*(member(host) for host in ("n1", "n2", "n3")))
    result = located(ProbeCheck("finished", "fail", "rank 11 died", (11,)), ranks, True)
    check = result.runs[0].checks[0]
    assert (check.hosts, check.gpus) == (("n2",), ("GPU-n2-3",))
    assert check.detail == "rank 11 died [n2: GPU-n2-3]"
    assert formats.render_probe(result, "text").splitlines()[-1] == "--exclude=n2"
    for name in ("markdown", "html", "github", "junit", "sarif"):
        assert "exclude=n2" in formats.render_probe(result, name).replace("\\", "")


@pytest.mark.parametrize(
    ("name", "blamed", "excluded"),
    [
        ("machine", (0, 1), ["a", "b"]),
        ("machine", (0, 1, 2), []),
        ("storage", (2,), ["c"]),
        ("storage", (1, 2), []),
        ("collectives", (1,), []),
    ],
)
def test_no_node_is_excluded_for_a_fault_that_may_be_everyone_s(name, blamed, excluded):
    ranks = [Rank(number, host, 0, 1) for number, host in enumerate("abc")]
    assert located(ProbeCheck(name, "fail", "", blamed), ranks).exclude == excluded


def test_many_ranks_are_named_in_a_few_words():
    assert named_ranks([1, 2]) == "ranks 1, 2"
    assert named_ranks([*range(8, 4096), 5000]) == "ranks 8-4095, 5000"
