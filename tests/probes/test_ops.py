"""Finding and building the DeepSpeed ops that a setup needs."""

import pytest
from support import write

from zdoctor.api.probe import _read_settings
from zdoctor.environment import devices
from zdoctor.launch.supervisor import Supervisor
from zdoctor.model.train_config import TrainConfig
from zdoctor.probes import ops
from zdoctor.probes.progress import Progress
from zdoctor.probes.task_runner import TaskRunner
from zdoctor.probes.tasks import RankTask

OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"optimizer": {"type": "AdamW"}}, ["FusedAdam"]),
        ({"optimizer": {"type": "AdamW"}, **OFFLOAD}, ["CPUAdam"]),
        ({"optimizer": {"type": "Adam", "params": {"torch_adam": True}}, **OFFLOAD}, []),
        ({"optimizer": {"type": "SGD"}}, []),
    ],
)
def test_the_ops_that_a_config_needs(tmp_path, config, expected):
    write(tmp_path, {"ds.json": {"train_batch_size": 8, **config}})
    assert ops.needed_by(_read_settings(str(tmp_path / "ds.json"), None)[0].setup) == expected


def test_a_failed_op_build_is_reported_despite_a_stale_lock(tmp_path):
    write(tmp_path, {"ops/cpu_adam/lock": "", "c++": "#!/bin/sh\necho 'fatal error: 9.1'; exit 1"})
    (tmp_path / "c++").chmod(0o755)
    variables = {"TORCH_EXTENSIONS_DIR": str(tmp_path / "ops"), "CXX": str(tmp_path / "c++")}
    task = RankTask("ops", "zdoctor.probes.worker.ops:build", TrainConfig(), {"names": ["CPUAdam"]})
    with Supervisor(tmp_path, environment=variables) as supervisor:
        outcome = TaskRunner(supervisor, devices.choose(None, 1), Progress(False, str)).run(
            task, 120
        )
    check = ops.built(outcome, ["CPUAdam"], 1)
    assert (check.status, check.ranks) == ("fail", (0,))
    assert check.detail.startswith("cannot be built on rank 0: CPUAdam: ")
    assert not (tmp_path / "ops" / "cpu_adam" / "lock").exists()


def test_no_two_hosts_share_the_locks_of_a_build(monkeypatch):
    here = ops.build_folder({})
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert ops.build_folder({}) != here
