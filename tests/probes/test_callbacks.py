"""The user's Lightning and Transformers callbacks in a probe."""

import pytest
from probing import failures, files_beside_logs, not_passed, notes, statuses
from support import write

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


def test_callbacks_run_without_writing_to_the_users_files(lightning, tmp_path):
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
    for message in (
        "in the run: Counter, Notes, ModelCheckpoint, EarlyStopping, LearningRateMonitor.",
        f"Best was left out: it would write to {tmp_path}/best.pt",
        "Pictures was left out: with the probe's model it raises AttributeError",
        "Pager was left out: it would start a program",
        "the Trainer's logger, default_root_dir",
    ):
        assert message in notes(report)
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


def test_an_unpicklable_object_passes_in_a_job_that_saves_nothing(lightning):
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
def test_a_bug_in_a_callback_fails_the_run(lightning, body, ranks):
    code = f"class Bad(L.Callback):\n def on_train_batch_end(self, trainer, module, *_): {body}"
    report = lightning("strategy='ddp', callbacks=[Bad()]", code)
    assert failures(report["runs"][0])["finished"]["ranks"] == ranks


def test_a_callback_that_saves_averaged_weights_passes(lightning):
    code = "from lightning.pytorch.callbacks import WeightAveraging"
    report = lightning("strategy='ddp', callbacks=[WeightAveraging()]", code)
    assert (not_passed(report), "in the run: WeightAveraging" in notes(report)) == ([], True)


def test_a_callback_that_changes_the_training_passes(lightning):
    code = """
class Damp(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        for parameter in module.parameters():
            parameter.data.mul_(0.9)
"""
    report = lightning("strategy='ddp', callbacks=[Damp()]", code)
    assert (not_passed(report), "Your callbacks change the training" in notes(report)) == ([], True)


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
    ("attributes", "message"),
    [
        ("{'seen': self.seen}", None),
        (
            "{'seen': {self.seen}}",
            "Tally.state()['attributes']['seen'] is a set, which cannot be written as JSON",
        ),
        (
            "{'total': self.seen}",
            "Tally.state()['attributes']['total'] was 20 when saved, and is 0",
        ),
    ],
)
def test_the_state_of_a_transformers_callback(transformers, attributes, message):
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
    assert message in check["detail"] if message else not_passed(report) == []
