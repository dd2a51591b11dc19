"""The Preflight callbacks, in real jobs on two ranks."""

import pytest
from support import script

pytestmark = pytest.mark.older
PRELUDE = """\
import random, threading
import lightning as L, numpy, torch, torch.distributed as dist, transformers, zdoctor
from hub import arguments, new_model, trainer as hf_trainer
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from toy import Toy
import zdoctor.lightning, zdoctor.transformers

def fit(model, *callbacks, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(devices=2, max_steps=6, callbacks=[*callbacks], **quiet, **settings)
    try:
        trainer.fit(model)
    except zdoctor.PreflightError as error:
        stopped(error, trainer.global_step)

def train(trainer):
    trainer.add_callback(zdoctor.transformers.Preflight())
    try:
        trainer.train()
    except zdoctor.PreflightError as error:
        stopped(error, trainer.state.global_step)

def stopped(error, step):
    # This collective completes only if every rank raised.
    rules = [None, None]
    dist.all_gather_object(rules, [finding.rule for finding in error.report.findings])
    assert rules[0] == rules[1]
    print(f"stopped at step {step}", " ".join(str(error).split()), sep="\\n")
"""
STOPPED = "stopped at step 0"
# FSDP1, the default before transformers 5.10, needs a GPU to synchronize the modules' states.
FSDP = "fsdp='full_shard auto_wrap', fsdp_config={'sync_module_states': False}"


@pytest.mark.parametrize(
    "strategy",
    [
        "'ddp'",
        "FSDPStrategy(auto_wrap_policy={nn.Linear})",
        "'deepspeed_stage_2'",
        "'deepspeed_stage_3'",
    ],
)
def test_lightnings_loss_curve_is_unchanged(strategy, job):
    output = job(f"""
        class Draws(L.Callback):
            def state_dict(self):
                return {{"noise": (torch.rand(1), random.random(), numpy.random.rand())}}

        class Noisy(Toy):
            def training_step(self, batch, batch_idx):
                noise = random.random() + numpy.random.rand()
                loss = super().training_step(nn.functional.dropout(batch) + noise, batch_idx)
                curves[-1].append(loss.item())
                return loss

        curves = []
        for more in ([], [zdoctor.lightning.Preflight()]):
            L.seed_everything(1)
            curves.append([])
            fit(Noisy(), *more, Draws(), strategy={strategy})
        assert curves[0] == curves[1] and len(set(curves[0])) == 6
    """)
    assert "zdoctor preflight:" in output
    assert STOPPED not in output


@pytest.mark.parametrize(
    "engine",
    [
        "use_cpu=True",
        "deepspeed={'zero_optimization': {'stage': 3}, 'train_batch_size': 'auto', "
        "'gradient_clipping': 'auto'}",
        FSDP,
    ],
)
def test_transformers_loss_curve_is_unchanged(engine, job):
    code = f"""
        transformers.set_seed(1)
        args = arguments(save_strategy="steps", logging_steps=1, {engine})
        trainer = hf_trainer(args)
        START
        print("\\ncurve", [each["loss"] for each in trainer.state.log_history if "loss" in each])
    """
    plain, checked = (job(code.replace("START", s)) for s in ("trainer.train()", "train(trainer)"))
    curves = [text.partition("\ncurve")[2].splitlines()[0] for text in (plain, checked)]
    assert curves[0] == curves[1]
    assert curves[0].count(",") == 1
    assert "zdoctor preflight:" in checked


def test_state_that_wrapping_makes_unpicklable_stops_all_ranks_before_step_1(job):
    output = job("""
        class Averager(L.Callback):
            def on_train_start(self, trainer, module):
                self.engine = eval("trainer.model.module.net")

            def state_dict(self):
                return {"net": self.engine}

        fit(Toy(), zdoctor.lightning.Preflight(), Averager(), strategy="deepspeed_stage_2")
    """)
    assert STOPPED in output
    assert "Averager.state_dict()['net'].weight." in output


def test_a_module_among_the_hyperparameters_is_reported(job):
    output = job("""
        class Tuned(Toy):
            def __init__(self, part):
                super().__init__()
                self.save_hyperparameters()
                self.net = part

        fit(Tuned(nn.Linear(8, 8)), zdoctor.lightning.Preflight(), strategy="deepspeed_stage_2")
    """)
    assert STOPPED in output
    assert "error[hparams-hold-module]" in output
    assert 'save_hyperparameters(ignore=["part"])' in output


@pytest.mark.parametrize(("strategy", "stops"), [("ddp", False), ("deepspeed_stage_3", True)])
def test_unpicklable_state_on_one_rank_counts_only_if_that_rank_saves(strategy, stops, job):
    output = job(f"""
        class Keeper(L.Callback):
            def state_dict(self):
                return {{"lock": eval("threading.Lock() if dist.get_rank() else None")}}

        fit(Toy(), zdoctor.lightning.Preflight(), Keeper(), strategy="{strategy}")
    """)
    assert (STOPPED in output, "On rank 1: Keeper.state_dict()" in output) == (stops, stops)


@pytest.mark.parametrize(
    ("options", "stops"),
    [("", True), ("'never'", False), ("ignore='data-not-sharded'", False)],
)
def test_identical_batches_stop_the_job_unless_configured_otherwise(options, stops, job):
    output = job(f"""
        class Stream(IterableDataset):
            def __init__(self, rows):
                self.rows = rows

            def __iter__(self):
                return iter(self.rows)

        class Streamed(Toy):
            def train_dataloader(self):
                return DataLoader(Stream(eval("torch.arange(256.0).view(32, 8)")), batch_size=4)

        fit(Streamed(), zdoctor.lightning.Preflight({options}), strategy="ddp")
    """)
    assert (STOPPED in output) == stops


def test_a_bad_setting_is_reported_before_the_strategy_fails_on_it(job):
    output = job('fit(Toy(), zdoctor.lightning.Preflight(), strategy="deepspeed_stage_2_offload")')
    assert STOPPED in output
    assert "error[offload-torch-optimizer]" in output


def test_the_callback_for_pytorch_lightning(job):
    output = job("""
        import pytorch_lightning as pl
        from zdoctor.pytorch_lightning import Preflight

        class Old(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(8, 8)

            training_step, configure_optimizers = Toy.training_step, Toy.configure_optimizers

            def on_save_checkpoint(self, checkpoint):
                checkpoint["f"] = lambda: 0

        trainer = pl.Trainer(devices=2, strategy="ddp", logger=False, callbacks=[Preflight()])
        try:
            trainer.fit(Old(), DataLoader(torch.randn(16, 8), batch_size=4))
        except zdoctor.PreflightError as error:
            stopped(error, trainer.global_step)
    """)
    assert STOPPED in output
    assert "checkpoint['f'] is a lambda" in output


def test_a_transformers_job_is_stopped_on_all_ranks(job):
    output = job("""
        trainer = hf_trainer(arguments(save_strategy="epoch", use_cpu=True))
        trainer.args.scale = lambda x: x
        train(trainer)
    """)
    assert STOPPED in output
    assert "args.scale is a lambda" in output


def test_different_output_dirs_across_ranks_are_a_warning(job):
    output = job("""
        args = arguments(deepspeed={"zero_optimization": {"stage": 2}, "train_batch_size": "auto"})
        args.output_dir = f"run-{dist.get_rank()}"
        train(hf_trainer(args))
    """)
    assert "warning[output-folder-differs-by-rank]" in output


def test_a_static_check_recognizes_the_callback(check):
    code = """
        from zdoctor.lightning import Preflight
        L.Trainer(strategy="ddp", devices=2, callbacks=[Preflight()]).fit(Net())
    """
    report = check({"train.py": script(code)})
    assert (report.findings, report.undecided) == ([], [])


@pytest.mark.parametrize("engine", ["use_cpu=True", FSDP])
def test_what_training_arguments_fill_in_is_not_blamed_on_the_user(engine, job):
    output = job(f"""
        trainer = hf_trainer(arguments({engine}, report_to="none"))
        trainer.add_callback(preflight := zdoctor.transformers.Preflight())
        trainer.train()
        print("findings:", [each.rule for each in preflight.report.findings])
    """)
    assert "findings: []" in output
