"""The configs and the sbatch template in the top-level probes/ directory."""

import os
import subprocess

import pytest
from probing import not_passed
from support import ROOT, ZDOCTOR, write


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("probes/*.yaml")), ids=lambda path: path.name)
@pytest.mark.slow
def test_each_recipe_passes(recipe, probe):
    _, report = probe(recipe)
    assert not_passed(report) == []
    assert "{strategy}-{precision}".format(**report["runs"][0]) == recipe.stem


@pytest.mark.parametrize("probe_exit_code", [0, 1])
def test_the_sbatch_template_starts_the_job_only_after_a_pass(tmp_path, probe_exit_code):
    """The fake srun only records its arguments."""
    fake = f'#!/bin/sh\necho "$*" >> started\ntest "$1" != zdoctor || exit {probe_exit_code}'
    write(tmp_path, {"srun": fake, "job.yaml": "zdoctor: 1"})
    (tmp_path / "srun").chmod(0o755)
    variables = {"SLURM_GPUS_ON_NODE": "4", "SLURM_NNODES": "2", "SLURM_JOB_ID": "7"}
    variables["PATH"] = f"{tmp_path}:{os.path.dirname(ZDOCTOR)}:{os.environ['PATH']}"
    command = ["bash", ROOT / "probes" / "preflight.sbatch", "job.yaml", "saved", "train", "now"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True)
    probed, *trained = (tmp_path / "started").read_text().splitlines()
    assert (done.returncode, trained) == (probe_exit_code, [] if probe_exit_code else ["train now"])
    assert probed.startswith("zdoctor probe job.yaml --timeout 600 --checkpoint-dir saved")
    assert " --gpus 8 " in probed
