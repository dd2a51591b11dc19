"""Probes through the real Lightning and Transformers Trainers, with the user's callbacks."""

import pytest
from probing import failures, files_beside_logs, not_passed, notes, statuses
from support import ROOT, script, write

COUNTER = """
LIMIT = 10**6
class Counter(L.Callback):
    def __init__(self, step):
        self.step, self.seen = step, torch.zeros(1)
    def on_train_batch_end(self, *_):
        self.seen += min(self.step, LIMIT)
    def state_dict(self):
        return {"seen": self.seen, "now": __import__("time").perf_counter()}
    def load_state_dict(self, state):
        self.seen = state["seen"]
"""
FILLED = dict.fromkeys(
    ("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)


@pytest.fixture
def lightning(probe, tmp_path):
    def call(arguments, code="", *flags, **options):
        # A script with no guard, which would really train if it were imported.
        fit = f"\nopen('ran', 'w')\nL.Trainer(devices=8, {arguments}).fit(Net())\n"
        write(tmp_path, {"train.py": script(code) + fit})
        return probe("train.py", *flags, **options)[1]

    return call


@pytest.fixture
def transformers(probe, tmp_path):
    def call(arguments, code="", callbacks="", *flags):
        text = (
            f"import transformers as T\nfrom transformers.trainer_callback import ExportableState\n"
            f"{code}\narguments = T.TrainingArguments('out', {arguments})\n"
            "model = T.AutoModelForCausalLM.from_pretrained('a-large-model')\n"
            f"T.Trainer(model, arguments, callbacks=[{callbacks}]).train()\n"
        )
        write(tmp_path, {"train.py": text})
        return probe("train.py", *flags)[1]

    return call


def the_run(report):
    [run] = report["runs"]
    return run["trainer"], run["strategy"], run["precision"]


@pytest.mark.parametrize(
    ("arguments", "strategy", "precision"),
    [
        ("strategy='ddp', precision='16-mixed', gradient_clip_val=0.5", "ddp", "fp16"),
        (
            "strategy=FSDPStrategy(auto_wrap_policy={nn.Linear}, state_dict_type='sharded'), "
            "gradient_clip_val=0.01, gradient_clip_algorithm='value', accumulate_grad_batches=2",
            "fsdp1",
            "fp32",
        ),
        ("strategy='fsdp'", "fsdp1", "fp32"),
        ("strategy='deepspeed_stage_3', precision='bf16-mixed'", "zero3", "bf16"),
    ],
)
def test_a_sound_lightning_setup_passes(lightning, arguments, strategy, precision):
    report = lightning(arguments)
    assert (not_passed(report), the_run(report)) == ([], ("lightning", strategy, precision))
    assert ("that one check was lifted" in notes(report)) == (strategy != "ddp")


def test_adam_in_pure_fp16_fails_and_the_report_says_why(lightning):
    report = lightning("strategy='ddp', precision='16-true'")
    assert "loss-falls: the loss is not finite at step 2" in not_passed(report)
    assert "Adam's squared gradients underflow" in notes(report)


def test_lightning_divides_twice_under_deepspeed_and_the_report_says_so(lightning):
    report = lightning("strategy='deepspeed', accumulate_grad_batches=2, gradient_clip_val=1")
    assert not_passed(report) == []
    assert "each divide the loss by accumulate_grad_batches" in notes(report)


def test_callbacks_run_and_write_nothing_of_the_users(lightning, tmp_path):
    code = f"""
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
class Notes(L.Callback):
    def __init__(self, folder, describe):
        self.folder, self.describe = Path(folder), describe
    def on_train_end(self, trainer, module):
        (self.folder / "notes.txt").write_text(self.describe(1))
class Best(L.Callback):
    def on_train_end(self, trainer, module):
        torch.save(module.state_dict(), {str(tmp_path / "best.pt")!r})
class Pictures(L.Callback):
    def on_validation_end(self, trainer, module):
        module.decoder(torch.zeros(3))
class Pager(L.Callback):
    def on_train_start(self, *_):
        os.system("touch {tmp_path}/paged")
"""
    write(tmp_path, {"best.pt": "the user's own"})
    listed = (
        f"Counter(2), Notes({str(tmp_path)!r}, lambda n: str(n + LIMIT)),"
        "Best(), Pictures(), Pager(),"
        f"ModelCheckpoint({str(tmp_path / 'saved')!r}, monitor='val/acc', save_last=True),"
        "EarlyStopping('val/acc', mode='max', patience=1), LearningRateMonitor()"
    )
    report = lightning(
        f"strategy='ddp', callbacks=[{listed}], logger=CSVLogger('mine'), default_root_dir='root'",
        COUNTER + code,
    )
    assert not_passed(report) == []
    for said in (
        "in the run: Counter, Notes, ModelCheckpoint, EarlyStopping, LearningRateMonitor.",
        f"Best was left out: it would write to {tmp_path}/best.pt",
        "Pictures was left out: with the probe's model it raises AttributeError",
        "Pager was left out: it would start a program",
        "the Trainer's logger, default_root_dir",
    ):
        assert said in notes(report)
    assert files_beside_logs() == ["best.pt", "train.py"]
    assert (tmp_path / "best.pt").read_text() == "the user's own"


UNPICKLABLE = """
class Helper:
    def __init__(self):
        self.parts = [1, threading.Lock()]
class Keeper(L.Callback):
    def state_dict(self):
        return {"helper": Helper()}
"""


def test_an_unpicklable_object_is_named_by_its_path(lightning):
    report = lightning("strategy='ddp', callbacks=[Keeper()]", UNPICKLABLE)
    check = failures(report["runs"][0])["checkpoint-round-trip"]
    assert "Keeper.state_dict()['helper'].parts[1] is a threading.Lock" in check["detail"]
    assert check["rules"] == ["checkpoint-state-unpicklable"]
    assert "the reference trainer passes: look at Lightning's Trainer" in notes(report)


def test_an_unpicklable_object_is_no_fault_in_a_job_that_saves_nothing(lightning):
    arguments = "strategy='ddp', callbacks=[Keeper()], enable_checkpointing=False"
    assert not_passed(lightning(arguments, UNPICKLABLE)) == []


def test_a_callback_that_loses_its_state_on_resume(lightning):
    forgetful = COUNTER.replace('self.seen = state["seen"]', "pass")
    report = lightning("strategy='ddp', callbacks=[Counter(1)]", forgetful)
    assert statuses(report["runs"][0]) == "pass pass pass fail"
    assert "Counter.state_dict()['seen'] was the tensor" in not_passed(report)[0]


@pytest.mark.parametrize(
    ("body", "ranks"),
    [("1 / (trainer.global_step - 5)", [0, 1]), ("assert module.global_rank != 1", [1])],
)
def test_a_callbacks_own_fault_fails_the_run(lightning, body, ranks):
    code = f"class Bad(L.Callback):\n def on_train_batch_end(self, trainer, module, *_): {body}"
    report = lightning("strategy='ddp', callbacks=[Bad()]", code)
    assert failures(report["runs"][0])["finished"]["ranks"] == ranks


def test_a_callback_that_saves_averaged_weights_is_no_fault(lightning):
    code = "from lightning.pytorch.callbacks import WeightAveraging"
    report = lightning("strategy='ddp', callbacks=[WeightAveraging()]", code)
    assert (not_passed(report), "in the run: WeightAveraging" in notes(report)) == ([], True)


def test_a_callback_that_changes_the_training_is_no_fault(lightning):
    code = """
class Damp(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        for parameter in module.parameters():
            parameter.data.mul_(0.9)
"""
    report = lightning("strategy='ddp', callbacks=[Damp()]", code)
    assert (not_passed(report), "They change the training" in notes(report)) == ([], True)


@pytest.mark.parametrize(
    ("strategy", "fault", "said"),
    [
        ("ddp", "forgets-schedule", "the schedule or the loss scale was lost: at step 22"),
        ("ddp", "forgets-optimizer", "leaves the run that went on from step 20 at step 22"),
        ("deepspeed_stage_2", "truncates-file", "new processes could not resume"),
    ],
)
def test_a_planted_fault_in_lightnings_round_trip(lightning, strategy, fault, said):
    report = lightning(f"strategy={strategy!r}", faults=[fault])
    assert said in failures(report["runs"][0])["checkpoint-round-trip"]["detail"]


def test_a_failure_names_its_rule(probe):
    code, report = probe(ROOT / "examples" / "broken" / "fsdp.yaml", "--precision", "fp32")
    finished = failures(report["runs"][0])["finished"]
    assert (code, finished["rules"]) == (1, ["fsdp-norm-clipping"])
    assert failures(report)["rules"]["detail"].startswith("fsdp-norm-clipping at ")


def test_a_flat_loss_names_the_rate_and_its_rule(probe):
    _, report = probe(ROOT / "examples" / "broken" / "train_deepspeed.py", "--precision", "fp32")
    flat = failures(report["runs"][0])["loss-falls"]
    assert "the learning rate peaked at 0.0001 times the one asked for" in flat["detail"]
    assert flat["rules"] == ["config-scheduler-overrides-lr"]


def test_a_lightning_cli_config_finds_its_callback_in_a_package(probe, tmp_path):
    config = """
    trainer:
      strategy: ddp
      callbacks:
        - class_path: lab.hooks.Counter
          init_args: {step: 3}
    """
    hooks = f"import lightning as L, torch\nfrom . import ONE\n{COUNTER}"
    write(tmp_path, {"conf/a.yaml": config, "lab/__init__.py": "ONE = 1", "lab/hooks.py": hooks})
    _, report = probe("conf/a.yaml")
    assert (not_passed(report), "in the run: Counter." in notes(report)) == ([], True)


@pytest.mark.parametrize(
    ("arguments", "strategy"),
    [
        ("gradient_accumulation_steps=2, optim='sgd', lr_scheduler_type='cosine'", "ddp"),
        ("fsdp=True, fsdp_config={'state_dict_type': 'SHARDED_STATE_DICT'}", "fsdp2"),
        ("fsdp=True, fsdp_config={'version': 1, 'cpu_offload': True}", "fsdp1"),
        (
            "gradient_accumulation_steps=2, deepspeed="
            + repr(
                {
                    **FILLED,
                    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
                    "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
                    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}},
                }
            ),
            "zero3",
        ),
    ],
)
def test_a_sound_transformers_setup_passes(transformers, arguments, strategy):
    report = transformers(arguments)
    assert (not_passed(report), the_run(report)) == ([], ("transformers", strategy, "fp32"))
    assert files_beside_logs() == ["train.py"]


@pytest.mark.parametrize(
    ("attributes", "said"),
    [
        ("{'seen': self.seen}", None),
        ("{'seen': {self.seen}}", "Tally.state()['attributes']['seen'] is a set, which JSON"),
        (
            "{'total': self.seen}",
            "Tally.state()['attributes']['total'] was 20 when saved, and is 0",
        ),
    ],
)
def test_the_state_of_a_transformers_callback(transformers, attributes, said):
    code = f"""
class Tally(T.TrainerCallback, ExportableState):
    seen = 0
    def on_step_end(self, args, state, control, **_):
        self.seen += 1
        control.should_training_stop = True
    def state(self):
        return {{"args": {{}}, "attributes": {attributes}}}
"""
    report = transformers("restore_callback_states_from_checkpoint=True", code, "Tally()")
    check = report["runs"][0]["checks"][3]
    assert said in check["detail"] if said else not_passed(report) == []
