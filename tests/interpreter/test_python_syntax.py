"""One problem, norm clipping under FSDP, written in many different forms of Python."""

import pytest
from support import found, script, undecided

FAULT = ["error fsdp-norm-clipping"]

CAUGHT = {
    "plain": 'L.Trainer(strategy="fsdp", gradient_clip_val=1)',
    "object": "L.Trainer(strategy=FSDPStrategy(), gradient_clip_val=0.5).fit(Net())",
    "alias": """
        from pytorch_lightning import Trainer as T
        import pytorch_lightning.strategies as s
        T(strategy=s.FSDPStrategy(), gradient_clip_val=1, gradient_clip_algorithm="NORM")
    """,
    "star import": 'from lightning.pytorch import *\nTrainer(strategy="fsdp", gradient_clip_val=1)',
    "keywords": """
        options = dict(strategy="ddp", devices=2)
        options.update(gradient_clip_val=1.0)
        options["strategy"] = "fs" + "dp"
        L.Trainer(**{**options, "max_epochs": 3})
    """,
    "explicit keywords beside unknown ones": """
        import settings_server
        L.Trainer(strategy="fsdp", gradient_clip_val=1, gradient_clip_algorithm="norm",
                  **settings_server.fetch())
    """,
    "helper": """
        def strategy(name):
            if name.startswith("deepspeed"):
                return DeepSpeedStrategy()
            if name in ("fsdp", "full_shard"):
                return FSDPStrategy()
            raise ValueError(name)
        def build(name, clip=1.0, **rest):
            return L.Trainer(strategy=strategy(name), gradient_clip_val=clip, **rest)
        if __name__ == "__main__":
            build("fsdp", devices=8).fit(Net())
    """,
    "match": """
        match "sharded":
            case "plain" | "ddp":
                strategy = "ddp"
            case _:
                strategy = "fsdp"
        L.Trainer(strategy=strategy, gradient_clip_val=1)
    """,
    "dataclass": """
        from dataclasses import dataclass, field
        @dataclass
        class Settings:
            clip: float = 0.0
            extra: dict = field(default_factory=lambda: {"strategy": "fsdp"})
        s = Settings(clip=2.0)
        L.Trainer(gradient_clip_val=s.clip, **s.extra)
    """,
    "argparse": """
        parser = argparse.ArgumentParser()
        group = parser.add_argument_group("trainer")
        group.add_argument("--gradient-clip-val", type=float, default="1.0")
        group.add_argument("-s", dest="strategy", default="fsdp")
        L.Trainer(**vars(parser.parse_args()))
    """,
    "a required argument is checked first": """
        parser = argparse.ArgumentParser()
        parser.add_argument("--data")
        if parser.parse_args().data is None:
            raise SystemExit("--data is needed")
        L.Trainer(strategy="fsdp", gradient_clip_val=1)
    """,
    "never called": """
        import hydra
        @hydra.main(config_path="conf")
        def run(cfg):
            L.Trainer(strategy="fsdp", gradient_clip_val=1, devices=cfg.devices).fit(Net())
    """,
    "method": """
        class Experiment:
            clip = 1.0
            @property
            def strategy(self):
                return FSDPStrategy()
            def run(self):
                self.trainer = L.Trainer(strategy=self.strategy, gradient_clip_val=self.clip)
                self.trainer.fit(Net())
        Experiment().run()
    """,
    "subclasses": """
        class Sharded(FSDPStrategy):
            def __init__(self):
                super().__init__(cpu_offload=True)
        class Mine(L.Trainer):
            def __init__(self, note, **rest):
                super().__init__(strategy=Sharded(), **rest)
        Mine(note="x", gradient_clip_val=1).fit(Net())
    """,
    "partial": 'functools.partial(L.Trainer, strategy="fsdp")(gradient_clip_val=1)',
    "loop": 'for name in ["ddp", "fsdp"]:\n    L.Trainer(strategy=name, gradient_clip_val=1)',
    "either way it is FSDP": """
        strategy = FSDPStrategy() if os.getenv("ROOMY") else FSDPStrategy(cpu_offload=True)
        L.Trainer(strategy=strategy, gradient_clip_val=1)
    """,
    "either name is FSDP": """
        name = "fsdp" if os.getenv("ROOMY") else "fsdp_cpu_offload"
        L.Trainer(strategy=name, gradient_clip_val=1)
    """,
    "global": """
        CLIP = None
        def turn_on():
            global CLIP
            CLIP = 2 ** -1
        turn_on()
        L.Trainer(strategy="fsdp", gradient_clip_val=CLIP)
    """,
    "the hook passes it on": """
        class Mine(Net):
            def configure_gradient_clipping(self, optimizer, value, algorithm):
                self.clip_gradients(optimizer, value, algorithm)
        L.Trainer(strategy="fsdp", gradient_clip_val=1).fit(Mine())
    """,
    "the hook calls super": """
        class Mine(Net):
            def configure_gradient_clipping(self, *args, **kwargs):
                super().configure_gradient_clipping(*args, **kwargs)
        L.Trainer(strategy="fsdp", gradient_clip_val=1).fit(Mine())
    """,
    "manual optimization": """
        class Mine(Net):
            def __init__(self):
                super().__init__()
                self.automatic_optimization = False
            def training_step(self, batch):
                self.clip_gradients(self.optimizers(), gradient_clip_val=0.5)
        L.Trainer(strategy="fsdp").fit(Mine())
    """,
}

VALID = {
    "by value": 'L.Trainer(strategy="fsdp", gradient_clip_val=1, gradient_clip_algorithm="value")',
    "zero": 'L.Trainer(strategy="fsdp", gradient_clip_val=0)',
    "none": 'L.Trainer(strategy="fsdp", gradient_clip_val=None, gradient_clip_algorithm="norm")',
    "ddp": 'L.Trainer(strategy="ddp", gradient_clip_val=1)',
    "deepspeed": 'L.Trainer(strategy="deepspeed", gradient_clip_val=1)',
    "fsdp2": """
        from lightning.pytorch.strategies import ModelParallelStrategy
        L.Trainer(strategy=ModelParallelStrategy(), gradient_clip_val=1)
    """,
    "only tested": 'L.Trainer(strategy="fsdp", gradient_clip_val=1).test(Net())\nL.Trainer()',
    "guarded": """
        name = "fsdp"
        L.Trainer(strategy=name, gradient_clip_val=None if "fsdp" in name else 1.0)
    """,
    "popped again": """
        options = {"strategy": FSDPStrategy(), "gradient_clip_val": 1}
        if isinstance(options["strategy"], FSDPStrategy):
            options.pop("gradient_clip_val")
        L.Trainer(**options)
    """,
    "dead code": 'if False:\n    L.Trainer(strategy="fsdp", gradient_clip_val=1)\nL.Trainer()',
    "its own clipping": """
        class Mine(Net):
            def configure_gradient_clipping(self, optimizer, gradient_clip_val, _):
                self.trainer.model.clip_grad_norm_(gradient_clip_val)
        L.Trainer(strategy="fsdp", gradient_clip_val=1).fit(Mine())
    """,
    "a hook that asks for the strategy": """
        class Mine(Net):
            def configure_gradient_clipping(self, optimizer, gradient_clip_val, _):
                if isinstance(self.trainer.strategy, FSDPStrategy):
                    return self.trainer.model.clip_grad_norm_(gradient_clip_val)
                self.clip_gradients(optimizer, gradient_clip_val)
        L.Trainer(strategy="fsdp", gradient_clip_val=1).fit(Mine())
    """,
    "its own plugin": """
        class Plugin(L.pytorch.plugins.FSDPPrecision):
            def clip_grad_by_norm(self, *args): ...
        L.Trainer(strategy="fsdp", gradient_clip_val=1, plugins=[Plugin("32-true")])
    """,
    "turned off afterwards": """
        trainer = L.Trainer(strategy="fsdp", gradient_clip_val=1)
        trainer.gradient_clip_val = None
        trainer.fit(Net())
    """,
}

UNDECIDED = {
    "environment": 'L.Trainer(strategy=os.environ["STRATEGY"], gradient_clip_val=1)',
    "environment with a default": 'L.Trainer(strategy=os.getenv("S", "fsdp"), gradient_clip_val=1)',
    "correlated conditions": """
        big = os.path.getsize("data") > 1
        strategy, clip = "ddp", 1.0
        if big:
            strategy = "fsdp"
        if big:
            clip = None
        L.Trainer(strategy=strategy, gradient_clip_val=clip)
    """,
    "an early return": """
        def add_clipping(options):
            if os.getenv("NO_CLIP"):
                return
            options["gradient_clip_val"] = 1
        options = {"strategy": "fsdp"}
        add_clipping(options)
        L.Trainer(**options)
    """,
    "unknown keywords": """
        import settings_server
        L.Trainer(strategy="fsdp", gradient_clip_val=1, **settings_server.fetch())
    """,
    "changed by code that we cannot see": """
        from company.tools import apply_overrides
        options = {"strategy": "fsdp", "gradient_clip_val": 1}
        apply_overrides(options)
        L.Trainer(**options)
    """,
    "changed in a loop": """
        options = {"strategy": "fsdp", "gradient_clip_val": 1}
        for line in open("overrides.txt"):
            options[line.split()[0]] = None
        L.Trainer(**options)
    """,
    "a required flag": """
        parser = argparse.ArgumentParser()
        parser.add_argument("--strategy", required=True)
        L.Trainer(strategy=parser.parse_args().strategy, gradient_clip_val=1)
    """,
    "a decorator supplies the arguments": """
        import click
        @click.command()
        @click.option("--strategy", default="ddp")
        def main(strategy="fsdp"):
            L.Trainer(strategy=strategy, gradient_clip_val=1)
        main()
    """,
    "a strategy that overrides its precision plugin": """
        class Mine(FSDPStrategy):
            @property
            def precision_plugin(self): ...
        L.Trainer(strategy=Mine(), gradient_clip_val=1)
    """,
}


@pytest.mark.parametrize("code", CAUGHT.values(), ids=CAUGHT)
def test_the_problem_is_found(check, code):
    assert found(check({"train.py": script(code)})) == FAULT


@pytest.mark.parametrize("code", VALID.values(), ids=VALID)
def test_valid_code_passes(check, code):
    report = check({"train.py": script(code)})
    assert found(report) == []
    assert "fsdp-norm-clipping" not in undecided(report)


@pytest.mark.parametrize("code", UNDECIDED.values(), ids=UNDECIDED)
def test_a_value_known_only_at_run_time_is_undecided(check, code):
    report = check({"train.py": script(code)})
    assert found(report) == []
    assert "fsdp-norm-clipping" in undecided(report)
