"""Each rule's examples, read by zdoctor and then run on the real frameworks."""

import shutil

import pytest
import yaml
from support import ROOT, found, write

import zdoctor
from zdoctor.launch.supervisor import Supervisor
from zdoctor.rules import RULES

PRELOAD = [
    "replay",
    "torch._dynamo",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.reflow.reflow_cpu_adam",
]


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    environment = {
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    logs = tmp_path_factory.mktemp("logs")
    with (
        pytest.MonkeyPatch.context() as patch,
        Supervisor(logs, environment=environment, preload=PRELOAD, silence_s=180) as supervisor,
    ):
        patch.syspath_prepend(ROOT / "rules")

        def run(folder, script="train.py", starts_own_ranks=False):
            """The failure, if any, and what rank 0 printed."""
            work = tmp_path_factory.mktemp("replay")
            shutil.copytree(folder, work, dirs_exist_ok=True)
            store = None if starts_own_ranks else str(work / "store")
            arguments = {"folder": str(work), "argv": [script], "rendezvous": store}
            outcome = supervisor.run(work.name, "replay:run", arguments, 2 if store else 1)
            return outcome.failure and outcome.failure.detail, outcome.logs[0].read_text()

        yield run


def evidence_of(rule):
    return yaml.safe_load((ROOT / rule.evidence / "evidence.yaml").read_text())


def test_every_evidence_folder_belongs_to_a_rule():
    folders = {str(p.parent.relative_to(ROOT)) for p in ROOT.glob("rules/*/*/evidence.yaml")}
    assert folders == {rule.evidence for rule in RULES.values()}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_check_finds_the_fault_in_bad_and_none_in_good(rule, monkeypatch):
    monkeypatch.chdir(ROOT)
    expected = evidence_of(rule)["finding"]
    bad, good = (zdoctor.check(f"{rule.evidence}/{side}", gpus=2) for side in ("bad", "good"))

    [finding] = [each for each in bad.findings if each.rule == rule.name]
    assert finding.at.path.endswith(expected["file"])
    assert expected["line_has"] in bad.excerpts[finding.at.path, finding.at.line]
    assert len(found(bad)) == (finding.severity != "note")
    assert found(good) == []
    assert rule.name not in [each.rule for each in good.findings]
    assert good.undecided == []


@pytest.mark.parametrize("side", ["bad", "good"])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_the_real_framework_agrees(rule, side, replay):
    evidence = evidence_of(rule)
    own_ranks = evidence.get("starts_own_ranks", False)
    failure, output = replay(ROOT / rule.evidence / side, starts_own_ranks=own_ranks)
    if "raises" in evidence[side]:
        assert evidence[side]["raises"] in (failure or "it finished")
    else:
        assert failure is None
        assert evidence[side]["prints"] in output.splitlines()


@pytest.mark.parametrize(("example", "crashes"), [("broken", True), ("mended", False)])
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
