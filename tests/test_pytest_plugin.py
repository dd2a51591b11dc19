"""The plugin, in pytest runs of its own."""

import os

import pytest
from support import ROOT

import zdoctor
from zdoctor import pytest_plugin
from zdoctor.environment import devices
from zdoctor.model.train_config import STRATEGIES


@pytest.fixture
def gpus(monkeypatch):
    """Pretends to the runs in this process that there are this many."""

    def pretend(count):
        monkeypatch.setattr(
            devices,
            "find_gpus",
            lambda *_: ([devices.FoundGpu("card", "")] * count, "none is there"),
        )
        pytest_plugin._visible_gpus.cache_clear()

    yield pretend
    pytest_plugin._visible_gpus.cache_clear()


def test_the_fixture_registers_itself_and_imports_no_torch(pytester):
    examples = str(ROOT / "examples")
    pytester.makepyfile(f"""
        import sys

        def test_unrelated():
            assert sorted(name for name in sys.modules if "zdoctor" in name) == [
                "zdoctor", "zdoctor._moved", "zdoctor.pytest_plugin"
            ]

        def test_fixed(zdoctor):
            zdoctor.check({examples!r} + "/fixed", gpus=8).assert_ok()
            assert "torch" not in sys.modules

        def test_broken(zdoctor):
            zdoctor.check({examples!r} + "/broken", gpus=8).assert_ok()
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=1)
    assert "error[fsdp-norm-clipping]" in result.stdout.str()


@pytest.mark.parametrize(
    ("visible", "flags", "outcomes", "told"),
    [
        (0, [], {"skipped": 2}, "needs 4 GPUs, and torch sees none (none is there)"),
        (2, [], {"passed": 1, "skipped": 1}, "needs 4 GPUs, and torch sees 2"),
        (8, [], {"passed": 2}, ""),
        (8, ["--zdoctor-gpus=2"], {"passed": 1, "skipped": 1}, "and --zdoctor-gpus is 2"),
        (8, ["--zdoctor-gpus=0"], {"skipped": 2}, "needs 1 GPU, and --zdoctor-gpus is 0"),
        (2, ["--zdoctor-gpus=4"], {"errors": 2}, "--zdoctor-gpus is 4, but torch sees 2."),
    ],
)
def test_the_marker_skips_with_a_reason(visible, flags, outcomes, told, gpus, pytester):
    gpus(visible)
    pytester.makepyfile("""
        import pytest

        @pytest.mark.zdoctor_gpus
        def test_one(): ...

        @pytest.mark.zdoctor_gpus(4)
        def test_four(): ...
    """)
    result = pytester.runpytest("-rs", "--strict-markers", *flags)
    result.assert_outcomes(**outcomes)
    assert told in result.stdout.str()


def test_the_option_sets_the_devices_of_calls_that_name_none(gpus, pytester):
    gpus(2)
    pytester.makepyfile("""
        import pytest

        def test_it(zdoctor):
            with pytest.raises(zdoctor.UsageError, match="--gpus 3 asks for more"):
                zdoctor.probe()
            with pytest.raises(zdoctor.UsageError, match="--gpus 5 asks for more"):
                zdoctor.run_on_ranks(print, gpus=5)
    """)
    pytester.runpytest("--zdoctor-gpus", "3").assert_outcomes(passed=1)


def test_a_test_runs_once_for_each_strategy(pytester, monkeypatch):
    real = devices.find_spec
    monkeypatch.setattr(devices, "find_spec", lambda n: None if n == "deepspeed" else real(n))
    pytester.makepyfile("""
        import pytest

        def test_each(zdoctor_strategy): ...

        @pytest.mark.parametrize("zdoctor_strategy", ["ddp", "zero3"], indirect=True)
        def test_some(zdoctor_strategy):
            assert zdoctor_strategy == "ddp"
    """)
    result = pytester.runpytest("-v", "-rs")
    result.assert_outcomes(passed=4, skipped=5)
    result.stdout.fnmatch_lines([f"*test_each?{name}?*" for name in STRATEGIES])
    assert "pip install deepspeed" in result.stdout.str()


def test_a_marked_test_runs_on_ranks_and_shows_the_one_that_fails(pytester):
    pytester.makepyfile(
        test_ranks="""
        import time
        import pytest, torch, torch.distributed as dist

        def total(number):
            value = torch.tensor(number)
            dist.all_reduce(value)
            return value.item()

        class TestSums:
            @pytest.mark.zdoctor_ranks(3, cpu=True)
            @pytest.mark.parametrize("each", [5])
            def test_sum(self, each, tmp_path):
                assert total(each) == 15
                (tmp_path / str(dist.get_rank())).touch()
                dist.barrier()
                assert len(list(tmp_path.iterdir())) == 3

        @pytest.mark.zdoctor_ranks
        def test_fails():
            print("said before")
            assert dist.get_rank() + 10 == 10
            total(1)

        @pytest.mark.zdoctor_ranks(2, timeout=1)
        def test_hangs():
            if dist.get_rank() == 1:
                time.sleep(600)
            total(1)

        @pytest.mark.zdoctor_ranks(1)
        def test_skips():
            pytest.skip("not today")

        @pytest.mark.zdoctor_ranks
        def test_takes_what_cannot_travel(capfd): ...

        @pytest.mark.zdoctor_ranks(0)
        def test_has_no_ranks(): ...
        """
    )
    result = pytester.runpytest_subprocess("--zdoctor-gpus=0", "--import-mode=importlib", "-rs")
    result.assert_outcomes(passed=1, failed=4, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "The run failed on rank 1: *",
            '*test_ranks.py", line 21, in test_fails',
            "AssertionError: assert (1 + 10) == 10",
            "?rank0? said before",
            "The run failed on rank 1: timed out after 1 s *",
            '*test_ranks.py", line 27 in test_hangs',
            "*cannot be pickled*",
            "write zdoctor_ranks(*",
            "*not today",
        ]
    )


def test_each_ranks_result_comes_back_in_order():
    def greet(word):
        return f"{word} {os.environ['RANK']}"

    assert zdoctor.run_on_ranks(greet, "rank", cpu=2) == ["rank 0", "rank 1"]


def test_a_rank_that_dies_is_named():
    def die():
        if os.environ["RANK"] == "1":
            os.abort()

    with pytest.raises(AssertionError, match=r"(?s)on rank 1: .*signal 6.*in die"):
        zdoctor.run_on_ranks(die, cpu=2)
