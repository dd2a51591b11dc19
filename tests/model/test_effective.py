"""`--effective`: the value that takes effect, where it was set, and what it overrode."""

import json

import jsonschema
import pytest
from setups import AUTO, MICRO, TORCHRUN, accelerate, lightning, plain, program, trainer, zero
from support import ROOT, run, write

import zdoctor
from zdoctor.rules.registry import RULES

CONFIG = {
    **zero(3),
    "gradient_clipping": 0.5,
    "optimizer": {"type": "Lamb", "params": {"lr": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.2}},
}
OVERRIDDEN = {
    **lightning(
        "strategy=DeepSpeedStrategy(stage=1, config='ds.json'), devices=4, num_nodes=2, "
        "accumulate_grad_batches=3, gradient_clip_val=2.0, precision='bf16-mixed'"
    ),
    "ds.json": CONFIG,
}


def values(report):
    [job] = report.effective
    return {name: getattr(value, "value", None) for name, value in job.values.items()}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (OVERRIDDEN, [8, 4, 3, 96, "bf16", "Lamb", 0.2, "WarmupLR", "norm 0.5", "ZeRO-3"]),
        (lightning("devices=2"), [2, 4, 1, 8, "fp32", "AdamW", 0.01, "none", "off", "none (DDP)"]),
        (
            trainer(AUTO, "gradient_accumulation_steps=2"),
            [2, 8, 2, 32, "fp32", "adamw_torch_fused", 5e-5, "linear", "norm 1", "ZeRO-2"],
        ),
        (
            accelerate("FSDP", {"mixed_precision": "bf16"}),
            [2, 4, 1, 8, "bf16", "AdamW", 1e-3, None, "off", "FSDP1, FULL_SHARD"],
        ),
        (
            {"ds.json": {"train_batch_size": 64, MICRO: 4}},
            [None, 4, None, 64, None, None, None, None, None, "ZeRO-0"],
        ),
    ],
)
def test_each_framework_has_its_own_precedence(check, files, expected):
    assert list(values(check(files, effective=True)).values())[:10] == expected


def test_the_accumulation_is_worked_out_as_deepspeed_does(check):
    files = plain({"train_batch_size": 64}, "AdamW(net.parameters())")
    assert values(check(files, gpus=2, effective=True))["accumulation"] == 8


def test_the_default_clipping_depends_on_the_version(check):
    report = check(
        plain(CONFIG | {"gradient_clipping": None}), target="deepspeed==0.19.2", effective=True
    )
    assert values(report)["clipping"] == "off"


def test_a_later_layer_names_what_it_overrode(check):
    files = {
        "a.yaml": "trainer: {precision: 32-true}",
        "b.yaml": "trainer: {precision: 16-mixed}",
        "run.sh": "python cli.py fit -c a.yaml -c b.yaml --trainer.precision bf16-true",
        "cli.py": "from lightning.pytorch.cli import LightningCLI\nLightningCLI()",
    }
    precision = check(files, effective=True).effective[0].values["precision"]
    assert [(each.value, each.at.path) for each in (precision, *precision.lost)] == [
        ("bf16-true", "run.sh"),
        ("16-mixed", "b.yaml"),
        ("32-true", "a.yaml"),
    ]


def test_both_formats_show_the_source_and_what_it_overrides(tmp_path):
    write(tmp_path, OVERRIDDEN)
    text = run("check", ".", "--effective", cwd=tmp_path).stdout
    [line] = [
        " ".join(line.split()) for line in text.splitlines() if line.startswith("  learning rate")
    ]
    assert (
        line
        == "learning rate 0.2 ds.json:15; overrides 0.1 at ds.json:9; overrides 0.01 at train.py:17"
    )
    document = json.loads(run("check", ".", "--effective", "--format=json", cwd=tmp_path).stdout)
    jsonschema.validate(document, json.loads((ROOT / "reports" / "check.schema.json").read_text()))
    sharding = document["effective"][0]["settings"]["sharding"]
    assert (sharding["path"], sharding["line"], sharding["overrode"][0]["value"]) == (
        "ds.json",
        3,
        "ZeRO-1",
    )


def test_every_example_of_the_rules_has_its_settings():
    report = zdoctor.check(
        *(ROOT / rule.evidence / "bad" for rule in RULES.values()), effective=True
    )
    assert len(json.loads(report.to_json())["effective"]) > len(RULES) * 0.9
    assert "Absent" not in report.to_text()


LENGTH = ("epochs", "steps", "warmup", "save_interval")
WARMUP = "from transformers import get_linear_schedule_with_warmup as warm_up\n"


def loop(body, start="model = DDP(net)"):
    """Return a torchrun job whose training loop is `body`."""
    setup = f"""
        dist.init_process_group("nccl")
        net = nn.Linear(8, 8)
        rows = torch.ones(64, 8)
        loader = DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows))
        optimizer = AdamW(net.parameters())
        {start}
        def save():
            torch.save(net.state_dict(), "last.pt")
    """
    return {"train.py": WARMUP + program(setup, body), "run.sh": TORCHRUN}


def stepping(*lines):
    """Return an Accelerate job that runs `lines` between its backward pass and its step."""
    files = accelerate("MULTI_GPU")
    added = "".join(f"{line}; " for line in lines)
    return files | {
        "train.py": files["train.py"].replace("optimizer.step", f"{added}optimizer.step")
    }


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pass", "off"),
        ("accelerator.clip_grad_norm_(net.parameters(), 0.5)", "norm 0.5"),
        ("accelerator.clip_grad_norm_(net.parameters(), float(os.environ['CLIP']))", None),
        ("nn.utils.clip_grad_value_(net.parameters(), float(os.environ['CLIP']))", None),
        ("import timm; timm.utils.adaptive_clip_grad(net.parameters())", None),
        ("net.weight.grad.clamp_(-1, 1)", None),
    ],
)
def test_clipping_is_off_only_in_a_loop_that_does_not_clip(line, expected, check):
    assert values(check(stepping(line), effective=True))["clipping"] == expected


def test_a_loop_that_was_not_followed_has_no_defaults(check):
    files = accelerate("MULTI_GPU")
    files["train.py"] = files["train.py"].partition("for inputs")[0] + "import lib; lib.fit(model)"
    shown = values(check(files, effective=True))
    assert [shown[name] for name in ("clipping", "precision", "accumulation")] == [None] * 3


@pytest.mark.parametrize(
    "recipe",
    [
        "precision: bf16-mixed\ntrainer: {devices: 2}",
        "output_dir: out\nper_device_train_batch_size: 2\nlearning_rate: 1.0e-4",
    ],
)
def test_a_recipe_without_its_script_has_no_defaults(recipe, check):
    [job] = check({"recipe.yaml": recipe}, effective=True).effective
    assert [name for name, value in job.values.items() if getattr(value, "at", 1) is None] == []


@pytest.mark.parametrize(
    ("loading", "expected"),
    [("dtype=torch.float32", "fp32"), ("dtype=torch.bfloat16", "bf16 weights"), ("", None)],
)
def test_without_mixed_precision_the_weights_decide(loading, expected, check):
    files = trainer(None)
    files["train.py"] = files["train.py"].replace('"gpt2"', f'"org/not-cached", {loading}')
    assert values(check(files, effective=True))["precision"] == expected


def scheduled(interval):
    return f"""
        def configure_optimizers(self):
            from transformers import get_cosine_schedule_with_warmup as warm_up
            optimizer = AdamW(self.parameters())
            schedule = {{"scheduler": warm_up(optimizer, 30, 900), {interval}}}
            return [optimizer], [schedule]
    """


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (trainer(None), [3, None, "none", "500 steps"]),
        (
            trainer(None, "max_steps=200, warmup_steps=0.1, save_steps=0.25"),
            [None, 200, "20 steps", "50 steps"],
        ),
        (
            trainer(None, "warmup_steps=0.05, save_strategy='epoch'"),
            [3, None, "5% of the steps", "1 epoch"],
        ),
        (
            trainer(None, "warmup_steps=9, lr_scheduler_type='constant', save_strategy='no'"),
            [3, None, "none", "never"],
        ),
        (
            trainer(AUTO | {"scheduler": {"type": "WarmupLR", "params": {}}}, "warmup_steps=9"),
            [3, None, "1000 steps", "500 steps"],
        ),
        (lightning("devices=2"), [1000, None, "none", "1 epoch"]),
        (lightning("max_epochs=-1"), ["no limit", None, "none", "1 epoch"]),
        (
            lightning(
                "max_steps=900, callbacks=ModelCheckpoint(every_n_train_steps=50)",
                scheduled("'interval': 'step'"),
            ),
            [None, 900, "30 steps", "50 steps"],
        ),
        (lightning("max_epochs=5", scheduled("")), [5, None, "30 epochs", "1 epoch"]),
        (
            {
                "train.yaml": "encoder: conformer\noptim: adam\nmax_epoch: 70\naccum_grad: 2\n"
                "scheduler: warmuplr\nscheduler_conf: {warmup_steps: 15000}"
            },
            [70, None, "15000 steps", "1 epoch"],
        ),
    ],
)
def test_a_trainers_length_warm_up_and_save_interval(files, expected, check):
    shown = values(check(files, effective=True))
    assert [shown[name] for name in LENGTH] == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            loop("""
                for epoch in range(1, 10 + 1):
                    for x in loader:
                        model(x).sum().backward()
                        optimizer.step()
                    if epoch % 2 == 0 and dist.get_rank() == 0:
                        save()
            """),
            [10, None, None, "2 epochs", 1],
        ),
        (
            loop("""
                schedule, done = warm_up(optimizer, 20, 300), 0
                for epoch in range(3):
                    for index, x in enumerate(loader):
                        model(x).sum().backward()
                        if (index + 1) % 4 == 0:
                            optimizer.step()
                            schedule.step()
                            done += 1
                        if done % 50 == 0:
                            save()
                        if done >= 300:
                            break
            """),
            [3, 300, "20 steps", "50 steps", 4],
        ),
        (
            loop("""
                done = 0
                while done < 500:
                    for _ in range(8):
                        model(rows).sum().backward()
                    optimizer.step()
                    done += 1
                    if done % 100 == 0:
                        if float(os.environ["LOSS"]) < 1:
                            save()
            """),
            [None, 500, None, None, 8],
        ),
        (
            loop("""
                for index in range(800):
                    model(rows).sum().backward()
                    if index % 4 != 3:
                        continue
                    optimizer.step()
            """),
            [None, None, None, None, None],
        ),
        (
            loop(
                """
                    for index in range(800):
                        with accelerator.accumulate(model):
                            accelerator.backward(model(rows).sum())
                            optimizer.step()
                            schedule.step()
                """,
                "accelerator = Accelerator(gradient_accumulation_steps=4); "
                "model, optimizer, schedule = accelerator.prepare("
                "net, optimizer, warm_up(optimizer, 40, 400))",
            ),
            [None, 200, "20 steps", None, 4],
        ),
        (
            loop(
                """
                    for index in range(800):
                        engine.backward(engine(rows).sum())
                        engine.step()
                        if index % 100 == 0:
                            engine.save_checkpoint("out")
                """,
                "engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, "
                f"config={{'{MICRO}': 4, 'train_batch_size': 16}})",
            ),
            [None, 400, None, "50 steps", 2],
        ),
    ],
)
def test_a_hand_written_loop_is_counted_in_optimizer_steps(files, expected, check):
    shown = values(check(files, effective=True))
    assert [shown[name] for name in (*LENGTH, "accumulation")] == expected


def test_the_trainer_config_has_its_table(check):
    config = """
        zdoctor: 1
        deepspeed: {zero_optimization: {stage: 2}, bf16: {enabled: true}, gradient_clipping: 0.5}
        data: {global_batch: 12, epochs: 2}
        model: {context: 128}
        checkpoint: {every: 10}
    """
    report = check({"run.yaml": config}, gpus=2, effective=True)
    assert list(values(report).values()) == [
        *(2, 3, 2, 12, "bf16", "adamw", 3e-3, "cosine", "norm 0.5", "ZeRO-2"),
        *(2, 30, "3 steps", 128, "10 steps"),
    ]
    assert "overrides" not in report.to_text()


def test_jobs_with_the_same_settings_print_one_table(check):
    report = check(trainer(None), effective=True)
    twice = zdoctor.CheckReport(**vars(report) | {"effective": report.effective * 2})
    assert twice.to_text().count("Effective settings") == 1
