"""The findings of hparams-hold-module, compared with real runs under each strategy."""

import pytest
from support import ROOT, write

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
def test_a_saved_module_is_reported_exactly_when_saving_crashes(
    strategy, part, use, crashes, replay, check, tmp_path
):
    write(tmp_path, {"toy.py": (ROOT / "rules" / "toy.py").read_bytes()})
    report = check({"train.py": HPARAMS.format(strategy=strategy, part=part, use=use)}, "train.py")
    failure, _ = replay(tmp_path)
    assert ("pickle" in failure) if crashes else failure is None
    assert [finding.rule for finding in report.findings] == ["hparams-hold-module"] * crashes
