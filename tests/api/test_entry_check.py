"""The static check that comes before a rehearsal."""

from setups import program
from support import found, write

from zdoctor.api.entry_check import check_entry
from zdoctor.model.rehearsal import RehearsalOptions
from zdoctor.rehearsal.entry import read_entry


def test_a_script_with_arguments_keeps_its_sbatch_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = "#!/bin/bash\n#SBATCH --gres=gpu:2\ntorchrun --nproc_per_node $1 train.py"
    write(tmp_path, {"job.sbatch": shell, "train.py": program("DDP(nn.Linear(8, 8))")})
    result, _ = check_entry(read_entry("job.sbatch", ["4"]), RehearsalOptions("job.sbatch"))
    assert found(result) == ["error more-ranks-than-gpus"]
    assert [each.at.path for each in result.findings[0].related] == ["command line", "job.sbatch"]
