"""`check --fix` and `--diff`: what is mended, what is held back, and how files are written."""

import json
import os
import resource
import shutil
import subprocess
import sys

import jsonschema
import pytest
from support import ROOT, ZDOCTOR, found, run, write

from zdoctor.api.check import CheckOptions
from zdoctor.api.fix import fix
from zdoctor.fixes import disk
from zdoctor.model.errors import UsageError

TYPOS = (
    '\ufeff{\r\n\t// Ours.\r\n\t"train_micro_batch_size_per_gpu": "4",\r\n'
    '\t"gradient_cliping": 0.5, # typo\r\n\t"zero_optimization": {"stge": 2,},\r\n}'
).encode()
SAFE = TYPOS.replace(b'"4"', b"4").replace(b"stge", b"stage")
ALL = SAFE.replace(b"cliping", b"clipping")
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


@pytest.fixture
def mend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def go(files, *paths, gpus=None, target=(), select=(), ignore=(), unsafe=True):
        write(tmp_path, files)
        given = paths or ["."], CheckOptions(gpus, None, target, select, ignore)
        result = fix(*given, write=True, unsafe=unsafe)
        assert fix(*given, write=False, unsafe=unsafe).diff == ""
        return result

    return go


def reasons(result):
    return [each.reason for each in result.unmended]


def test_fix_makes_the_safe_fixes_and_names_the_rest(tmp_path):
    path = tmp_path / "ds.json"
    path.write_bytes(TYPOS)
    plain = run("check", "ds.json", cwd=tmp_path)
    assert "--fix: rename stge to stage." in plain.stdout
    assert "2 findings with a fix under --fix, 1 finding with a fix under --unsafe" in plain.stdout
    assert path.read_bytes() == TYPOS

    safe = run("check", "ds.json", "--fix", cwd=tmp_path)
    assert (safe.returncode, path.read_bytes()) == (1, SAFE)
    assert "ds.json:5: rename stge to stage [unknown-key]" in safe.stdout
    assert "--fix --unsafe-fixes: rename gradient_cliping to gradient_clipping." in safe.stdout

    every = run("check", "ds.json", "--fix", "--unsafe-fixes", "--format", "json", cwd=tmp_path)
    report = json.loads(every.stdout)
    jsonschema.validate(report, json.loads((ROOT / "reports" / "check.schema.json").read_text()))
    assert (every.returncode, path.read_bytes(), report["findings"]) == (0, ALL, [])
    assert [each["autofix"]["safe"] for each in report["fixed"]] == [False]


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-p1", "--binary"]])
def test_diff_writes_nothing_and_its_patch_applies(tool, tmp_path):
    if not shutil.which(tool[0]):
        pytest.skip(f"{tool[0]} is not installed")
    names = ["ds.json", "my configs/é.json", 'odd/a"\x1b.json']
    write(tmp_path, dict.fromkeys(names, TYPOS))
    command = [ZDOCTOR, "check", ".", "--diff", "--unsafe-fixes"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (shown.returncode, b"9 findings would be fixed" in shown.stderr) == (1, True)
    assert b"\x1b" not in shown.stdout + shown.stderr
    assert {(tmp_path / name).read_bytes() for name in names} == {TYPOS}
    subprocess.run(tool, input=shown.stdout, cwd=tmp_path, check=True, capture_output=True)
    assert {(tmp_path / name).read_bytes() for name in names} == {ALL}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--fix", "--diff"], "not allowed with"),
        (["--unsafe-fixes"], "needs --fix or --diff"),
        (["--diff", "--format", "sarif"], "cannot hold"),
        (["--fix", "--output", "ds.json"], "would overwrite"),
        (["--diff", "--output", "ds.json"], "would overwrite"),
    ],
)
def test_bad_usage_changes_nothing(flags, cause, tmp_path):
    write(tmp_path, {"ds.json": TYPOS})
    result = run("check", ".", *flags, cwd=tmp_path)
    assert (result.returncode, (tmp_path / "ds.json").read_bytes()) == (2, TYPOS)
    assert cause in result.stderr


def test_a_plain_check_does_not_load_the_editors(tmp_path):
    write(tmp_path, {"ds.json": TYPOS})
    command = [sys.executable, "-X", "importtime", "-m", "zdoctor", "check", "."]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert ("zdoctor.rules.builtin.keys" in imports, "zdoctor.fixes" in imports) == (True, False)


def test_a_link_stays_a_link_and_the_mode_is_kept(mend, tmp_path):
    write(tmp_path, {"real/ds.json": TYPOS})
    real = tmp_path / "real" / "ds.json"
    real.chmod(0o640)
    (tmp_path / "link.json").symlink_to("real/ds.json")
    assert found(mend({})) == []
    assert (tmp_path / "link.json").is_symlink()
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (ALL, 0o640)
    assert os.listdir(real.parent) == ["ds.json"]


@pytest.mark.parametrize("obstacle", ["is read-only", "has a second hard link"])
def test_a_file_that_cannot_be_replaced_is_named(obstacle, tmp_path):
    write(tmp_path, {"ds.json": TYPOS, "other.json": TYPOS})
    if obstacle == "is read-only":
        (tmp_path / "ds.json").chmod(0o444)
    else:
        os.link(tmp_path / "ds.json", tmp_path / "copy.txt")
    result = run("check", ".", "--fix", cwd=tmp_path)
    assert (result.returncode, f"ds.json {obstacle}" in result.stdout) == (1, True)
    assert [(tmp_path / name).read_bytes() for name in ("ds.json", "other.json")] == [TYPOS, SAFE]


def test_a_file_that_changes_meanwhile_is_not_overwritten(mend, tmp_path, monkeypatch):
    real = disk.write

    def after_an_editor(changes):
        (tmp_path / "b.json").write_text("{}")
        real(changes)

    monkeypatch.setattr(disk, "write", after_an_editor)
    with pytest.raises(UsageError, match=r"b\.json changed while it was checked"):
        mend({"a.json": TYPOS, "b.json": TYPOS})
    left = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert left == {"a.json": TYPOS, "b.json": b"{}"}


def test_a_full_disk_leaves_the_file_whole(tmp_path):
    write(tmp_path, {"ds.json": TYPOS})
    result = subprocess.run(
        [ZDOCTOR, "check", ".", "--fix"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20)),
    )
    assert (result.returncode, "cannot write ds.json" in result.stderr) == (2, True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"ds.json": TYPOS}


def test_what_is_silenced_or_left_out_is_not_fixed(mend, tmp_path):
    text = TYPOS.replace(b"# typo", b"# zdoctor: ignore[unknown-key]")
    mend({"ds.json": text}, ignore=["invalid-value"])
    assert (tmp_path / "ds.json").read_bytes() == text.replace(b"stge", b"stage")


def test_a_shared_file_is_not_mended_for_one_job_at_the_cost_of_another(mend):
    launches = {f"{n}.sh": f"deepspeed --num_gpus {n} train.py\n" for n in (2, 4)}
    result = mend({"ds.json": BATCH, "train.py": PLAIN, **launches})
    assert (result.mended, found(result)) == ([], ["error batch-arithmetic"])
    assert reasons(result) == ["the job at 4.sh:1 uses the same file, and would change"]
    assert len(mend({}, "2.sh").mended) == 1


def test_a_key_that_lightning_refuses_stays_for_the_loop_that_needs_it(mend):
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2}
    files = {"ds.json": config, "fit.py": LIGHTNING.format("accumulate_grad_batches=2")}
    assert "loop.py uses the same file" in reasons(mend({**files, "loop.py": PLAIN}))[0]
    assert found(mend({}, "fit.py", unsafe=False)) == []


@pytest.mark.parametrize(
    ("other", "reason"), [("", "uses the same file"), ("accumulate_grad_batches=8", "--unsafe")]
)
def test_a_fix_is_safe_only_if_it_is_so_for_every_job(other, reason, mend):
    jobs = {"a.py": LIGHTNING.format("accumulate_grad_batches=2"), "b.py": LIGHTNING.format(other)}
    result = mend({"ds.json": {"gradient_accumulation_steps": 2}, **jobs}, unsafe=False)
    assert result.mended == []
    assert reason in reasons(result)[0]


def test_a_fix_that_every_job_asks_for_is_made_once(mend):
    files = {"ds.json": {**BATCH, "zero_optimization": {"stge": 2}}, "a.py": PLAIN, "b.py": PLAIN}
    assert len(mend(files, unsafe=False).mended) == 1


@pytest.mark.parametrize("select", [[], ["unknown-key"]])
def test_a_fix_that_would_add_an_error_is_held_back(select, mend):
    result = mend({"ds.json": {**BATCH, "zero_optimisation": {"stage": 7}}}, select=select)
    assert (result.mended, reasons(result)) == ([], ["it would bring up the error invalid-value"])


def test_a_fault_that_a_fix_uncovers_is_mended_with_it(mend, tmp_path):
    result = mend({"ds.json": {**BATCH, "zero_optimisation": {"stge": 2, "overlap_com": True}}})
    zero = json.loads((tmp_path / "ds.json").read_text())["zero_optimization"]
    assert (len(result.mended), zero) == (3, {"stage": 2, "overlap_comm": True})


def test_a_safe_fix_does_not_shadow_a_misspelled_key(mend):
    config = {"train_batch_size": "auto", "zero_optimisation": {"stage": 3}}
    recipe = "output_dir: o\nlearning_rate: 0.1\ndeepspeed: ds.json\n"
    assert mend({"ds.json": config, "sft.yaml": recipe}, unsafe=False).mended == []
    assert [each.rule for each in mend({}).mended] == ["unknown-key"]


def test_a_repaired_file_is_then_checked_and_its_comments_need_the_unsafe_flag(mend, tmp_path):
    files = {
        "ds.json": '{"zero_optimization": {"stge": 2,} // ours\n}',
        "fit.py": LIGHTNING.format(""),
    }
    assert found(mend(files, unsafe=False)) == ["error unparsable-file"]
    assert (tmp_path / "ds.json").read_text() == '{"zero_optimization": {"stge": 2} // ours\n}'
    assert found(mend({})) == []
    assert (tmp_path / "ds.json").read_text() == '{"zero_optimization": {"stage": 2}\n}'


def test_a_key_that_the_script_or_an_interpolation_reads_stays(mend):
    code = "import json\nconfig = json.load(open('ds.json'))\nprint(config['sparse_gradients'])\n"
    result = mend({"ds.json": {**BATCH, "sparse_gradients": False}, "train.py": code + PLAIN})
    assert reasons(result) == ["the script looks up sparse_gradients"]
    config = "trainer:\n  max_epoch: 3\nmodel:\n  epochs: ${trainer.max_epoch}\n"
    assert reasons(mend({"fit.yaml": config}, "fit.yaml")) == ["a ${...} refers to max_epoch"]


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
def test_a_guess_is_no_fix(config, mend):
    result = mend({"ds.json": {**BATCH, **config}})
    assert (result.mended, len(found(result))) == ([], 1)


def test_a_key_is_kept_for_the_release_that_has_it(mend):
    files = {"ds.json": {**BATCH, "sparse_gradients": False}}
    assert mend(files, target=["deepspeed==0.16.0"]).mended == []


RECIPE = "output_dir: out\nlearning_rate: 0.1\n"
LAUNCH = "distributed_type: DEEPSPEED\nnum_processes: 2\n"
CHECKPOINT = "trainer:\n  max_epochs: 1\n  callbacks:\n  - class_path: ModelCheckpoint\n"
# For each consumer: the text, and what it becomes.
MENDED = {
    "deepspeed.json": (
        '{"train_batch_size": "4", "stage": 2, "bf16": true, "communication_data_type": "bfloat16",'
        ' "zero_optimization": {"reduce_bucket_size": "5e8", "offload_optimizer": "cpu"}}',
        '{"train_batch_size": 4, "bf16": {"enabled": true}, "communication_data_type": "bf16",'
        ' "zero_optimization": {"reduce_bucket_size": 500000000, "offload_optimizer": '
        '{"device": "cpu"}, "stage": 2}}',
    ),
    "recipe.yaml": (
        f"{RECIPE}evaluation_strategy: 'no'\nwarmup_ratio: 0.1\ngroup_by_length: true\n"
        "split_batches: true\nweight_decy: 0.1\nsave_safetensors: true\n",
        f"{RECIPE}eval_strategy: 'no'\nwarmup_steps: 0.1\ntrain_sampling_strategy: group_by_length"
        "\nweight_decay: 0.1\naccelerator_config:\n  split_batches: true\n",
    ),
    "accelerate.yaml": (
        "distributed_type: deepspeed\nnum_process: 2\nmixed_precision: no\nzero_stage: 3\n",
        f'{LAUNCH}mixed_precision: "no"\ndeepspeed_config:\n  zero_stage: 3\n',
    ),
    "lightning.yaml": (
        f"{CHECKPOINT}    save_last: true  # mine\n  precision: bf16_mixed\n  auto_lr_find: false\n"
        "  replace_sampler_ddp: false\ntrainer.max_step: 3\n",
        f"{CHECKPOINT}    init_args:\n      save_last: true  # mine\n  precision: bf16-mixed\n"
        "  use_distributed_sampler: false\ntrainer.max_steps: 3\n",
    ),
}
LOADERS = """
    import accelerate.commands.config.config_args as accelerate
    from deepspeed.runtime.config import DeepSpeedConfig
    from lightning.pytorch.cli import LightningCLI
    from toy import Toy
    from transformers import HfArgumentParser, TrainingArguments

    def lightning(path):
        return LightningCLI(Toy, args=["--config", path], run=False).trainer.max_steps

    def transformers(path):
        return HfArgumentParser(TrainingArguments).parse_yaml_file(path)[0].warmup_steps

    for path, load in {
        "deepspeed.json": lambda path: int(DeepSpeedConfig(path).zero_optimization_stage),
        "recipe.yaml": transformers,
        "accelerate.yaml": lambda path: accelerate.load_config_from_file(path).deepspeed_config,
        "lightning.yaml": lightning,
    }.items():
        try:
            load("old-" + path)
        except (Exception, SystemExit):
            print("mended:", load(path))
"""


def test_each_framework_refuses_the_old_file_and_reads_the_mended_one(mend, replay, tmp_path):
    assert found(mend({name: old for name, (old, _) in MENDED.items()})) == []
    for name, (old, new) in MENDED.items():
        assert (tmp_path / name).read_text() == new
        write(tmp_path, {f"old-{name}": old})
    write(tmp_path, {"train.py": LOADERS})
    failure, output = replay(tmp_path, ranks=1)
    values = [line[8:] for line in output.splitlines() if line.startswith("mended: ")]
    assert (failure, values) == (None, ["2", "0.1", "{'zero_stage': 3}", "3"])


def test_explain_says_whether_a_rule_has_a_fix():
    assert "Unsafe: check --fix --unsafe-fixes" in run("explain", "batch-arithmetic").stdout


def test_the_plugin_in_the_docs_mends_its_finding(tmp_path):
    page = (ROOT / "docs" / "fixes.md").read_text()
    files = {
        "site/house.py": page.partition("```python\n")[2].partition("```")[0],
        "site/house-1.0.dist-info/METADATA": "Name: house\nVersion: 1.0",
        "site/house-1.0.dist-info/entry_points.txt": "[zdoctor.rules]\nhouse = house",
        "ds.json": '{"train_batch_size": 8, "steps_per_print": 1}',
    }
    write(tmp_path, files)
    run("check", "ds.json", "--fix", cwd=tmp_path, env={"PYTHONPATH": "site"})
    assert (tmp_path / "ds.json").read_text() == '{"train_batch_size": 8, "steps_per_print": 100}'


def test_an_argument_at_its_default_takes_the_configs_value(mend, tmp_path):
    config = {"train_batch_size": "auto", "gradient_clipping": 0.5, "zero_optimization": {}}
    recipe = RECIPE + "deepspeed: ds.json\n"
    assert found(mend({"ds.json": config, "sft.yaml": recipe})) == []
    assert (tmp_path / "sft.yaml").read_text() == recipe + "max_grad_norm: 0.5\n"
    assert json.loads((tmp_path / "ds.json").read_text())["gradient_clipping"] == "auto"


def test_the_library_fixes_files_too(check, tmp_path):
    files = {"ds.json": {"train_batch_size": 8, "zero_optimization": {"stge": 2}}}
    report = check(files, gpus=2, fix=True)
    assert ([each.rule for each in report.mended], report.findings) == (["unknown-key"], [])
    assert '"stage": 2' in (tmp_path / "ds.json").read_text()
