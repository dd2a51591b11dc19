"""What earlier commits saved still opens. tests/data/README.md says how each file was made."""

import json
import pickle
import shutil
import tarfile

import pytest
import torch
from lightning import LightningModule
from support import ROOT
from training import config_from, curve

import zdoctor


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    with tarfile.open(ROOT / "tests" / "data" / "saved-by-earlier-versions.tar.xz") as archive:
        # Python 3.11 has no `filter` argument before 3.11.4.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


def losses_in(metrics):
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(
    ("saved_by", "resumed_by"), [("fsdp2", "fsdp2"), ("zero2", "zero2"), ("zero2", "ddp")]
)
def test_a_checkpoint_resumes_on_the_same_curve(
    on_ranks, saved, tmp_path, version, saved_by, resumed_by
):
    shutil.copytree(saved / f"format-{version}-{saved_by}", tmp_path, dirs_exist_ok=True)
    [manifest] = (json.loads(path.read_text()) for path in tmp_path.rglob("zdoctor.json"))
    assert manifest["format"] == version
    resumed = curve(on_ranks(tmp_path, resumed_by, 2, range(4, 7), config_from(**manifest["job"])))
    assert resumed == pytest.approx(losses_in(saved / "uninterrupted.jsonl")[3:], abs=1e-5)


def test_a_checkpoint_that_names_a_moved_module_resumes(saved, monkeypatch):
    monkeypatch.chdir(saved)
    [manifest] = saved.glob("probe-of-a-user-model/checkpoints/*/zdoctor.json")
    config = json.loads(manifest.read_text())["job"]
    assert config["model"]["factory"].startswith("zdoctor.train.examination.guest:")
    report = zdoctor.Trainer(config, output="probe-of-a-user-model", cpu=2).fit(resume=True)
    expected = losses_in(saved / "probe-resumed.jsonl")[20:]
    assert [*report.losses.values()] == pytest.approx(expected, abs=1e-5)


def test_a_lightning_checkpoint_that_holds_preflight_loads(saved, monkeypatch):
    # The callback also refers to the module, whose class was in the script that saved it.
    monkeypatch.setattr("__main__.Net", type("Net", (LightningModule,), {}), raising=False)
    checkpoint = torch.load(saved / "with-preflight.ckpt", weights_only=False)
    [callback] = checkpoint["hyper_parameters"]["callbacks"]
    assert (type(callback).__name__, callback.fail_on) == ("Preflight", "never")
    assert isinstance(callback.report, zdoctor.CheckReport)
    assert "No findings in 1 file" in callback.report.to_text()


def without_new_keys(now, before):
    if isinstance(before, dict):
        return {key: without_new_keys(now[key], each) for key, each in before.items()}
    if isinstance(before, list):
        return [without_new_keys(*pair) for pair in zip(now, before, strict=True)]
    return now


@pytest.mark.parametrize("command", ["check", "fix", "probe", "triage"])
def test_a_pickled_report_loads_with_the_same_content(saved, command):
    report = pickle.loads((saved / "reports.pickle").read_bytes())[command]
    before, now = json.loads((saved / "reports.json").read_text())[command], report.to_json()
    assert without_new_keys(json.loads(now), before) == before
