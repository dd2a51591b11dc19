"""Which fixes are applied, and which are skipped because they could harm a job."""

import json

import pytest
from support import found, write

from zdoctor.api.checker import Checker, CheckOptions
from zdoctor.api.fix import fix

BATCH = {
    "train_batch_size": 32,
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
}
PLAIN = "import deepspeed\ndeepspeed.initialize(model=m, optimizer=o, config='ds.json')\n"
LIGHTNING = """
    import lightning as L
    L.Trainer(strategy=L.pytorch.strategies.DeepSpeedStrategy(config="ds.json"), {}).fit(model)
"""


def reasons(result):
    return [each.reason for each in result.unmended]


def test_a_shared_file_is_not_fixed_for_one_job_at_the_cost_of_another(apply_fixes):
    launches = {f"{n}.sh": f"deepspeed --num_gpus {n} train.py\n" for n in (2, 4)}
    result = apply_fixes({"ds.json": BATCH, "train.py": PLAIN, **launches})
    assert (result.fixed, found(result)) == ([], ["error batch-arithmetic"])
    assert reasons(result) == [
        "the job at 4.sh:1 uses the same file, and the fix would change that job too"
    ]
    assert len(apply_fixes({}, "2.sh").fixed) == 1


def test_a_key_that_lightning_rejects_is_kept_for_a_plain_loop_that_needs_it(apply_fixes):
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    files = {"ds.json": config, "fit.py": LIGHTNING.format("accumulate_grad_batches=2")}
    assert "loop.py uses the same file" in reasons(apply_fixes({**files, "loop.py": PLAIN}))[0]
    assert found(apply_fixes({}, "fit.py", unsafe=False)) == []


@pytest.mark.parametrize(
    ("other", "reason"), [("", "uses the same file"), ("accumulate_grad_batches=8", "--unsafe")]
)
def test_a_fix_is_safe_only_if_it_is_safe_for_every_job(other, reason, apply_fixes):
    jobs = {"a.py": LIGHTNING.format("accumulate_grad_batches=2"), "b.py": LIGHTNING.format(other)}
    result = apply_fixes({"ds.json": {"gradient_accumulation_steps": 2}, **jobs}, unsafe=False)
    assert result.fixed == []
    assert reason in reasons(result)[0]


def test_a_fix_that_every_job_asks_for_is_made_once(apply_fixes):
    files = {"ds.json": {**BATCH, "zero_optimization": {"stge": 2}}, "a.py": PLAIN, "b.py": PLAIN}
    assert len(apply_fixes(files, unsafe=False).fixed) == 1


@pytest.mark.parametrize("select", [[], ["unknown-key"]])
def test_a_fix_that_would_add_an_error_is_skipped(select, apply_fixes):
    result = apply_fixes({"ds.json": {**BATCH, "zero_optimisation": {"stage": 7}}}, select=select)
    assert (result.fixed, reasons(result)) == (
        [],
        ["the fix would lead to a new error: invalid-value"],
    )


def test_a_problem_that_a_fix_uncovers_is_fixed_too(apply_fixes, tmp_path):
    result = apply_fixes(
        {"ds.json": {**BATCH, "zero_optimisation": {"stge": 2, "overlap_com": True}}}
    )
    zero = json.loads((tmp_path / "ds.json").read_text())["zero_optimization"]
    assert (len(result.fixed), zero) == (3, {"stage": 2, "overlap_comm": True})


def test_a_safe_fix_does_not_shadow_a_misspelled_key(apply_fixes):
    config = {"train_batch_size": "auto", "zero_optimisation": {"stage": 3}}
    recipe = "output_dir: o\nlearning_rate: 0.1\ndeepspeed: ds.json\n"
    assert apply_fixes({"ds.json": config, "sft.yaml": recipe}, unsafe=False).fixed == []
    assert [each.rule for each in apply_fixes({}).fixed] == ["unknown-key"]


def test_a_repaired_file_is_then_checked_and_its_comments_need_the_unsafe_flag(
    apply_fixes, tmp_path
):
    files = {
        "ds.json": '{"zero_optimization": {"stge": 2,} // ours\n}',
        "fit.py": LIGHTNING.format(""),
    }
    assert found(apply_fixes(files, unsafe=False)) == ["error unparsable-file"]
    assert (tmp_path / "ds.json").read_text() == '{"zero_optimization": {"stge": 2} // ours\n}'
    assert found(apply_fixes({})) == []
    assert (tmp_path / "ds.json").read_text() == '{"zero_optimization": {"stage": 2}\n}'


def test_a_key_that_the_script_or_an_interpolation_reads_stays(apply_fixes):
    code = "import json\nconfig = json.load(open('ds.json'))\nprint(config['sparse_gradients'])\n"
    result = apply_fixes(
        {"ds.json": {**BATCH, "sparse_gradients": False}, "train.py": code + PLAIN}
    )
    assert reasons(result) == [
        "the script reads sparse_gradients, which the fix would move or remove"
    ]
    config = "trainer:\n  max_epoch: 3\nmodel:\n  epochs: ${trainer.max_epoch}\n"
    assert reasons(apply_fixes({"fit.yaml": config}, "fit.yaml")) == [
        "a ${...} interpolation reads max_epoch, which the fix would move or remove"
    ]


@pytest.mark.parametrize(
    "config",
    [
        {"fp16": {"enabled": False, "max_loss_scale": 1}},
        {"zero_optimization": {"stage": 2, "offload_optimizer_device": "cpu"}},
        {"zero_optimization": {"stage": 3, "stage2_max_live_parameters": 1}},
        {"zero_optimization": {"stage": 2, "stge": 3}},
        {"zero_optimization": {"stage": 2, "reduce_bucket_size": 0.5}},
        {"amp": {"enabled": True}},
    ],
)
def test_no_fix_is_applied_where_it_would_be_a_guess(config, apply_fixes):
    result = apply_fixes({"ds.json": {**BATCH, **config}})
    assert (result.fixed, len(found(result))) == ([], 1)


def test_a_key_is_kept_for_a_version_that_accepts_it(apply_fixes):
    files = {"ds.json": {**BATCH, "sparse_gradients": False}}
    assert apply_fixes(files, target=["deepspeed==0.16.0"]).fixed == []


def test_the_number_of_checks_does_not_grow_with_the_number_of_files(tmp_path, monkeypatch):
    kinds = {
        "fixed": {**BATCH, "zero_optimization": {"stge": 2}},
        "followed-up": {**BATCH, "zero_optimisation": {"stge": 2}},
        "skipped": {**BATCH, "zero_optimization": {"stge": 7}},
    }
    checks, run = [], Checker.run
    monkeypatch.setattr(Checker, "run", lambda *given: checks.append(1) or run(*given))
    monkeypatch.chdir(tmp_path)
    counts = []
    for copies in (1, 8):
        write(tmp_path, {f"{name}-{n}.json": kinds[name] for name in kinds for n in range(copies)})
        checks.clear()
        result = fix(["."], CheckOptions(), write=False, unsafe=True)
        assert (len(result.fixed), len(result.not_fixed)) == (3 * copies, copies)
        counts.append(len(checks))
    assert counts[0] == counts[1]


def test_a_fix_does_not_uncover_a_placeholder(apply_fixes):
    code = """
        import lightning as L, torch
        class Net(L.LightningModule):
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters(), lr=0)
        L.Trainer(strategy=L.pytorch.strategies.DeepSpeedStrategy(config="ds.json")).fit(Net())
    """
    config = {"optimizer": {"type": "AdamW", "params": {"lr": 3e-4}}}
    result = apply_fixes({"ds.json": config, "fit.py": code})
    assert (result.fixed, reasons(result)) == ([], ["after the fix, the learning rate would be 0"])
