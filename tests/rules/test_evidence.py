"""Each rule's examples, read by zdoctor and then run on the real frameworks."""

import itertools
import runpy
import shutil

import pytest
import yaml
from support import ROOT, found, write

import zdoctor
from zdoctor.api.triage import triage
from zdoctor.rules.registry import RULES

# What a rank raises in a collective that another has left without joining: a hang, cut short.
LEFT_ALONE = "by peer"
# Other faults end in the same error, so triage may only list these as possible.
SHARE_A_MESSAGE = {
    "ddp-alternating-optimizers",
    "number-read-as-text",
    "precision-disagrees-with-config",
    "read-before-written",
    "state-set-in-prepare-data",
    "zero-init-needs-stage-3",
}


def labelled(folder):
    """The ranks' logs in one, line about, as `srun --label` would mix them."""
    logs = [log.read_bytes().splitlines() for log in sorted(folder.glob("rank*.log"))]
    rows = (enumerate(row) for row in itertools.zip_longest(*logs))
    lines = [b"%d: %s\n" % pair for row in rows for pair in row if pair[1] is not None]
    (folder / "job.log").write_bytes(b"".join(lines))
    return folder / "job.log"


def evidence_of(rule):
    return yaml.safe_load((ROOT / rule.evidence / "evidence.yaml").read_text())


def test_every_evidence_folder_belongs_to_a_rule():
    folders = {str(p.parent.relative_to(ROOT)) for p in ROOT.glob("rules/*/*/evidence.yaml")}
    assert folders == {rule.evidence for rule in RULES.values()}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_check_finds_the_fault_in_bad_and_none_in_good(rule, monkeypatch):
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


REPLAYED = {name: rule for name, rule in RULES.items() if "bad" in evidence_of(rule)}
CITED = {name: rule for name, rule in RULES.items() if "source" in evidence_of(rule)}


@pytest.mark.parametrize("side", ["bad", "good"])
@pytest.mark.parametrize("rule", REPLAYED.values(), ids=REPLAYED)
def test_the_real_framework_agrees(rule, side, replay, tmp_path):
    evidence = evidence_of(rule)
    expected = evidence[side]
    options = {**evidence.get("replay", {}), **expected.get("replay", {})}
    options.update(waits="hangs" not in expected, logs_to=tmp_path)
    failure, output = replay(ROOT / rule.evidence / side, **options)
    findings = triage(labelled(tmp_path)).findings
    if "prints" in expected:
        assert failure is None
        assert expected["prints"] in output.splitlines()
        assert findings == []
    else:
        assert failure is not None
        assert expected.get("raises", LEFT_ALONE) in failure + output
        [finding] = findings
        assert rule.name in finding.rules
        assert (finding.rule != rule.name) == ("hangs" in expected or rule.name in SHARE_A_MESSAGE)
        # Beneath a launcher's lines, a label is a node and no rank.
        if "hangs" not in expected and "WORLD INFO" not in output:
            assert f"rank {finding.rank} raised" in failure or len(finding.ranks) == 2


@pytest.mark.parametrize("rule", CITED.values(), ids=CITED)
def test_the_cited_source_is_still_there(rule):
    source = evidence_of(rule)["source"]
    distribution = runpy.run_path(str(ROOT / "scripts" / "dump_facts.py"))["distribution"]
    assert source["has"] in distribution(source["package"]).locate_file(source["file"]).read_text()


def test_only_a_warning_may_rest_on_neither_a_run_nor_the_source():
    rest = RULES.keys() - REPLAYED.keys() - CITED.keys()
    assert {RULES[name].severity for name in rest} <= {"warning"}


@pytest.mark.parametrize(("example", "crashes"), [("broken", True), ("fixed", False)])
def test_the_demo_is_true(example, crashes, replay, tmp_path):
    shutil.copytree(ROOT / "examples" / example, tmp_path, dirs_exist_ok=True)
    main = tmp_path / "train_deepspeed.py"
    main.write_text(main.read_text().replace("devices=8", "devices=2"))
    failure, _ = replay(tmp_path, main.name)
    assert ("cannot pickle" in failure) if crashes else failure is None


def test_without_zero_a_high_loss_scale_stops_training_without_a_skip(replay, check, tmp_path):
    code = """
        from lightning.pytorch.strategies import DeepSpeedStrategy
        from toy import Toy, fit

        model = Toy()
        fit(model, strategy=DeepSpeedStrategy(stage=0, initial_scale_power=32), precision=16)
        print("moved:", (model.net.weight - Toy().net.weight).abs().max().item())
    """
    report = check({"train.py": code, "toy.py": (ROOT / "rules" / "toy.py").read_bytes()})
    _, output = replay(tmp_path)
    assert "never multiplies the loss" in report.findings[0].message
    assert "skipped steps: 0" in output
    # Twenty sound steps at a rate of 0.01 move a weight by about 0.2.
    assert float(output.rpartition("moved:")[2].split()[0]) < 0.02


def test_the_advised_way_to_clip_by_norm_under_fsdp_works(replay, check, tmp_path):
    code = """
        from toy import Toy, fit

        class Clipped(Toy):
            def configure_gradient_clipping(self, optimizer, gradient_clip_val, **_):
                print("norm:", self.trainer.model.clip_grad_norm_(gradient_clip_val))

        fit(Clipped(), strategy="fsdp", gradient_clip_val=1.0, enable_checkpointing=False)
    """
    report = check({"train.py": code, "toy.py": (ROOT / "rules" / "toy.py").read_bytes()})
    failure, output = replay(tmp_path)
    assert (report.findings, failure, "norm:" in output) == ([], None, True)


HPARAMS = """
    import copy
    from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
    from torch import nn
    from toy import Toy, fit

    class Tuned(Toy):
        def __init__(self, part):
            super().__init__()
            self.save_hyperparameters()
            {use}

        def training_step(self, batch, batch_idx):
            return super().training_step(self.part(batch), batch_idx)

    fit(Tuned({part}), strategy={strategy})
"""
LAYERS, KEEP = "nn.Sequential(nn.Linear(8, 8))", "self.part = part"
FREEZE = "self.part = part.requires_grad_(False)"
SHARDED = 'FSDPStrategy(state_dict_type="sharded"'


@pytest.mark.parametrize(
    ("strategy", "part", "use", "crashes"),
    [
        ('"ddp"', LAYERS, KEEP, False),
        ("DeepSpeedStrategy(stage=0)", LAYERS, KEEP, False),
        ('"deepspeed_stage_1"', LAYERS, KEEP, True),
        ('"deepspeed_stage_2"', LAYERS, FREEZE, False),
        ('"deepspeed_stage_2"', "nn.ReLU()", KEEP, False),
        ('"deepspeed_stage_2"', LAYERS, "self.part = copy.deepcopy(part)", False),
        ('"deepspeed_stage_2"', "[nn.Linear(8, 8)]", "self.part = nn.Sequential(*part)", True),
        ('"deepspeed_stage_3"', LAYERS, FREEZE, True),
        ('"deepspeed_stage_3"', "nn.ReLU()", KEEP, True),
        ('"deepspeed_stage_3"', LAYERS, "self.part = nn.Identity()", False),
        (SHARDED + ")", LAYERS, KEEP, False),
        (SHARDED + ", auto_wrap_policy={nn.Linear})", LAYERS, KEEP, True),
    ],
)
def test_a_saved_module_is_reported_just_where_it_really_crashes(
    strategy, part, use, crashes, replay, check, tmp_path
):
    write(tmp_path, {"toy.py": (ROOT / "rules" / "toy.py").read_bytes()})
    report = check({"train.py": HPARAMS.format(strategy=strategy, part=part, use=use)}, "train.py")
    failure, _ = replay(tmp_path)
    assert ("pickle" in failure) if crashes else failure is None
    assert [finding.rule for finding in report.findings] == ["hparams-hold-module"] * crashes
