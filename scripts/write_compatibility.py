"""Generate docs/guide/compatibility.md from the probe reports in reports/ and the rules' evidence.

`make generate` runs this script, and a test fails if the page is out of date.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import yaml

from zdoctor.frontends.discover import find_setups
from zdoctor.frontends.versions import parse_targets
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.findings import Finding
from zdoctor.model.train_config import PRECISIONS, STRATEGIES
from zdoctor.model.values import known_or
from zdoctor.rules.registry import RULES

ROOT = Path(__file__).parent.parent
PLAIN = "Plain torch and DeepSpeed"
# Display names, keyed by `Setup.framework` or by a probe run's trainer.
FRAMEWORKS = {
    "lightning": "Lightning",
    "transformers": "Transformers",
    "espnet": "ESPnet",
    "accelerate": "Accelerate",
    "fabric": "Fabric",
    "torch": PLAIN,
    "deepspeed": PLAIN,
    "zdoctor": PLAIN,
}
# Display names, keyed by `Setup.engine` or by a probe run's strategy.
ENGINES = {
    "ddp": "DDP",
    "fsdp": "FSDP1",
    "fsdp1": "FSDP1",
    "fsdp2": "FSDP2",
    "model-parallel": "FSDP2",
    "deepspeed": "DeepSpeed",
    **{f"zero{stage}": f"ZeRO-{stage}" for stage in range(4)},
}
OTHER = "No specific engine"
TIME_LIMIT = "the time limit passed"
STATUS_LABELS = {"pass": "pass", "fail": "**fail**", "unknown": "unknown", "skipped": "skipped"}

HEAD = """\
<!-- Written by scripts/write_compatibility.py from reports/, zdoctor/rules/ and rules/. -->
# Compatibility

This page lists the recorded [`zdoctor probe`](../probe.md) results for each framework and engine,
on a small model. "No record" means that the combination was not probed, and "unknown" means that
the probe was inconclusive. The row for plain torch and DeepSpeed uses
[zdoctor's own trainer](../train.md), which works around [the problems of ZeRO-0](choosing.md) in
half precision.

CPU ranks test an engine, but not CUDA or NCCL. They run with
[the frameworks' GPU checks patched out](../probing-your-setup.md#what-is-taken).
[record.sh](../../reports/cpu/record.sh) reproduces the CPU results for Lightning and Transformers.
Results are recorded for this hardware only:
"""
ABOUT_RULES = """\
The sections below list each rule under the framework and engine of its broken example. A rule may
also apply elsewhere: most rules for plain DeepSpeed apply under every framework, and most rules for
DDP apply under every engine.
"""


class Record(NamedTuple):
    """One probe run from a recorded report, formatted for the page's tables."""

    framework: str
    strategy: str
    precision: str
    device: str
    result: str
    reason: str
    hardware: str
    versions: str
    path: str


def as_cell(text):
    """Escape text so that it stays in one Markdown table cell and is not parsed as HTML."""
    return " ".join(text.split()).replace("|", r"\|").replace("<", "&lt;")


def result_of(run):
    """Return a probe run's status label and, unless the run passed, the reason."""
    label = STATUS_LABELS[run["status"]]
    worst = [check for check in run["checks"] if check["status"] == run["status"]]
    if run["status"] == "pass" or not worst:
        return label, ""
    not_timeouts = [check for check in worst if TIME_LIMIT not in check["detail"]]
    check = (not_timeouts or worst)[0]
    # Drop the log path, which only exists on the machine that ran the probe.
    reason = f"`{check['name']}`: {as_cell(check['detail'].partition(' (log: ')[0])}"
    return label if not_timeouts else f"{label} at the time limit", reason


def device_of(run):
    kind = "CPU" if run["device"] == "cpu" else "GPU"
    # A single rank shards nothing, so its pass must not look like a multi-rank pass.
    return f"{kind} (1 rank)" if run["world_size"] == 1 else kind


def records(root):
    """Return a `Record` for every run of every probe report under `root`/reports."""
    found = []
    for path in sorted((root / "reports").rglob("*.json")):
        report = json.loads(path.read_text())
        # reports/ also contains schemas, measurements and the reports of other commands.
        if not isinstance(report, dict) or not {"runs", "hardware"} <= report.keys():
            continue
        found += [
            Record(
                FRAMEWORKS[run.get("trainer", "zdoctor")],
                run["strategy"],
                run["precision"],
                device_of(run),
                *result_of(run),
                as_cell(report["hardware"]),
                ", ".join(f"{name} {number}" for name, number in report["versions"].items()),
                path.relative_to(root).as_posix(),
            )
            for run in report["runs"]
        ]
    return sorted(
        found, key=lambda r: (STRATEGIES.index(r.strategy), r.device, PRECISIONS.index(r.precision))
    )


def cell_of(rule):
    """Return the framework and engine of the job that triggers `rule` in its broken example."""
    evidence = yaml.safe_load((ROOT / rule.evidence / "evidence.yaml").read_text())
    options = {"gpus": 2, **evidence.get("check", {})}
    target = options.get("target", [])
    workspace = Workspace(
        options["gpus"],
        options.get("nodes"),
        parse_targets([target] if isinstance(target, str) else target),
    )
    setups = find_setups([str(ROOT / rule.evidence / "bad")], workspace)
    triggering = [s for s in setups if any(isinstance(each, Finding) for each in rule.apply(s))]
    # A finding in a standalone config has no framework, so use the job that reads the config.
    job = next(
        (each for each in (*triggering, *setups) if each.framework), [*triggering, *setups][0]
    )
    return FRAMEWORKS.get(job.framework, PLAIN), ENGINES.get(known_or(job.engine, None), OTHER)


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def precisions(runs):
    return ", ".join(dict.fromkeys(run.precision for run in runs))


def summary(runs):
    """Return one cell of the overview: the precisions probed, grouped by device and result."""
    groups = grouped(runs, lambda run: (run.device, run.result))
    lines = [f"{device} {result}: {precisions(each)}" for (device, result), each in groups.items()]
    return "<br>".join(lines) or "no record"


def table(head, rows):
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) + "\n"


def hardware(runs):
    groups = grouped(runs, lambda run: run.hardware)
    return table(["hardware", "runs"], [[name, str(len(groups[name]))] for name in sorted(groups)])


def overview(frameworks, runs):
    """Return the table of results with a row per framework and a column per engine."""
    cells = grouped(runs, lambda run: (run.framework, run.strategy))
    rows = [
        [
            f"[{name}](#{name.lower().replace(' ', '-')})",
            *(summary(cells[name, strategy]) for strategy in STRATEGIES),
        ]
        for name in frameworks
    ]
    return table(["", *(ENGINES[strategy] for strategy in STRATEGIES)], rows)


def details(runs):
    """Return the table of one framework's runs, merging those that differ only in precision."""
    if not runs:
        return "No probe is recorded.\n"
    rows = [
        [
            ENGINES[run.strategy],
            precisions(same_result),
            f"[{run.result}](../../{run.path})" + f": {run.reason}" * bool(run.reason),
            run.hardware,
            run.versions,
        ]
        for run, same_result in grouped(runs, lambda run: run._replace(precision="")).items()
    ]
    return table(["engine", "precision", "result", "hardware", "versions"], rows)


def rule_table(framework, cells):
    rows = [
        [engine, ", ".join(f"[{rule.name}](../../{rule.evidence})" for rule in rules)]
        for engine in dict.fromkeys([*ENGINES.values(), OTHER])
        if (rules := sorted(cells[framework, engine], key=lambda rule: rule.name))
    ]
    return table(["engine", "rules"], rows)


def render():
    """Return the page's text, keyed by its path."""
    frameworks = list(dict.fromkeys(FRAMEWORKS.values()))
    runs, cells = records(ROOT), grouped(RULES.values(), cell_of)
    parts = [HEAD, hardware(runs), overview(frameworks, runs), ABOUT_RULES]
    for name in frameworks:
        framework_runs = [run for run in runs if run.framework == name]
        parts += [f"## {name}\n", details(framework_runs), rule_table(name, cells)]
    return {ROOT / "docs" / "guide" / "compatibility.md": "\n".join(parts)}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
