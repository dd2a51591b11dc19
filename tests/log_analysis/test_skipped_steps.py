"""Skipped steps and a flat loss are detected in the log format of each trainer."""

import json

import pytest
from support import ROOT, write

from zdoctor.api.triage import triage

RULE, OVERFLOW = "loss-scale-skips-steps", "log/overflow-skips-steps"


def deepspeed(step, loss, scale):
    if scale:
        yield (
            "[2026-03-01 10:00:00,000] [INFO] [loss_scaler.py:183:update_scale] [deepspeed] "
            f"OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {scale}, reducing to "
            f"{max(scale // 2, 1)}"
        )
    yield f"step {step} loss {loss:.4f}"


def unnumbered(step, loss, scale):
    *skips, _ = deepspeed(step, loss, scale)
    yield from (*skips, str({"loss": loss, "learning_rate": 0.0, "epoch": 0.1}))


def transformers(step, loss, scale):
    yield f"\r 1%|#| {step}/9000 [00:01<10:00, 5it/s]"
    yield str({"loss": f"{loss:.4g}", "grad_norm": "nan" if scale else "1.2", "epoch": "0.1"})


def espnet(step, loss, scale):
    head = "[gpu1:0/2] 2026-03-01 10:00:00,000 (trainer:742) "
    if scale:
        yield f"{head}WARNING: The grad norm is nan. Skipping updating the model."
    if step % 5 == 0:
        yield f"{head}INFO: 1epoch:train:{step - 4}-{step}batch: loss_ctc=9.0, loss={loss:.3f}"


def zdoctor_train(step, loss, scale):
    yield json.dumps({"step": step, "loss": loss, "skipped": bool(scale)})


def megatron(step, loss, scale):
    yield (
        f" iteration {step:8}/ 9000 | lm loss: {loss:.6E} | loss scale: 1.0 | "
        f"number of skipped iterations: {int(bool(scale)):3} |"
    )


FORMATS = [deepspeed, unnumbered, transformers, espnet, zdoctor_train, megatron]


@pytest.fixture
def found(tmp_path):
    def run(style, scales, noise=0.0):
        """Triage a simulated run, in which the loss falls only on steps that are not skipped.

        `scales` has one entry per step: the loss scale if the step is skipped, and otherwise 0.
        """
        loss, lines = 5.0, []
        for step, scale in enumerate(scales, 1):
            lines += style(step, loss + noise * (-1) ** step, scale)
            loss = loss if scale else max(loss * 0.97, 1.0)
        (tmp_path / "job.log").write_text("\n".join(lines))
        return [(each.severity, each.rule) for each in triage(tmp_path / "job.log").findings]

    return run


def halving(power, steps):
    return [2 ** max(power - step, 0) for step in range(steps)]


@pytest.mark.parametrize("style", FORMATS)
def test_a_flat_loss_with_skips_is_an_error(found, style):
    assert found(style, halving(16, 40), noise=0.05) == [("error", OVERFLOW)]
    assert found(style, [0] * 300 + halving(16, 40)) == [("error", OVERFLOW)]


@pytest.mark.parametrize("style", FORMATS)
def test_early_and_rare_skips_are_normal(found, style):
    assert found(style, halving(16, 5)) == []
    assert found(style, halving(16, 5) + [0] * 20) == []
    assert found(style, halving(16, 12) + [0] * 200) == []
    # The loss has long stopped falling, and the scale grows again between skips.
    assert found(style, ([0] * 99 + [65536]) * 15) == []


def test_sparse_losses_do_not_make_rare_skips_look_frequent(found):
    def sparse(step, loss, scale):
        *skips, report = unnumbered(step, loss, scale)
        return [*skips, *[report] * (step % 100 == 0)]

    assert found(sparse, ([0] * 99 + [65536]) * 15) == []


@pytest.mark.parametrize("style", [deepspeed, unnumbered])
def test_a_high_initial_scale_is_reported_as_the_rule(found, style):
    assert found(style, halving(32, 14)) == [("error", RULE)]
    assert found(style, halving(32, 16) + [0] * 14) == [("warning", RULE)]
    assert found(style, halving(32, 16) + [0] * 2000) == []
    assert found(style, [2**30] * 1 + halving(30, 50)) == [("error", OVERFLOW)]


@pytest.mark.parametrize(("every", "count"), [(20, 1), (2000, 0)])
def test_deepspeed_running_total_of_skips(tmp_path, every, count):
    lines = [f"[Rank 0] step={n * every}, skipped={n * 20}, lr=[0.1], mom=[0]\n" for n in (1, 2, 3)]
    (tmp_path / "job.log").write_text("".join(lines))
    assert len(triage(tmp_path / "job.log").findings) == count


def test_a_loss_that_stays_nan(tmp_path):
    lines = [f"step {n}: loss {'nan' if n in (3, 8, 9, 10) else 1 / n}\n" for n in range(1, 11)]
    (tmp_path / "job.log").write_text("".join(lines))
    [finding] = triage(tmp_path / "job.log").findings
    assert (finding.rule, finding.at.line) == ("log/loss-not-finite", 8)


LIGHTNING = """
    from lightning.pytorch.strategies import DeepSpeedStrategy
    from toy import Toy, fit

    class Shown(Toy):
        def training_step(self, batch, batch_idx):
            self.batch = getattr(self, "batch", batch)
            loss = super().training_step(self.batch, batch_idx)
            print(f"step {{batch_idx}}: train_loss={{loss.item():.4f}}", flush=True)
            return loss

    config = dict(zero_optimization=dict(stage=2), log_level="{level}")
    config["fp16"] = dict(enabled=True, initial_scale_power={power})
    strategy = DeepSpeedStrategy(config=config)
    fit(Shown(), strategy=strategy, precision="16-mixed")
"""


@pytest.mark.parametrize(
    ("power", "level", "rules", "undecided"),
    [(40, "info", [RULE], []), (16, "info", [], []), (40, "warning", [], [RULE])],
)
def test_on_real_deepspeed_under_lightning(power, level, rules, undecided, replay, tmp_path):
    toy = (ROOT / "rules" / "toy.py").read_bytes()
    write(tmp_path, {"train.py": LIGHTNING.format(power=power, level=level), "toy.py": toy})
    failure, _ = replay(tmp_path, logs_to=tmp_path)
    report = triage(tmp_path / "rank0.log")
    assert failure is None
    assert [each.rule for each in report.findings if each.severity == "error"] == rules
    assert [each.rule for each in report.undecided] == undecided
