"""`zdoctor.check` of live trainers. Most scripts then train, to confirm what the check says."""

import json
import textwrap

import pytest
from support import write

import zdoctor

pytestmark = pytest.mark.older
PRELUDE = """\
import collections, functools, json, threading
import lightning as L, torch, transformers, zdoctor
from hub import arguments, new_model, trainer as hf_trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch import nn
from torch.utils.data import DataLoader
from toy import Toy

def hidden(value):
    "Return the value in a way that static analysis cannot trace."
    return eval("value")

def new_trainer(**settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(**{"max_steps": 2, **quiet, **settings})

def print_report(report):
    print("REPORT", json.dumps(json.loads(report.to_json())))
"""


@pytest.fixture
def live(replay, tmp_path):
    """Run a script, and return its findings as "rule: message" and the error it ends with."""

    def run(code, ranks=1):
        write(tmp_path, {"train.py": PRELUDE + textwrap.dedent(code)})
        failure, output = replay(tmp_path, ranks=ranks)
        [line] = [each for each in output.splitlines() if each.startswith("REPORT")] or [failure]
        run.report = json.loads(line.removeprefix("REPORT"))
        assert "zdoctor raised" not in line
        findings = [f for f in run.report["findings"] if f["severity"] != "note"]
        return [f"{f['rule']}: {f['message']}" for f in findings], failure

    return run


KEEPER = """
    class Keeper(L.Callback):
        def state_dict(self):
            return {{"best": 1.0, "kept": hidden({value})}}

    class Box:
        def __init__(self, item):
            self.size, self.item = 1, item

    class Careful(Box):
        def __getstate__(self):
            return {{"size": self.size}}

    def local():
        class Inner: ...
        return Inner()

    trainer, model = new_trainer(callbacks=[Keeper()]), Toy()
    print_report(zdoctor.check(trainer, model))
    trainer.fit(model)
"""


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ("[1, Box({'f': lambda: 0})]", "[1].item['f'] is a lambda"),
        ("collections.defaultdict(lambda: 0)", ".default_factory is a lambda"),
        ("functools.partial(print, threading.Lock())", ".args[0] is a threading.Lock"),
        ("Box(x for x in 'ab')", ".item is a generator"),
        ("local()", " is an instance of Inner, a class defined inside a function"),
        ("Careful(threading.Lock())", None),
        ("Box(torch.ones(3))", None),
    ],
)
def test_an_unpicklable_value_is_reported_with_its_attribute_path(value, path, live):
    findings, failure = live(KEEPER.format(value=value))
    if path is None:
        assert (findings, failure) == ([], None)
    else:
        [finding] = findings
        assert f"checkpoint-state-unpicklable: Keeper.state_dict()['kept']{path}," in finding
        assert "pickle" in failure


def test_a_static_check_misses_the_hidden_value(check):
    code = PRELUDE + textwrap.dedent(KEEPER.format(value="lambda: 0"))
    assert check({"train.py": code}).findings == []


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "def on_save_checkpoint(self, checkpoint): checkpoint['log'] = hidden(open(__file__))",
            "checkpoint['log'] is a TextIOWrapper",
        ),
        ("def get_extra_state(self): return hidden(lambda: 0)", "['_extra_state'] is a lambda"),
        ("def on_save_checkpoint(self, checkpoint): checkpoint['n'] = hidden(1)", None),
    ],
)
def test_state_that_the_module_adds_is_pickled(body, expected, live):
    findings, failure = live(f"""
        class Mine(Toy):
            {body}

        trainer, model = new_trainer(), Mine()
        print_report(zdoctor.check(trainer, model))
        trainer.fit(model)
    """)
    assert [expected in each for each in findings] == [True] * bool(expected)
    assert bool(failure) == bool(expected)


@pytest.mark.parametrize(
    ("settings", "hook"),
    [
        ("enable_checkpointing=False", "pass"),
        ("", "checkpoint.pop('callbacks', None)"),
    ],
)
def test_state_that_is_never_saved_is_not_reported(settings, hook, live):
    assert live(f"""
        class Keeper(L.Callback):
            def state_dict(self):
                return {{"f": hidden(lambda: 0)}}

        class Mine(Toy):
            def on_save_checkpoint(self, checkpoint):
                {hook}

        trainer, model = new_trainer(callbacks=[Keeper()], {settings}), Mine()
        print_report(zdoctor.check(trainer, model))
        trainer.fit(model)
    """) == ([], None)


def test_a_state_that_needs_a_step_first_is_undecided(live):
    assert live("""
        class Late(L.Callback):
            def on_train_batch_end(self, *_):
                self.seen = 1

            def state_dict(self):
                return {"seen": self.seen}

        trainer, model = new_trainer(callbacks=[Late()]), Toy()
        print_report(zdoctor.check(trainer, model))
        trainer.fit(model)
    """) == ([], None)
    assert any("Late.state_dict() raises" in each["needs"] for each in live.report["undecided"])


def test_a_datamodules_state_is_pickled(live):
    [finding], failure = live("""
        class Data(L.LightningDataModule):
            def train_dataloader(self):
                return DataLoader(torch.randn(8, 8), batch_size=4)

            def state_dict(self):
                return {"rows": hidden(iter(x for x in "ab"))}

        trainer, model, data = new_trainer(), Toy(), Data()
        print_report(zdoctor.check(trainer, model, data))
        trainer.fit(model, data)
    """)
    assert "Data.state_dict()['rows'] is a generator" in finding
    assert "pickle" in failure


@pytest.mark.parametrize(
    ("settings", "rules"),
    [
        ("strategy='fsdp', gradient_clip_val=1.0", ["fsdp-norm-clipping"]),
        ("strategy='deepspeed_stage_2_offload'", ["offload-torch-optimizer"]),
        ("strategy='deepspeed_stage_2', gradient_clip_val=1.0", []),
        ("strategy='deepspeed_stage_3', precision='bf16-mixed'", []),
        ("strategy='ddp', accumulate_grad_batches=2", []),
    ],
)
def test_the_rules_apply_to_a_live_lightning_trainer(settings, rules, live):
    trainer = f"new_trainer(devices=2, **hidden(dict({settings})))"
    findings, _ = live(f"print_report(zdoctor.check({trainer}, Toy()))", 2)
    assert [each.partition(":")[0] for each in findings] == rules


def test_a_check_changes_neither_the_objects_nor_the_random_numbers(live):
    assert live("""
        class Draws(Toy):
            def configure_optimizers(self):
                torch.rand(1)
                return super().configure_optimizers()

        trainer, model = new_trainer(), Draws()
        before = torch.get_rng_state(), model._trainer, len(trainer.callbacks)
        print_report(zdoctor.check(trainer, model))
        assert torch.equal(before[0], torch.get_rng_state())
        assert before[1:] == (model._trainer, len(trainer.callbacks))
    """) == ([], None)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("pass", None),
        ("trainer.args.scale = hidden(lambda x: x)", "args.scale is a lambda"),
        ("trainer.model.config.seen = hidden({1, 2})", "model.config.seen is a set"),
        ("trainer.add_callback(Counter())", "Counter.state()['attributes']['seen'] is a Tensor"),
        ("trainer.model.generation_config.temperature = 0.5", "model.generation_config"),
    ],
)
def test_each_part_of_a_transformers_checkpoint_is_serialized(change, expected, live):
    findings, failure = live(f"""
        class Counter(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
            def state(self):
                return {{"args": {{}}, "attributes": {{"seen": torch.ones(2)}}}}

        trainer = hf_trainer(arguments(save_strategy="steps", save_steps=1))
        {change}
        print_report(zdoctor.check(trainer))
        trainer.train()
    """)
    assert [expected in each for each in findings] == [True] * bool(expected)
    assert bool(failure) == bool(expected)


def test_the_rules_apply_to_a_live_transformers_trainer(live):
    [finding], failure = live(
        """
        config = {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": hidden(3)}
        trainer = hf_trainer(arguments(deepspeed={**config, "gradient_clipping": "auto"}))
        print_report(zdoctor.check(trainer, trainer.model))
        trainer.train()
        """,
        2,
    )
    assert finding.startswith("config-disagrees-with-arguments")
    assert "train_micro_batch_size_per_gpu" in failure


@pytest.mark.parametrize("objects", [(object(),), ({"a": 1}, "config.yaml"), (None,)])
def test_other_objects_are_rejected_with_their_type(objects):
    with pytest.raises(zdoctor.UsageError, match=f"it was given {type(objects[0]).__name__}"):
        zdoctor.check(*objects)


def test_an_fsdp_config_without_fsdp_is_reported(live):
    [finding], _ = live("""
        args = arguments(fsdp_config=hidden({"limit_all_gathers": True}))
        print_report(zdoctor.check(hf_trainer(args)))
    """)
    assert "fsdp_config" in finding


@pytest.mark.parametrize(
    ("ending", "is_undecided"),
    [("if hidden(False): trainer.save_model()", True), ("print('no .save_model() here')", False)],
)
def test_a_save_by_the_script_itself_is_undecided(ending, is_undecided, live):
    findings, _ = live(f"""
        trainer = hf_trainer(arguments())
        trainer.args.scale = hidden(lambda x: x)
        print_report(zdoctor.check(trainer))
        {ending}
    """)
    assert findings == []
    assert ("reaches save_model" in json.dumps(live.report)) == is_undecided


@pytest.mark.parametrize(
    ("start", "is_reported"), [("torch.seed()", True), ("hidden(torch).manual_seed(3)", False)]
)
def test_torchs_generator_tells_whether_the_script_set_a_seed(start, is_reported, live):
    findings, _ = live(
        f"""
        class Split(Toy):
            def setup(self, stage):
                self.rows, _ = torch.utils.data.random_split(torch.ones(64, 8), [32, 32])

        model = Split()
        {start}
        print_report(zdoctor.check(new_trainer(devices=2, strategy="ddp"), model))
        """,
        2,
    )
    assert [each.partition(":")[0] for each in findings] == ["split-differs-by-rank"] * is_reported


@pytest.mark.requires("transformers<5")
@pytest.mark.parametrize("safetensors", [True, False])
def test_tied_weights_are_a_fault_only_with_safetensors(safetensors, live):
    findings, failure = live(f"""
        class Tied(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = self.second = nn.Embedding(8, 1)

            def forward(self, input_ids, labels):
                return {{"loss": self.first(input_ids).sum()}}

        args = arguments(save_strategy="steps", save_steps=1, save_safetensors={safetensors})
        print_report(zdoctor.check(trainer := hf_trainer(args, Tied())))
        trainer.train()
    """)
    assert (len(findings), bool(failure)) == (safetensors, safetensors)
