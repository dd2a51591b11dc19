"""Preflight's watch over the first steps, in real jobs on two ranks."""

import pytest

import zdoctor

pytestmark = pytest.mark.older
PRELUDE = """\
import lightning as L, torch, transformers, zdoctor, zdoctor.lightning, zdoctor.transformers
from hub import ROWS, new_model
from torch import nn
from toy import Toy

def patchable():
    from torch.optim import optimizer
    hooks = len(optimizer._global_optimizer_pre_hooks), len(optimizer._global_optimizer_post_hooks)
    return nn.Module._call_impl, torch.autograd.backward, torch.amp.GradScaler.step, hooks

def run(trainer, start):
    before = patchable()
    try:
        start()
        print("finished")
    except zdoctor.PreflightError as error:
        step = getattr(trainer, "global_step", None) or trainer.state.global_step
        print("stopped at step", step, *(each.rule for each in error.report.findings))
    assert patchable() == before

def fit(model, preflight=None, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [preflight or zdoctor.lightning.Preflight("warning")]
    trainer = L.Trainer(devices=2, max_epochs=2, callbacks=callbacks, **quiet, **settings)
    run(trainer, lambda: trainer.fit(model))

class Drifts(Toy):
    def on_train_batch_start(self, *_):
        getattr(self.net.bias, "da" + "ta").add_(self.global_rank)
"""
NO_FAULT = "the first steps showed no fault"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3"])
def test_healthy_jobs_are_watched_one_after_another(strategy, job):
    output = job(f"for _ in range(2): fit(Toy(), strategy='{strategy}')")
    assert (output.count(NO_FAULT), "stopped at" in output) == (2, False)


def test_replicas_that_diverge_stop_the_job(job):
    assert "stopped at step 8 replicas-diverge" in job("fit(Drifts(), strategy='ddp')")


@pytest.mark.parametrize("options", ["watch_steps=0", "ignore='replicas-diverge'", "'never'"])
def test_the_options_let_the_job_go_on(options, job):
    output = job(f"fit(Drifts(), zdoctor.lightning.Preflight({options}), strategy='ddp')")
    assert "stopped at" not in output
    assert ("error[replicas-diverge]" in output) == (options == "'never'")


def test_an_overflow_under_deepspeed_is_found(job):
    output = job("""
        class Overflows(Toy):
            def training_step(self, batch, batch_idx):
                hidden = 1000 * self.net(batch)
                return (hidden / hidden.square().sum(-1, keepdim=True) - batch).float().mean()

        fit(Overflows(), strategy="deepspeed_stage_2", precision="16-mixed")
    """)
    assert "stopped at step 8 fp16-overflow" in output


def test_a_warm_up_that_is_stepped_once_an_epoch_is_found(job):
    output = job("""
        class Slow(Toy):
            def configure_optimizers(self):
                optimizer = super().configure_optimizers()
                return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, 1, 30)]

        fit(Slow(), strategy="ddp")
    """)
    assert "stopped at step 8 schedule-length-mismatch" in output


@pytest.mark.parametrize(
    ("labels", "expected"),
    [("ids", NO_FAULT), ("ids.roll(-1)", "stopped at step 8 labels-shifted-twice")],
)
def test_transformers(labels, expected, job):
    output = job(f"""
        torch.manual_seed(0)
        rows = [{{"input_ids": ids, "labels": {labels}}} for ids in torch.randint(8, (256, 8))]
        arguments = transformers.TrainingArguments("out", max_steps=12, use_cpu=True)
        preflight = zdoctor.transformers.Preflight("warning")
        trainer = transformers.Trainer(new_model(), arguments, None, rows, callbacks=[preflight])
        run(trainer, trainer.train)
    """)
    assert expected in output


def test_a_negative_number_of_steps_is_refused():
    from zdoctor.api.preflight import PreflightBase

    with pytest.raises(zdoctor.UsageError, match="watch_steps"):
        PreflightBase(watch_steps=-1)
