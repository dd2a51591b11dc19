"""Check each rule's examples with zdoctor, and run them on the real frameworks."""

import itertools
import runpy
import shutil

import pytest
import yaml
from stacks import OLDER, are_met, marks_of
from support import ROOT, found

import zdoctor
from zdoctor.api.triage import triage
from zdoctor.rules.registry import RULES, with_runtime_rules

# Part of the error that a rank raises when its peer exits without joining a collective.
# In a replay, this error takes the place of a hang.
PEER_EXITED = "by peer"
# Other causes produce the same error as these rules, so triage only lists them as possible.
AMBIGUOUS_RULES = {
    "ddp-alternating-optimizers",
    "every-rank-deletes-checkpoint",
    "generation-config-cannot-be-saved",
    "number-read-as-text",
    "precision-disagrees-with-config",
    "read-before-written",
    "reentrant-checkpointing-with-adapter",
    "saved-adapter-is-frozen",
    "state-set-in-prepare-data",
    "zero-init-needs-stage-3",
}


def merged_log(folder):
    """Interleave the ranks' logs into one file, as `srun --label` does, and return its path."""
    logs = [log.read_bytes().splitlines() for log in sorted(folder.glob("rank*.log"))]
    rows = (enumerate(row) for row in itertools.zip_longest(*logs))
    lines = [b"%d: %s\n" % pair for row in rows for pair in row if pair[1] is not None]
    (folder / "job.log").write_bytes(b"".join(lines))
    return folder / "job.log"


def evidence_of(rule):
    return yaml.safe_load((ROOT / rule.evidence / "evidence.yaml").read_text())


def on_their_stacks(rules):
    return [pytest.param(r, id=name, marks=marks_of(evidence_of(r))) for name, r in rules.items()]


def test_every_evidence_folder_belongs_to_a_rule():
    folders = {str(p.parent.relative_to(ROOT)) for p in ROOT.glob("rules/*/*/evidence.yaml")}
    assert folders == {rule.evidence for rule in with_runtime_rules().values()}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_the_bad_example_is_reported_and_the_good_one_is_clean(rule, monkeypatch):
    monkeypatch.chdir(ROOT)
    evidence = evidence_of(rule)
    expected, options = evidence["finding"], {"gpus": 2, **evidence.get("check", {})}
    bad, good = (zdoctor.check(f"{rule.evidence}/{side}", **options) for side in ("bad", "good"))

    [finding] = [each for each in bad.findings if each.rule == rule.name]
    assert finding.at.path.endswith(expected["file"])
    assert expected["line_has"] in bad.excerpts[finding.at.path, finding.at.line]
    assert len(found(bad)) == (finding.severity != "note")
    assert found(good) == []
    assert rule.name not in [each.rule for each in good.findings]
    assert good.undecided == []


@pytest.fixture(scope="module")
def unpinned(tmp_path_factory):
    """A folder with a copy of the examples, away from the pins in our own pyproject.toml."""
    folder = tmp_path_factory.mktemp("unpinned")
    shutil.copytree(ROOT / "rules", folder / "rules")
    return folder


def needs_older_stack(rule):
    return any(are_met(mark.args, OLDER) for mark in marks_of(evidence_of(rule)))


@pytest.mark.parametrize(
    "rule", on_their_stacks({n: rule for n, rule in RULES.items() if needs_older_stack(rule)})
)
def test_the_installed_releases_are_enough_to_report_the_bad_example(rule, unpinned, monkeypatch):
    monkeypatch.chdir(unpinned)
    options = {"gpus": 2, **evidence_of(rule).get("check", {}), "target": ()}
    bad, good = (zdoctor.check(f"{rule.evidence}/{side}", **options) for side in ("bad", "good"))
    assert rule.name in [each.rule for each in bad.findings]
    assert rule.name not in [each.rule for each in good.findings]


REPLAYED = {name: rule for name, rule in RULES.items() if "bad" in evidence_of(rule)}
CITED = {name: rule for name, rule in RULES.items() if "source" in evidence_of(rule)}


@pytest.mark.parametrize("side", ["bad", "good"])
@pytest.mark.parametrize("rule", on_their_stacks(REPLAYED))
def test_the_example_behaves_as_recorded_on_the_real_framework(rule, side, replay, tmp_path):
    evidence = evidence_of(rule)
    expected = evidence[side]
    options = {**evidence.get("replay", {}), **expected.get("replay", {})}
    options.update(wait_for_peers="hangs" not in expected, logs_to=tmp_path)
    failure, output = replay(ROOT / rule.evidence / side, **options)
    findings = triage(merged_log(tmp_path)).findings
    if "prints" in expected:
        assert failure is None
        assert expected["prints"] in output.splitlines()
        assert findings == []
    else:
        assert failure is not None
        assert expected.get("raises", PEER_EXITED) in failure + output
        [finding] = findings
        assert rule.name in finding.rules
        assert (finding.rule != rule.name) == ("hangs" in expected or rule.name in AMBIGUOUS_RULES)
        # When the log has a launcher's output, triage reads a label as a node, not as a rank.
        if "hangs" not in expected and "WORLD INFO" not in output:
            assert f"rank {finding.rank} raised" in failure or len(finding.ranks) == 2


@pytest.mark.parametrize("rule", on_their_stacks(CITED))
def test_the_cited_source_is_still_there(rule):
    source = evidence_of(rule)["source"]
    distribution = runpy.run_path(str(ROOT / "scripts" / "dump_facts.py"))["distribution"]
    assert source["has"] in distribution(source["package"]).locate_file(source["file"]).read_text()


def test_a_rule_without_a_replay_or_cited_source_is_only_a_warning():
    unproven = RULES.keys() - REPLAYED.keys() - CITED.keys()
    assert {RULES[name].severity for name in unproven} <= {"warning"}
