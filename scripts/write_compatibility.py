"""Writes docs/guide/compatibility.md from every probe report under reports/, and from the rules and
their evidence. A test fails when it is stale."""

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
# By a Setup's framework, and by a run's trainer.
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
# By a Setup's engine, and by a run's strategy.
ENGINES = {
    "ddp": "DDP",
    "fsdp": "FSDP1",
    "fsdp1": "FSDP1",
    "fsdp2": "FSDP2",
    "model-parallel": "FSDP2",
    "deepspeed": "DeepSpeed",
    **{f"zero{stage}": f"ZeRO-{stage}" for stage in range(4)},
}
OTHER = "No one engine"
TIME_LIMIT = "the time limit passed"
WORDS = {"pass": "pass", "fail": "**fail**", "unknown": "not judged", "skipped": "skipped"}

HEAD = """\
<!-- Written by scripts/write_compatibility.py from reports/, zdoctor/rules/ and rules/. -->
# Compatibility

What [`zdoctor probe`](../probe.md) has recorded for each framework and engine, on a small model.
A cell with no record is neither a pass nor a failure. The plain row is
[zdoctor's own trainer](../train.md), which works round [the faults of ZeRO-0](choosing.md) in half
precision.

CPU ranks test an engine, but not CUDA or NCCL, and run with
[the frameworks' demand for a GPU lifted](../probing-your-setup.md#what-is-taken).
[record.sh](../../reports/cpu/record.sh) repeats those of Lightning and Transformers. No hardware
but this has a record:
"""
ABOUT_RULES = """\
Each rule stands where its broken example does, and may also fire elsewhere: most of those for plain
DeepSpeed hold under every framework, and most of those for DDP under every engine.
"""


class Record(NamedTuple):
    framework: str
    strategy: str
    precision: str
    device: str
    result: str
    why: str
    hardware: str
    releases: str
    path: str


def as_cell(text):
    """Recorded text, which must not end its cell or become HTML."""
    return " ".join(text.split()).replace("|", r"\|").replace("<", "&lt;")


def result_of(run):
    """A word for it, and the reason unless it passed."""
    word = WORDS[run["status"]]
    worst = [check for check in run["checks"] if check["status"] == run["status"]]
    if run["status"] == "pass" or not worst:
        return word, ""
    own = [check for check in worst if TIME_LIMIT not in check["detail"]]
    check = (own or worst)[0]
    # What follows " (log: " is a path on the machine that ran it.
    why = f"`{check['name']}`: {as_cell(check['detail'].partition(' (log: ')[0])}"
    return word if own else f"{word} at the time limit", why


def device_of(run):
    kind = "CPU" if run["device"] == "cpu" else "GPU"
    # One rank shards nothing, so its pass must not read as the others do.
    return f"{kind} (1 rank)" if run["world_size"] == 1 else kind


def records(root):
    found = []
    for path in sorted((root / "reports").rglob("*.json")):
        report = json.loads(path.read_text())
        # Schemas, measurements and other commands' reports are kept there too.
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
    """The framework and engine of the job in which the rule's broken example has the fault."""
    evidence = yaml.safe_load((ROOT / rule.evidence / "evidence.yaml").read_text())
    options = {"gpus": 2, **evidence.get("check", {})}
    target = options.get("target", [])
    workspace = Workspace(
        options["gpus"],
        options.get("nodes"),
        parse_targets([target] if isinstance(target, str) else target),
    )
    setups = find_setups([str(ROOT / rule.evidence / "bad")], workspace)
    faulty = [s for s in setups if any(isinstance(each, Finding) for each in rule.apply(s))]
    # A fault of a file belongs to no job, so it goes with the one that reads the file.
    job = next((each for each in (*faulty, *setups) if each.framework), [*faulty, *setups][0])
    return FRAMEWORKS.get(job.framework, PLAIN), ENGINES.get(known_or(job.engine, None), OTHER)


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def precisions(runs):
    return ", ".join(dict.fromkeys(run.precision for run in runs))


def summary(runs):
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
    if not runs:
        return "No probe is recorded.\n"
    rows = [
        [
            ENGINES[run.strategy],
            precisions(alike),
            f"[{run.result}](../../{run.path})" + f": {run.why}" * bool(run.why),
            run.hardware,
            run.releases,
        ]
        for run, alike in grouped(runs, lambda run: run._replace(precision="")).items()
    ]
    return table(["engine", "precision", "result", "hardware", "releases"], rows)


def rule_table(framework, cells):
    rows = [
        [engine, ", ".join(f"[{rule.name}](../../{rule.evidence})" for rule in rules)]
        for engine in dict.fromkeys([*ENGINES.values(), OTHER])
        if (rules := sorted(cells[framework, engine], key=lambda rule: rule.name))
    ]
    return table(["engine", "rules"], rows)


def render():
    frameworks = list(dict.fromkeys(FRAMEWORKS.values()))
    runs, cells = records(ROOT), grouped(RULES.values(), cell_of)
    parts = [HEAD, hardware(runs), overview(frameworks, runs), ABOUT_RULES]
    for name in frameworks:
        own = [run for run in runs if run.framework == name]
        parts += [f"## {name}\n", details(own), rule_table(name, cells)]
    return {ROOT / "docs" / "guide" / "compatibility.md": "\n".join(parts)}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
