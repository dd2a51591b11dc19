"""The rules for objects that cannot be pickled into a checkpoint or sent to spawned ranks."""

import pytest
from support import found, script, undecided

STATE = ["error checkpoint-state-unpicklable"]
HPARAMS = ["error hparams-hold-module"]


def callback(value, state="{'x': self.x}", trainer="callbacks=[Mine()]", hook="__init__", after=""):
    return script(f"""
        def top(n): return n
        class Holder:
            def __init__(self): self.fn = lambda: 0
        class Careful(Holder):
            def __getstate__(self): return {{}}
        class Mine(L.Callback):
            def {hook}(self, *args):
                def nested(): ...
                class Inner: ...
                self.count = 0
                self.x = {value}
            def state_dict(self):
                return {state}
        trainer = L.Trainer({trainer})
        trainer.fit(Net())
        {after}
    """)


@pytest.mark.parametrize(
    "value",
    [
        "lambda n: n",
        "nested",
        "Inner()",
        "open('log.txt', 'w')",
        "threading.Lock()",
        "(n for n in [1])",
        "{'a': 1}.keys()",
        "collections.defaultdict(lambda: 0)",
        "functools.partial(nested, 1)",
        "[{'deep': Holder()}]",
    ],
)
def test_unpicklable_state_is_an_error(check, value):
    assert found(check({"train.py": callback(value)})) == STATE


@pytest.mark.parametrize(
    "value",
    ["top", "Careful()", "collections.defaultdict(list)", "functools.partial(top, 1)", "nested()"],
)
def test_picklable_state_passes(check, value):
    assert found(check({"train.py": callback(value)})) == []


@pytest.mark.parametrize(
    ("arrangement", "expected"),
    [
        ({"state": "self.__dict__"}, STATE),
        ({"state": "dict(vars(self))"}, STATE),
        ({"state": "{**super().state_dict(), 'x': self.x}"}, STATE),
        ({"state": "{k: getattr(self, k) for k in ('count', 'x')}"}, STATE),
        ({"state": "{k: v for k, v in vars(self).items() if k != 'x'}"}, []),
        ({"state": "{k: v for k, v in vars(self).items() if not callable(v)}"}, []),
        ({"state": "{'count': self.count}"}, []),
        ({"hook": "on_train_start"}, STATE),
        ({"trainer": "callbacks=Mine()"}, STATE),
        ({"trainer": ""}, []),
        ({"trainer": "callbacks=[Mine()], enable_checkpointing=False"}, []),
        ({"trainer": "callbacks=[Mine()], fast_dev_run=True"}, []),
        ({"trainer": "callbacks=[Mine(), ModelCheckpoint(save_weights_only=True)]"}, []),
        ({"trainer": "callbacks=[Mine(), ModelCheckpoint(save_top_k=0)]"}, []),
        ({"trainer": "callbacks=[Mine(), ModelCheckpoint(save_top_k=0, save_last=True)]"}, STATE),
        (
            {
                "trainer": "callbacks=[Mine()], enable_checkpointing=False",
                "after": "trainer.save_checkpoint('end.ckpt')",
            },
            STATE,
        ),
    ],
)
def test_only_state_that_is_saved_is_reported(check, arrangement, expected):
    assert found(check({"train.py": callback("lambda: 0", **arrangement)})) == expected


@pytest.mark.parametrize(
    ("strategy", "fires"),
    [
        ("'ddp'", False),
        ("'ddp_fork'", False),
        ("'deepspeed'", False),
        ("'ddp_spawn'", True),
        ("'ddp_spawn_find_unused_parameters_true'", True),
        ("DDPStrategy(start_method='spawn')", True),
    ],
)
def test_a_held_lambda_matters_only_when_the_strategy_spawns(check, strategy, fires):
    code = callback("lambda: 0", "{}", f"callbacks=[Mine()], strategy={strategy}")
    report = check({"train.py": code}, ignore="spawn-without-main-guard")
    assert found(report) == ["error spawn-unpicklable"] * fires


@pytest.mark.parametrize(
    "code",
    [
        """
        class Mine(Net):
            def on_save_checkpoint(self, checkpoint):
                checkpoint["decode"] = lambda x: x
        L.Trainer().fit(Mine())
        """,
        """
        class Saver(L.Callback):
            def state_dict(self): return {"when": lambda: 0}
            def on_train_epoch_end(self, trainer, module): trainer.save_checkpoint("last.ckpt")
        L.Trainer(enable_checkpointing=False, callbacks=[Saver()]).fit(Net())
        """,
        """
        class Best(ModelCheckpoint):
            def state_dict(self):
                state = super().state_dict()
                state["better"] = lambda a, b: a < b
                return state
        L.Trainer(callbacks=[Best()]).fit(Net())
        """,
        """
        class Data(L.LightningDataModule):
            def state_dict(self): return {"lock": threading.Lock()}
        L.Trainer().fit(Net(), datamodule=Data())
        """,
        """
        class Base(L.Callback):
            def state_dict(self): return {"f": self.f}
        class Child(Base):
            def __init__(self, f): self.f = f
        class Mine(Net):
            def configure_callbacks(self): return [Child(lambda: 0)]
        L.Trainer().fit(Mine())
        """,
    ],
)
def test_other_ways_into_a_checkpoint(check, code):
    assert found(check({"train.py": script(code)})) == STATE


def test_a_callback_without_readable_source_is_undecided(check):
    report = check(
        {"train.py": script("import other\nL.Trainer(callbacks=[other.EMA()]).fit(Net())")}
    )
    assert (found(report), undecided(report)) == ([], {"checkpoint-state-unpicklable"})


def module(given, save="", annotation="", body="self.body = body", trainer=""):
    return script(f"""
        import elsewhere, transformers
        class Encoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([nn.Linear(2, 2) for _ in range(12)])
        class Base(Net):
            def __init__(self, lr):
                super().__init__()
                self.save_hyperparameters({save})
        class Mine(Base):
            def __init__(self, body{annotation}, lr=0.1):
                super().__init__(lr)
                {body}
        L.Trainer(strategy="deepspeed_stage_2", {trainer}).fit(Mine({given}))
    """)


FREEZE = "for p in body.parameters(): p.requires_grad = False\n" + " " * 16 + "self.body = body"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (module("Encoder()"), HPARAMS),
        (module("Encoder().to('cuda')", body="self.net = nn.Sequential(body)"), HPARAMS),
        (module("Encoder()", body="self.layers = body.layers"), HPARAMS),
        (module("Encoder()", save="logger=False"), HPARAMS),
        (module("Encoder()", save="'body'"), HPARAMS),
        (module("Encoder()", save="ignore=['lr']"), HPARAMS),
        (module("transformers.AutoModel.from_pretrained('x')"), HPARAMS),
        (module("elsewhere.build()", annotation=": nn.Module"), ["warning hparams-hold-module"]),
        (module("elsewhere.build()"), []),
        (module("Encoder()", save="ignore='body'"), []),
        (module("Encoder()", save="'lr'"), []),
        (module("Encoder()", body=FREEZE), []),
        (module("Encoder()", trainer="enable_checkpointing=False"), []),
        (module("Encoder", body="self.body = body()"), []),
        (module("nn.CrossEntropyLoss()", annotation=": nn.Module"), []),
        (module("transformers.AutoTokenizer.from_pretrained('x')"), []),
        (module("lambda x: x"), []),
    ],
)
def test_modules_among_the_hyperparameters(check, code, expected):
    assert found(check({"train.py": code})) == expected
