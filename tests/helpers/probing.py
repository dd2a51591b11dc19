"""Runs `zdoctor probe` in this process, on real ranks that all fork from one nursery."""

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
DRIVERS = [
    "zdoctor.probes.worker.runs",
    "lightning.pytorch",
    *(f"zdoctor.probes.adapters.{n}" for n in ("lightning", "transformers")),
]


@contextlib.contextmanager
def prober(folder):
    orders = folder / "orders"
    variables = {**faulty(), "ORDERS_FOR_RANKS": str(orders), "OMP_NUM_THREADS": "1"}
    shared = launcher.new_supervisor(
        devices.choose(None, 2), folder, STRATEGIES, modules=DRIVERS, variables=variables
    )

    def enter(supervisor):
        supervisor.workers = shared.workers
        return supervisor

    def probe(*arguments, faults=(), ranks=2):
        orders.write_text("\n".join([os.getcwd(), *faults]))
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
    report = json.loads(text)
    jsonschema.validate(report, SCHEMA)
    return report


def statuses(one_run):
    """Of the four checks on the curve."""
    assert [check["name"] for check in one_run["checks"][:4]] == CHECKS
    return " ".join(check["status"] for check in one_run["checks"][:4])


def failures(holder):
    return {check["name"]: check for check in holder["checks"] if check["status"] == "fail"}


def not_passed(report):
    """Every check that is not a pass, in a form that tells why when it should be empty."""
    checks = [check for holder in (report, *report["runs"]) for check in holder["checks"]]
    return [f"{c['name']}: {c['detail']}" for c in checks if c["status"] not in ("pass", "skipped")]


def notes(report):
    return " ".join(report["notes"])


def files_beside_logs():
    return sorted(str(path) for path in Path().rglob("*") if path.parts[0] != "logs")
