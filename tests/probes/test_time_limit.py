"""A probe that runs out of time is neither a pass nor a failure."""

import math
from pathlib import Path

from zdoctor.launch import supervisor
from zdoctor.launch.outcome import Outcome
from zdoctor.probes import checks


def test_a_probe_that_ran_nothing_does_not_pass(probe):
    code, report = probe("--timeout", "0.01")
    assert (code, report["status"]) == (2, "unknown")
    assert {each["status"] for each in report["runs"]} == {"unknown"}


def test_a_first_step_that_is_slow_on_every_rank_is_not_a_failure(probe, monkeypatch):
    def impatient(self, *arguments, run=supervisor.Supervisor.run):
        # As with little left of --timeout, but without counting the imports.
        self.patience_s = 3 if arguments[3] > 1 else math.inf
        return run(self, *arguments)

    monkeypatch.setattr(supervisor.Supervisor, "run", impatient)
    code, report = probe("--strategy", "ddp", faults=["starts-slowly"])
    assert (code, report["runs"][0]["status"]) == (2, "unknown")


def test_a_run_that_the_time_limit_cuts_short_is_not_called_a_failure():
    step = {"kind": "step", "rank": 0, "step": 1, "loss": 1.0, "duration_s": 0.1}
    watcher = supervisor.Supervisor(Path(), deadline=0)
    events = iter([{"kind": "started", "rank": 0}, step])
    watcher._receive, watcher._alive = lambda until: next(events, None), {0, 1}
    watcher._watch(outcome := Outcome([Path("a.rank0.log")] * 2), lambda event: None)
    assert (checks.finished(outcome).status, outcome.failure.ranks) == ("unknown", ())
