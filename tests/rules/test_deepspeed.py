"""The rules for DeepSpeed's settings: under Lightning, `deepspeed.initialize`, or alone."""

import pytest
from support import found, script, undecided

from zdoctor.frontends import versions

ZERO = {"zero_optimization": {"stage": 2}}
OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
ADAMW = "AdamW(self.parameters(), lr=0.01)"
SCHEDULED = f"[(o := {ADAMW})], [StepLR(o, 1)]"
MICRO, STEPS = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


def lightning(config=None, returns=ADAMW, trainer="", strategy=""):
    given = "" if config is None else f"config={config!r},"
    code = f"""
        class Mine(Net):
            def configure_optimizers(self):
                return {returns}
        L.Trainer(strategy=DeepSpeedStrategy({given} {strategy}), {trainer}).fit(Mine())
    """
    return {"train.py": script(code)}


def optimizer(**params):
    return {"optimizer": {"type": "AdamW", "params": params}}


def scheduler(name, **params):
    return {"scheduler": {"type": name, "params": params}}


def test_stage_2_with_16_mixed_gets_a_note_and_no_error(check):
    report = check(lightning(strategy="stage=2", trainer='precision="16-mixed", devices=8'))
    assert [(f.severity, f.rule) for f in report.findings] == [
        ("note", "deepspeed-16-mixed-casts-model")
    ]
    report.assert_ok(fail_on="warning")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (lightning(trainer="gradient_clip_algorithm='value'"), "error deepspeed-value-clipping"),
        (lightning(trainer="gradient_clip_val=1.0"), None),
        # Which optimizer is built.
        (lightning(optimizer(lr=1e-5)), "error config-optimizer-overrides-module"),
        (lightning(optimizer()), "error config-optimizer-overrides-module"),
        (lightning(optimizer(lr=0.01), SCHEDULED), "error config-optimizer-overrides-module"),
        (
            lightning(optimizer(lr=0.01), "AdamW(self.parameters(), 0.01, weight_decay=0.1)"),
            "warning config-optimizer-overrides-module",
        ),
        (lightning(optimizer(lr=0.01)), None),
        (lightning(optimizer(lr=1e-5), "None"), None),
        # Which learning rate is used.
        (
            lightning(scheduler("WarmupLR", warmup_max_lr=3e-5)),
            "error config-scheduler-overrides-lr",
        ),
        (
            lightning(scheduler("WarmupDecayLR", total_num_steps=9)),
            "error config-scheduler-overrides-lr",
        ),
        (
            lightning(scheduler("OneCycle", cycle_min_lr=0, cycle_max_lr=1)),
            "error config-scheduler-overrides-lr",
        ),
        (lightning(scheduler("WarmupLR", warmup_max_lr=0.01)), None),
        (lightning(scheduler("WarmupLR")), None),
        (lightning(scheduler("WarmupCosineLR", total_num_steps=9)), None),
        (
            lightning(scheduler("WarmupLR", warmup_max_lr=3e-5), SCHEDULED),
            "warning config-scheduler-unused",
        ),
        # The number of optimizers and schedulers.
        (lightning(returns=f"{ADAMW}, {ADAMW}"), "error deepspeed-multiple-optimizers"),
        (lightning(returns=f"[{ADAMW}, {ADAMW}], []"), "error deepspeed-multiple-optimizers"),
        (
            lightning(returns=f"[{{'optimizer': {ADAMW}}} for _ in range(2)]"),
            "error deepspeed-multiple-optimizers",
        ),
        (
            lightning(returns=f"[(o := {ADAMW})], [StepLR(o, 1), StepLR(o, 2)]"),
            "error deepspeed-multiple-optimizers",
        ),
        (lightning(returns=SCHEDULED), None),
        (lightning(returns=f"{{'optimizer': (o := {ADAMW}), 'lr_scheduler': StepLR(o)}}"), None),
        # Offload.
        (lightning(OFFLOAD), "error offload-torch-optimizer"),
        (lightning(OFFLOAD, "FusedAdam(self.parameters())"), "error offload-torch-optimizer"),
        (
            lightning(
                OFFLOAD, f"{ADAMW} if os.getenv('A') else torch.optim.SGD(self.parameters())"
            ),
            "error offload-torch-optimizer",
        ),
        (
            lightning({"zero_optimization": {"stage": 2, "cpu_offload": True}}),
            "error offload-torch-optimizer",
        ),
        (lightning(strategy="offload_optimizer=True"), "error offload-torch-optimizer"),
        (lightning(strategy="stage=3, offload_parameters=True"), None),
        (lightning(OFFLOAD, "DeepSpeedCPUAdam(self.parameters())"), None),
        (lightning({**OFFLOAD, "zero_force_ds_cpu_optimizer": False}), None),
        (lightning({**OFFLOAD, **optimizer(lr=0.01)}), None),
        (
            lightning({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "none"}}}),
            None,
        ),
        (
            lightning(
                OFFLOAD,
                "DeepSpeedCPUAdam(self.parameters()) if 'offload_optimizer' in "
                f"self.trainer.strategy.config['zero_optimization'] else {ADAMW}",
            ),
            None,
        ),
        # Strategy arguments together with a config.
        (lightning(ZERO, strategy="stage=3"), "error strategy-arguments-ignored"),
        (lightning({}, strategy="stage=2"), "error strategy-arguments-ignored"),
        (lightning(ZERO, strategy="offload_optimizer=True"), "error strategy-arguments-ignored"),
        (lightning(ZERO, strategy="reduce_bucket_size=5"), "warning strategy-arguments-ignored"),
        (
            lightning({"fp16": {"enabled": False}}, strategy="hysteresis=9"),
            "warning strategy-arguments-ignored",
        ),
        (lightning(ZERO, strategy="stage=2, pin_memory=False, load_full_weights=True"), None),
        (lightning(ZERO, strategy="initial_scale_power=12"), None),
        # Batches.
        (lightning({STEPS: 1}), "error accumulation-in-config"),
        (lightning({STEPS: "auto"}), "error accumulation-in-config"),
        (lightning({"train_batch_size": 64}, trainer="devices=8"), "error batch-arithmetic"),
        (lightning({"train_batch_size": 64}, trainer="devices=8, accumulate_grad_batches=2"), None),
        (lightning({"train_batch_size": 64}, trainer="devices=8, num_nodes=2"), None),
        (lightning({"train_batch_size": 64, MICRO: 32}, trainer="devices=[0, 1]"), None),
        (lightning({MICRO: "auto"}), "error invalid-value"),
        # Precision.
        (lightning({"bf16": {"enabled": True}}, trainer="precision=16"), "error fp16-with-bf16"),
        (lightning({**ZERO, "bf16": {"enabled": False}}, trainer="precision=16"), None),
        (
            lightning(strategy="loss_scale=2**32", trainer="precision='16-mixed'"),
            "warning loss-scale-skips-steps",
        ),
        (lightning(strategy="initial_scale_power=32", trainer="precision='bf16-mixed'"), None),
        # Argument names.
        (lightning(trainer="gradient_clip_value=1"), "error unknown-key"),
        (lightning(strategy="ofload_optimizer=True"), "error unknown-key"),
        (lightning(trainer="gpus=8"), "error removed-key"),
    ],
)
def test_under_lightning(check, files, expected):
    assert found(check(files)) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"zero_optimisation": {"stage": 3}', "error unknown-key"),
        ('"zero_optimization": {"stage": 3, "overlap_com": true}', "error unknown-key"),
        (
            '"zero_optimization": {"stage": 3, "offload_param": {"devise": "cpu"}}',
            "error unknown-key",
        ),
        ('"offload_optimizer": {"device": "cpu"}', "error unknown-key"),
        ('"optimizer": {"type": "Adam", "lr": 1}', "error unknown-key"),
        ('"optimizer": {"type": "Adam", "params": {"weight_deacy": 1}}', "error unknown-key"),
        ('"bf16": {"enabled": true, "loss_scale": 0}', "error unknown-key"),
        ('"steps_per_prnt": 1', "warning unknown-key"),
        ('"my_own_setting": 1', "warning unknown-key"),
        ('"fp16": {"enabled": true}, "bfloat16": {"enabled": "true"}', "error fp16-with-bf16"),
        ('"fp16": {"enabled": true, "initial_scale_power": 32}', "warning loss-scale-skips-steps"),
        (f'"{MICRO}": 4', "error duplicate-key"),
        ('"bf16": true', "error invalid-value"),
        ('"zero_optimization": 2', "error invalid-value"),
        ('"train_batch_size": "64"', "error invalid-value"),
        ('"train_batch_size": 30', "error batch-arithmetic"),
        ('"amp": {"enabled": false}', "error removed-key"),
        # These look wrong but work.
        (
            '"_comment": "x", // note\n "zero_optimization": {"stage": 1, "sub_group_size": 5e8,},',
            None,
        ),
        ('"zero_optimization": {"stage": "3"}, "fp16": {"enabled": "false"}', None),
        ('"zero_optimization": true', None),
        ('"zero_optimization": {"stage": 2, "stage3_max_live_parameters": "auto"}', None),
        ('"fp16": {"enabled": false, "initial_scale_power": 32}, "bf16": {"enabled": true}', None),
        ('"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}', None),
        ('"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}', None),
        (f'"train_batch_size": "auto", "{STEPS}": "auto"', None),
        ('"train_batch_size": 64', None),
    ],
)
def test_a_config_alone(check, text, expected):
    report = check({"ds.json": f'{{"{MICRO}": 4, {text}}}'})
    assert found(report) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("config", "fix"),
    [
        ({"gradient_cliping": 1}, "did you mean gradient_clipping?"),
        ({"FP16": {"enabled": True}}, "did you mean fp16?"),
        ({"stage": 3, "zero_optimization": {}}, "move it into zero_optimization."),
        ({"zero_optimization": {"stage": 1, "gradient_clipping": 1}}, "move it to the top level."),
        ({"train_batch_size": 64, STEPS: 2}, f"set {STEPS} to 4 to keep a batch of 64, or set"),
    ],
)
def test_the_fix_names_the_right_key(check, config, fix):
    [finding] = check({"ds.json": {MICRO: 4, **config}}, gpus=4).findings
    assert finding.fix.startswith(fix)


def test_batch_arithmetic_says_what_it_needs(check):
    files = {"ds.json": {"train_batch_size": 64, MICRO: 4, STEPS: 2}}
    assert check(files).undecided == [("batch-arithmetic", "the number of GPUs: pass --gpus")]
    assert (found(check(files, gpus=8)), check(files, gpus=8).undecided) == ([], [])
    assert found(check(files, gpus=4)) == ["error batch-arithmetic"]
    files["ds.json"]["tensor_parallel"] = {"autotp_size": 2}
    assert (found(check(files, gpus=16)), undecided(check(files))) == ([], {"batch-arithmetic"})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("model=Net()", ["error batch-arithmetic"]),
        ("model=Net(), mpu=object()", []),
        ("model=deepspeed.pipe.PipelineModule([])", []),
    ],
)
def test_model_parallel_ranks_do_not_count_towards_the_batch(check, arguments, expected):
    code = script(f"import deepspeed\ndeepspeed.initialize({arguments}, config='ds.json')")
    config = {"train_batch_size": 8, MICRO: 4, STEPS: 1}
    assert found(check({"train.py": code, "ds.json": config}, gpus=4)) == expected


def test_a_removed_key_depends_on_the_version(check, monkeypatch):
    files = {"ds.json": {**ZERO, "nebula": {}}}
    [finding] = check(files).findings
    assert (finding.severity, finding.since) == ("error", "deepspeed 0.19.7")
    assert found(check(files, target="deepspeed==0.16.9")) == []

    monkeypatch.setitem(versions._DISTRIBUTIONS, "deepspeed", ["not-installed"])
    assumed = check(files)
    assert (found(assumed), assumed.releases["deepspeed"].source) == (
        ["warning removed-key"],
        "assumed",
    )
    pinned = check({**files, "requirements.txt": "not_installed==0.15.1  # old"})
    assert (found(pinned), pinned.releases["deepspeed"]) == ([], ("0.15.1", "requirements"))
