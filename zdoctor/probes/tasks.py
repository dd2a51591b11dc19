"""The functions that a probe's ranks run after they have formed a process group."""

from typing import Any, NamedTuple

from zdoctor.model.train_config import TrainConfig

QUEUE = "zdoctor.probes.worker.task_queue:run"
CHECK_MACHINE = "zdoctor.probes.worker.devices:check_machine"
BUILD_OPS = "zdoctor.probes.worker.ops:build"
REFERENCE_TASKS = {
    "train": "zdoctor.probes.worker.runs:train",
    "reopen": "zdoctor.probes.worker.runs:reopen",
}
ADAPTER_TASKS = {
    "train": "zdoctor.probes.adapters:train",
    "reopen": "zdoctor.probes.adapters:reopen",
    "screen_callbacks": "zdoctor.probes.adapters:screen_callbacks",
}
# The start of the name of every folder that a probe creates.
FOLDER_PREFIX = "zdoctor-probe-"


class RankTask(NamedTuple):
    """A function for every rank to call. `label` names its log files and its progress bar."""

    label: str
    # A "module:function", called as function(config, code, world, **arguments).
    function: str
    config: TrainConfig
    arguments: dict[str, Any]
