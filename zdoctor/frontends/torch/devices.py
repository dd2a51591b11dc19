"""Tracks which GPU each rank selects, and which tensors are moved off the CPU."""

from __future__ import annotations

import re

from zdoctor.frontends import read
from zdoctor.frontends.program import Program, count_node
from zdoctor.frontends.torch import modules
from zdoctor.interpreter.python.objects import Arguments, Instance, PackageStub
from zdoctor.interpreter.python.taint import ByRank, converted, is_number, tainted
from zdoctor.model.launch import count_devices
from zdoctor.model.values import ABSENT, Known, Location, known_or
from zdoctor.parsers.tree import Entry, Node, Scalar, UnknownNode, text_of

_MOVED = "moved"
# The slot of a module that holds the device it was last moved to.
_DEVICE = "<device>"
_CPU_TENSOR_FACTORY = re.compile(
    r"torch\.(tensor|zeros|ones|empty|full|Tensor|(Long|Float|Int)Tensor)"
)


class DeviceStub(PackageStub):
    """Records a "pick-device" action wherever a script selects a GPU. CUDA is assumed available."""

    knows_the_job = False

    def __init__(self, program: Program) -> None:
        self._program = program

    def call(self, name: str, arguments: Arguments) -> Node | None:
        at, given = arguments.at, arguments.positional
        if name == "torch.cuda.is_available":
            return Scalar(True, at)
        if name == "torch.cuda.device_count":
            self._program.interpreter.importer.depends_on_job()
            return self._device_count(at)
        if name == "torch.cuda.set_device":
            self.pick(arguments.node("device", 0), "set_device", at)
        elif name == "torch.device" and given:
            if isinstance(given[-1], ByRank):
                return converted(given[-1], lambda _: UnknownNode(at), at)
            if text_of(given[0]) and all(isinstance(node, Scalar) for node in given):
                return Scalar(":".join(str(read.data(node)) for node in given), at)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if name == "to_empty":
            self._program.record("call", name, arguments.at)
        if name not in ("to", "cuda") or not isinstance(owner, Instance | UnknownNode):
            return None
        tainted(owner, _MOVED)
        device = arguments.node("device", 0) or Scalar("cuda" if name == "cuda" else None)
        if isinstance(device, ByRank):
            self.pick(device, name, arguments.at)
        # Unless the current device is changed somewhere, "cuda" means GPU 0.
        is_default = modules.is_module(owner) and text_of(device) in ("cuda", "cuda:0")
        if (
            isinstance(owner, Instance)
            and modules.is_module(owner)
            and not modules.is_dtype(device)
        ):
            self._program.interpreter.heap.store(owner.slots, _DEVICE, Entry(arguments.at, device))
        # If another package initializes the process group, it may select the device too.
        is_default &= any(action.kind == "init-group" for action in self._program.actions)
        if is_default:
            self._program.record("pick-device", name, arguments.at, by="default")
        return None

    def constructed(self, instance: Instance) -> None:
        if "device" in self._program.interpreter.context.within:
            tainted(instance, _MOVED)
        elif all(map(is_number, instance.arguments.positional)):
            # A Python number is on no device, whatever it was computed from.
            instance.taints -= {_MOVED}

    def _device_count(self, at: Location | None) -> Node:
        """Return one node's GPUs, from `CUDA_VISIBLE_DEVICES` or from `--gpus` and `--nodes`."""
        workspace, start = self._program.workspace, self._program.start
        if visible := text_of(self._program.environment.node("CUDA_VISIBLE_DEVICES")):
            return count_node(Known(count_devices(visible)), at)
        nodes = workspace.nodes or (known_or(start.launcher.nodes, None) if start.launcher else 1)
        if workspace.gpus and nodes:
            return count_node(Known(workspace.gpus // nodes), at)
        return count_node(ABSENT, at)

    def pick_for(self, model: Node) -> None:
        """Record that a model which DDP wraps is on a fixed GPU, whichever one is current."""
        moved = model.slots.get(_DEVICE) if isinstance(model, Instance) else None
        if moved and _is_fixed(moved.node):
            self._program.record("pick-device", "model", moved.at, by="number")

    def pick(self, device: Node | None, name: str, at: Location | None) -> None:
        """Record whether `device` is derived from a rank or is a fixed number."""
        if isinstance(device, ByRank):
            self._program.record("pick-device", name, at, by=device.scope or "computed")
        elif _is_fixed(device):
            self._program.record("pick-device", name, at, by="number")


def _is_fixed(device: Node | None) -> bool:
    return isinstance(device, Scalar) and bool(re.fullmatch(r"(cuda:)?\d+", str(device.value)))


def is_on_cpu(node: Node | None) -> bool:
    """Return whether `node` is a tensor that was created without a device and never moved."""
    if not (isinstance(node, Instance) and _CPU_TENSOR_FACTORY.fullmatch(node.cls.name)):
        return False
    # A tensor that is created from another tensor inherits its device.
    is_copy = any(
        isinstance(each, Instance | UnknownNode) and not is_number(each)
        for each in node.arguments.positional
    )
    return not (is_copy or node.arguments.node("device") or _MOVED in node.taints)
