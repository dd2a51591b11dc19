"""The commands with which rank 0 has the other processes start their ranks.

A command is JSON, and names no code: it picks one of the tasks below, and a run of the plan that
each process has made from its own arguments and files.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zdoctor.launch.events import Event, rank_log_path
from zdoctor.model.errors import UsageError
from zdoctor.model.train_config import TrainConfig
from zdoctor.probes.plan import Plan
from zdoctor.probes.tasks import (
    ADAPTER_TASKS,
    BUILD_OPS,
    FOLDER_PREFIX,
    QUEUE,
    REFERENCE_TASKS,
    RankTask,
)
from zdoctor.train import launcher
from zdoctor.train.user_code import UserCode

_NAME = re.compile(r"\w[\w-]*")


def encode(tasks: Sequence[RankTask], plan: Plan) -> list[Event]:
    """Return a queue of training runs and op builds in the form that `Orders` reads."""
    encoded: list[Event] = []
    for label, function, config, arguments in tasks:
        encoded.append({"label": label})
        if function != BUILD_OPS:
            spec, steps = arguments.get("spec"), arguments["steps"]
            listed = plan.spec.callbacks if plan.spec else []
            encoded[-1] |= {
                "run": [config.strategy, config.precision],
                "output": arguments["output"].name,
                "steps": [steps.start, steps.stop],
                "callbacks": spec and [n for n, e in enumerate(listed) if e in spec.callbacks],
            }
    return encoded


@dataclass(frozen=True)
class Orders:
    """Turns a command into a request to this process's fork server."""

    plan: Plan
    kind: str
    world_size: int
    # The LOCAL_RANK and LOCAL_WORLD_SIZE of each of this process's ranks.
    ranks: dict[int, tuple[int, int]]
    address: str
    logs: Path

    def request(self, command: Event) -> Event:
        """Raises UsageError if the command asks for anything but a task of this probe."""
        try:
            name, port = _name(command["name"]), int(command["port"])
            task, arguments = self._task(command, f"tcp://{int(command['run'])}")
            ranks = [self._rank(rank, name, port) for rank in command["ranks"]]
        except (LookupError, ValueError, TypeError) as error:
            raise UsageError(
                f"rank 0 asked for something that is not part of this probe ({error!r}); every "
                "node must run the same command on the same files."
            ) from None
        return {"task": task, "arguments": arguments, "world_size": self.world_size, "ranks": ranks}

    def _rank(self, rank: int, name: str, port: int) -> tuple[int, str, dict[str, str]]:
        names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
        values = map(str, (*self.ranks[rank], self.address, port))
        log = rank_log_path(self.logs.absolute(), name, rank)
        return rank, str(log), dict(zip(names, values, strict=True))

    def _task(self, command: Event, rendezvous: str) -> tuple[str, dict[str, Any]]:
        match command["task"]:
            case "device":
                return "zdoctor.probes.worker.devices:check_alone", {"kind": self.kind}
            case "group":
                members = [int(each) for each in command["members"]]
                rendezvous += f"/{members[0]}"
                arguments = {"kind": self.kind, "members": members, "rendezvous": rendezvous}
                return "zdoctor.probes.worker.links:check_group", arguments
            case "storage":
                arguments = {key: command[key] for key in ("action", "processes", "wait_s")}
                arguments["folder"] = str(_storage(command))
                return "zdoctor.probes.worker.storage:visit", arguments
            case "queue":
                tasks = [tuple(self._decode(each, command)) for each in command["tasks"]]
                call = launcher.worker_call(
                    QUEUE, TrainConfig(), self.kind, UserCode(), {"tasks": tasks}, self.logs
                )
                return launcher.WORKER, {**call, "rendezvous": rendezvous}
        raise KeyError(command["task"])

    def _decode(self, task: Event, command: Event) -> RankTask:
        plan, label = self.plan, _name(task["label"])
        if "run" not in task:
            return RankTask(label, BUILD_OPS, TrainConfig(), {"names": plan.ops})
        config = {(each.strategy, each.precision): each for each in plan.runs}[tuple(task["run"])]
        output = (_storage(command) / _name(task["output"])).absolute()
        arguments = {"output": output, "steps": range(*task["steps"])}
        if task["callbacks"] is None:
            return RankTask(label, REFERENCE_TASKS["train"], config, arguments)
        if plan.spec is None:
            raise ValueError("a run under a Trainer")
        spec = replace(plan.spec, callbacks=[plan.spec.callbacks[n] for n in task["callbacks"]])
        return RankTask(label, ADAPTER_TASKS["train"], config, {**arguments, "spec": spec})


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(text)
    return text


def _storage(command: Event) -> Path:
    if not (folder := Path(command["storage"])).name.startswith(FOLDER_PREFIX):
        raise ValueError(str(folder))
    return folder
