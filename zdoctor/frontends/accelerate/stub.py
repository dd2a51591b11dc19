"""Model the methods and attributes of `accelerate.Accelerator`."""

from __future__ import annotations

from zdoctor.frontends.accelerate.job import AcceleratorJob, is_not_a_model, is_scheduler
from zdoctor.frontends.deepspeed.stub import ENGINE
from zdoctor.frontends.program import Program, count_node
from zdoctor.frontends.torch import accumulation, data, modules
from zdoctor.frontends.torch.loop import LoopStub, is_optimizer
from zdoctor.frontends.torch.model_tags import Loaded, Parameters, taints, wrapper
from zdoctor.frontends.torch.samplers import sampler_of
from zdoctor.frontends.torch.weights import WeightsStub
from zdoctor.interpreter.python.objects import Arguments, Instance, PackageStub
from zdoctor.interpreter.python.operators import truth
from zdoctor.interpreter.python.taint import WORLD_SIZE
from zdoctor.model.values import Known, Location, known_or
from zdoctor.parsers.tree import Node, Scalar, Seq, UnknownNode

_WRAPPERS = {
    "ddp": "torch.nn.parallel.DistributedDataParallel",
    "fsdp": "torch.distributed.fsdp.FullyShardedDataParallel",
    "deepspeed": ENGINE,
}
_DISTRIBUTED_TYPES = {
    "ddp": "MULTI_GPU",
    "fsdp": "FSDP",
    "fsdp2": "FSDP",
    "deepspeed": "DEEPSPEED",
    "other": "NO",
}
_COLLECTIVE_METHODS = ("save_state", "load_state", "get_state_dict", "save_model")


class AccelerateStub(PackageStub):
    """Creates a Setup for each `Accelerator`, and records what the program does with it."""

    def __init__(self, program: Program, loop: LoopStub, weights: WeightsStub) -> None:
        self._program, self._loop, self._weights = program, loop, weights
        self._jobs: dict[Node, AcceleratorJob] = {}

    def constructed(self, instance: Instance) -> None:
        if any(
            n.startswith("accelerate.") and n.endswith(".Accelerator") for n in instance.externals
        ):
            self._jobs[instance] = AcceleratorJob(self._program, instance)

    def attribute(self, owner: Node, name: str, at: Location | None) -> Node | None:
        if owner in self._jobs and name == "distributed_type":
            engine = self._jobs[owner].setup.engine
            return (
                Scalar(_DISTRIBUTED_TYPES[engine.value], at) if isinstance(engine, Known) else None
            )
        if owner in self._jobs and name == "num_processes":
            setup = self._jobs[owner].setup
            is_alone = not known_or(setup.is_distributed, True)
            return count_node(Known(1) if is_alone else setup.data_parallel_size, at)
        if owner in self._jobs and name == "gradient_accumulation_steps":
            return accumulation.steps_of(self._jobs[owner].setup, at)
        return None

    def method(self, owner: Node, name: str, arguments: Arguments) -> Node | None:
        if (job := self._jobs.get(owner)) is None:
            return None
        at, setups, first = arguments.at, [job.setup], next(iter(arguments.positional), None)
        if name in ("prepare", "prepare_model", "prepare_data_loader"):
            return self._prepare(job, arguments)
        if name == "unwrap_model" and first:
            wrap = self._loop.wrap_of(first)
            return wrap.inner if wrap else first
        if name == "backward":
            self._loop.backward("accelerator", first or UnknownNode(at), at, setups)
        elif name in ("clip_grad_norm_", "clip_grad_value_"):
            amount = arguments.node("max_norm", 1) or arguments.node("clip_value")
            self._loop.clip(f"accelerator-{name.split('_')[2]}", at, amount, setups)
        elif name in _COLLECTIVE_METHODS:
            self._program.record("joint-save", name, at, setups)
        elif name == "save":
            self._weights.save(name, first, arguments.node("f", 1), at)
        return None

    def _prepare(self, job: AcceleratorJob, arguments: Arguments) -> Node:
        given, setup, at = arguments.positional, job.setup, arguments.at
        if given and truth(arguments.node("evaluation_mode") or Scalar(False)) is not False:
            return given[0]
        if arguments.more:
            job.has_unknown_objects = True
            return UnknownNode(at)
        # Whatever an optimizer takes its parameters from is a model, wherever it was built.
        optimized = [each.owner for each in taints(Parameters, *filter(is_optimizer, given))]
        models = [
            node
            for node in given
            if modules.is_module(node)
            or node in optimized
            or (taints(Loaded, node) and not is_not_a_model(node))
        ]
        self._program.record("prepare", "prepare", at, [setup], models=len(models))
        job.loaders += [node for node in given if data.is_loader(node)]
        job.has_unknown_objects |= any(
            node not in models and not is_not_a_model(node) for node in given
        )
        for node in given:
            sampler = (
                sampler_of(node) if isinstance(node, Instance) and data.is_loader(node) else None
            )
            if isinstance(sampler, Instance) and sampler.name == "DistributedSampler":
                self._program.record(
                    "make-loader", "sharded-twice", sampler.at, [setup], prepared_at=at
                )
            elif is_scheduler(node) and node.taints & {data.PREPARED, WORLD_SIZE} == {
                data.PREPARED
            }:
                self._program.record("call", "sized-by-shard", node.at, [setup], prepared_at=at)
        if models and not job.is_prepared:
            job.prepare(models[0], given)
        results = [self._prepared(job, node, node in models, at) for node in given]
        return results[0] if len(results) == 1 else Seq(at, results, "tuple")

    def _prepared(
        self, job: AcceleratorJob, node: Node, is_model: bool, at: Location | None
    ) -> Node:
        """Return what `prepare` returns for one object. A model may be wrapped by the engine."""
        engine = job.setup.engine
        if not is_model or self._loop.wrap_of(node):
            return data.prepared(node)
        name = _WRAPPERS.get(engine.value) if isinstance(engine, Known) else None
        is_single = (
            isinstance(job.setup.is_distributed, Known) and not job.setup.is_distributed.value
        )
        if name == _WRAPPERS["ddp"] and (
            modules.is_trained(node) is not True or modules.trainable(node) is False
        ):
            # Accelerate does not wrap a model in DDP if it has no trainable parameters.
            return node
        outer = wrapper(name, node, at) if name and not is_single else node
        self._loop.wrap(job.setup, node, outer, at)
        return outer
