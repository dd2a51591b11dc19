"""Tests of the ways that users install zdoctor: a wheel, a git URL, pre-commit and CI."""

import functools
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from support import ROOT, run, write

from zdoctor.cli.main import build_parser, parse

SHIPPED = ["zdoctor", "pyproject.toml", "README.md", ".gitignore", ".pre-commit-hooks.yaml"]
BROKEN = {"train_batch_size": 8, "zero_optimization": {"stage": 2, "overlap_com": True}}


def call(*command, cwd=None, env=None, check=True):
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(
        [*map(str, command)], cwd=cwd, env=variables | (env or {}), capture_output=True, text=True
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def commit(folder):
    """Turn `folder` into a git repository with one commit, and return the commit's hash."""
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    call("git", *author, "-c", "commit.gpgsign=false", "commit", "-m", "all", cwd=folder)
    return call("git", "rev-parse", "HEAD", cwd=folder).stdout.strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder, commit(folder)


@pytest.fixture(scope="module")
def installed(repository, tmp_path_factory):
    """Return `zdoctor` in a new virtual environment with only the wheel and its dependencies."""
    home, pip = tmp_path_factory.mktemp("installed"), [sys.executable, "-m", "pip"]
    url = f"git+{repository[0].as_uri()}@{repository[1]}"
    call(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", home, url)
    venv.create(home / "env", symlinks=True)
    call(*pip, "--python", home / "env/bin/python", "install", "--no-compile", *home.glob("*.whl"))
    return home / "env/bin/zdoctor"


def with_dependencies(name):
    """Yield the installed distribution `name` and its dependencies, recursively."""
    yield (distribution := importlib.metadata.distribution(name))
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield from with_dependencies(requirement.name)


def test_check_works_without_torch_outside_the_checkout(installed, tmp_path):
    shutil.copytree(ROOT / "examples" / "broken", tmp_path / "job")
    has_torch = call(installed.with_name("python"), "-c", "import torch", check=False, cwd=tmp_path)
    assert "No module named 'torch'" in has_torch.stderr
    result = call(installed, "check", "job", "--also", "html=r.html", cwd=tmp_path, check=False)
    assert (result.returncode, "error[fsdp-norm-clipping]" in result.stdout) == (1, True)
    assert "<style>" in (tmp_path / "r.html").read_text()
    assert "gradient_clip" in call(installed, "explain", "fsdp-norm-clipping", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("flags", "advice"), [([], "torch"), (["--strategy", "zero2"], "torch deepspeed")]
)
def test_probe_says_what_to_install(flags, advice, installed, tmp_path):
    result = call(installed, "probe", *flags, cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.endswith(f"pip install {advice}\n")


def test_probe_runs_ddp_and_fsdp_when_only_torch_is_installed(installed, tmp_path):
    (site := tmp_path / "site").mkdir()
    for distribution in with_dependencies("torch"):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    flags = ["--cpu", "1", "--format", "json", "--log-dir", "logs"]
    result = call(installed, "probe", *flags, cwd=tmp_path, env={"PYTHONPATH": str(site)})
    runs = json.loads(result.stdout)["runs"]
    assert [each["status"] for each in runs] == ["pass"] * 3 + ["skipped"] * 4
    assert {check["status"] for each in runs[:3] for check in each["checks"]} <= {"pass", "skipped"}
    assert "nothing is sharded" in result.stdout
    assert runs[0]["checks"][-1]["detail"].startswith("the checkpoint merges")
    assert "pip install deepspeed" in runs[-1]["checks"][0]["detail"]


def test_pre_commit_runs_the_hooks(repository, tmp_path):
    hooks = [{"id": "zdoctor"}, {"id": "zdoctor-fix", "args": ["job", "--unsafe-fixes"]}]
    config = {"repos": [{"repo": str(repository[0]), "rev": repository[1], "hooks": hooks}]}
    write(
        project := tmp_path / "project", {".pre-commit-config.yaml": config, "job/ds.json": BROKEN}
    )
    commit(project)

    def hook(name):
        home = {"PRE_COMMIT_HOME": str(tmp_path / "home")}
        command = [sys.executable, "-m", "pre_commit", "run", "--all-files", name]
        return call(*command, cwd=project, env=home, check=False)

    rejected = hook("zdoctor")
    assert (rejected.returncode, "job/ds.json:5:3: error" in rejected.stdout) == (1, True)
    assert "files were modified by this hook" in hook("zdoctor-fix").stdout
    assert hook("zdoctor").returncode == 0


def action_runner(folder):
    """Return a function that runs the action's script in `folder`, with these inputs."""
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    steps = action["runs"]["steps"]
    assert not any("${{" in step["run"] for step in steps)

    def run_action(**overrides):
        inputs = {key: each["default"] for key, each in action["inputs"].items()}
        inputs |= {"python": sys.executable, **overrides}
        env = {k: inputs[re.search(r"inputs\.(\S+)", v)[1]] for k, v in steps[1]["env"].items()}
        env |= {f"GITHUB_{key}": str(folder / key) for key in ("OUTPUT", "STEP_SUMMARY")}
        bash = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", steps[1]["run"]]
        return call(*bash, cwd=folder, env=env | {"RUNNER_TEMP": str(folder)}, check=False)

    return run_action


def test_the_github_action_writes_reports_and_does_not_evaluate_its_inputs(tmp_path):
    run_action, name = action_runner(tmp_path), "-a b;$(touch planted).json"
    write(tmp_path, {name: BROKEN, "zdoctor.py": "raise SystemExit(9)"})

    result = run_action(paths=f"{name}\n", gpus="8")
    assert (result.returncode, result.stdout.startswith(f"::error file={name},line=5")) == (1, True)
    assert "overlap_com" in (tmp_path / "STEP_SUMMARY").read_text()
    reports = Path((tmp_path / "OUTPUT").read_text().strip().removeprefix("reports="))
    assert {path.suffix for path in reports.iterdir()} == {".sarif", ".xml", ".html", ".json"}
    assert run_action(arguments="--fail-on never").returncode == 0
    assert run_action(command="train").returncode == 2
    assert "asks for more GPUs" in run_action(command="probe", gpus="999").stderr
    assert not (tmp_path / "planted").exists()


def test_the_github_action_passes_a_rehearsal_its_words_unchanged(tmp_path):
    # This Python's scripts folder holds a `zdoctor` that prints its arguments.
    venv.create(tmp_path / "env", symlinks=True)
    write(tmp_path, {"env/bin/zdoctor": "#!/bin/sh\nprintf '%s\\n' \"$@\"\n"})
    (tmp_path / "env/bin/zdoctor").chmod(0o755)
    common = {"command": "rehearse", "python": str(tmp_path / "env/bin/python")}
    run_action = functools.partial(action_runner(tmp_path), **common)

    def parsed(inputs):
        return parse(build_parser(), run_action(**inputs).stdout.splitlines())

    words, resume = ["--name", "a b;$(touch planted)", "--", "*"], "--resume 'runs/a b.pt'"
    inputs = {"paths": "-job.sh\n", "job-arguments": "\n".join(words), "resume-with": resume}
    got = parsed({**inputs, "arguments": "--timeout 90"})
    assert (got.entry, got.job_words, got.resume_with) == ("./-job.sh", words, resume)
    assert (got.timeout, got.no_sandbox, got.gpus) == (90, False, None)
    assert Path(got.keep).parent == Path(dict(got.also)["html"]).parent
    assert not (tmp_path / "planted").exists()

    got = parsed({"job-arguments": "torchrun\ntrain.py\n", "sandbox": "false", "gpus": "2"})
    assert (got.entry, got.job_words, got.resume_with) == (None, ["torchrun", "train.py"], None)
    assert (got.no_sandbox, got.gpus) == (True, 2)
    assert run_action(paths="job.sh", sandbox="no").returncode == 2

    got = parsed(
        {"command": "estimate", "paths": "job.sh", "job-arguments": "--lr\n1", "gpus": "8"}
    )
    assert (got.entry, got.arguments, got.gpus) == ("job.sh", ["--lr", "1"], 8)


def test_the_ci_examples_use_existing_inputs_and_flags(tmp_path):
    inputs = yaml.safe_load((ROOT / "action.yml").read_text())["inputs"]
    jobs = yaml.safe_load((ROOT / "examples/ci/github.yml").read_text())["jobs"].values()
    used = [
        step["with"] for job in jobs for step in job["steps"] if "/zdoctor@" in step.get("uses", "")
    ]
    assert len(used) == 3
    assert {key for each in used for key in each} <= inputs.keys()

    gitlab = yaml.safe_load((ROOT / "examples/ci/gitlab-ci.yml").read_text())
    shutil.copytree(ROOT / "examples" / "fixed", tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "train_deepspeed.py", tmp_path / "train.py")
    check, probe = (shlex.split(gitlab[job]["script"][0])[1:] for job in ("check", "probe"))
    assert run(*check, cwd=tmp_path).returncode == 0
    assert (tmp_path / gitlab["check"]["artifacts"]["reports"]["junit"]).exists()
    no_gpus = run(*probe, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "--gpus 8 asks for more GPUs" in no_gpus.stderr
