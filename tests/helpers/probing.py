"""Run `zdoctor probe` in the test process, on real ranks that share one fork server."""

import contextlib
import json
import os
from pathlib import Path

import jsonschema
import pytest
from support import ROOT, faulty

from zdoctor.cli.main import main
from zdoctor.environment import devices
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.train_config import STRATEGIES
from zdoctor.train import launcher

SCHEMA = json.loads((ROOT / "reports" / "probe.schema.json").read_text())
CHECKS = ["finished", "loss-falls", "parity", "checkpoint-round-trip"]
PRELOADED_MODULES = [
    "zdoctor.probes.worker.runs",
    "lightning.pytorch",
    *(f"zdoctor.probes.adapters.{n}" for n in ("lightning", "transformers")),
]


@contextlib.contextmanager
def prober(folder):
    """Yield a function that runs a probe and returns its exit code and its JSON report."""
    settings_file = folder / "rank-settings"
    variables = {**faulty(), "RANK_SETTINGS_FILE": str(settings_file), "OMP_NUM_THREADS": "1"}
    shared = launcher.new_supervisor(
        devices.choose(None, 2), folder, STRATEGIES, modules=PRELOADED_MODULES, variables=variables
    )

    def enter(supervisor):
        supervisor.workers = shared.workers
        return supervisor

    def probe(*arguments, faults=(), ranks=2):
        settings_file.write_text("\n".join([os.getcwd(), *faults]))
        output = folder / "report.json"
        output.unlink(missing_ok=True)
        flags = ["--cpu", ranks, "--format", "json", "--log-dir", "logs", "--output", output]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Supervisor, "__enter__", enter)
            patch.setattr(Supervisor, "__exit__", lambda *_: None)
            code = main(["probe", *map(str, [*flags, *arguments])])
        return code, read_report(output.read_text()) if output.exists() else None

    with shared:
        yield probe


def read_report(text):
    """Parse a JSON report and validate it against the schema."""
    report = json.loads(text)
    jsonschema.validate(report, SCHEMA)
    return report


def statuses(one_run):
    """Return the statuses of the four loss-curve checks, separated by spaces."""
    assert [check["name"] for check in one_run["checks"][:4]] == CHECKS
    return " ".join(check["status"] for check in one_run["checks"][:4])


def failures(holder):
    """Return the failed checks of a report or of a run, by name."""
    return {check["name"]: check for check in holder["checks"] if check["status"] == "fail"}


def not_passed(report):
    """Return "name: detail" for each failed or unknown check, so that an assertion shows why."""
    checks = [check for holder in (report, *report["runs"]) for check in holder["checks"]]
    return [f"{c['name']}: {c['detail']}" for c in checks if c["status"] not in ("pass", "skipped")]


def notes(report):
    return " ".join(report["notes"])


def files_beside_logs():
    """Return every path under the working directory that is outside `logs`."""
    return sorted(str(path) for path in Path().rglob("*") if path.parts[0] != "logs")
