"""Describes the model that one of TRL's own scripts, such as `trl sft`, builds from its flags."""

from __future__ import annotations

from zdoctor.frontends import read
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.pretrained.stub import PretrainedStub
from zdoctor.frontends.program import Program
from zdoctor.frontends.release_stub import PARSED
from zdoctor.frontends.stubs import PackageStubs
from zdoctor.frontends.torch import policies
from zdoctor.frontends.transformers import specs
from zdoctor.frontends.trl.trainers import prepare_model
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.objects import Arguments, External, Instance
from zdoctor.model.setup import Setup
from zdoctor.model.spec import DataSpec
from zdoctor.model.values import Known
from zdoctor.parsers.tree import Entry, Map, Node, Scalar, Slots, UnknownNode

# The field of ModelConfig that gives each argument of `from_pretrained`.
_LOADING = {name: name for name in ("attn_implementation", "dtype", "torch_dtype")}
_LOADING |= {"revision": "model_revision", "trust_remote_code": "trust_remote_code"}


def describe_command(
    config_class: str, given: Map, setup: Setup, context: LaunchContext, workspace: Workspace
) -> None:
    """Fill in the trainer and model of `setup`, by interpreting the calls that such a script makes.

    `config_class` is the class of its training arguments, and `given` has all of its settings.
    """
    at = setup.at
    program = Program(at.path if at else "", context, workspace)
    pretrained: PretrainedStub = PackageStubs(program).load("pretrained")

    def call(name: str, *positional: Node, keywords: Map | None = None) -> Node:
        return program.interpreter.call(External(name), Arguments(at, [*positional], keywords))

    parsed = read.overlay(given, Map(at, Slots([(PARSED, Entry(None, Scalar(True)))])))
    model_config = call("trl.ModelConfig", keywords=parsed)
    assert isinstance(model_config, Instance)
    fields = model_config.slots
    loading = Map(
        at, Slots((key, fields[name]) for key, name in _LOADING.items() if name in fields)
    )
    # Not every script passes the quantization on, so it is described only for those that do.
    if config_class.endswith(("SFTConfig", "DPOConfig")):
        loading.slots["quantization_config"] = Entry(
            at, call("trl.get_quantization_config", model_config)
        )
    adapter = call("trl.get_peft_config", model_config)
    passed = Map(at, Slots([("model_init_kwargs", Entry(at, loading))]))
    passed.slots["peft_config"] = Entry(adapter.at, adapter)
    name = read.non_null(fields.get("model_name_or_path"))
    if name is None or isinstance(name.node, UnknownNode):
        return
    passed.slots["model"] = name

    cls = f"trl.{config_class.rpartition('.')[2].removesuffix('Config')}Trainer"
    model = prepare_model(cls, Arguments(at, keywords=passed), name.node, program)
    setup.trainer_class = Known(cls, at)
    setup.data = DataSpec(has_evaluation_set=Known(True))
    pretrained.describe(model, setup)
    setup.model = specs.with_arguments(setup, given, program.references)
    policies.check_wrap_classes(model, setup)
