"""The finding about a high fp16 loss scale, compared with a real DeepSpeed run."""

from support import ROOT


def test_without_zero_a_high_loss_scale_stalls_training_without_skipping_steps(
    replay, check, tmp_path
):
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
    # Twenty healthy steps at a learning rate of 0.01 move a weight by about 0.2.
    assert float(output.rpartition("moved:")[2].split()[0]) < 0.02
