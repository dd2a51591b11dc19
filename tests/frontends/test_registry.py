"""The table of frontends, and the lazy loading of what it names."""

import subprocess
import sys
from pkgutil import resolve_name

import pytest
from support import found, write

from zdoctor.frontends import prefilter, registry
from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.program import Program
from zdoctor.frontends.registry import FRONTENDS, Frontend, Stub
from zdoctor.frontends.stubs import PackageStubs
from zdoctor.frontends.workspace import Workspace
from zdoctor.interpreter.python.objects import PackageStub

STUBS = [stub for frontend in FRONTENDS for stub in frontend.stubs]


def test_no_name_is_registered_twice():
    for names in (
        [name for frontend in FRONTENDS for name in frontend.import_names],
        [frontend.config_kind for frontend in FRONTENDS if frontend.config_kind],
        ["loop", "weights", *(stub.name for stub in STUBS)],
    ):
        assert len(names) == len(set(names))


def test_each_entry_is_complete():
    for frontend in FRONTENDS:
        assert bool(frontend.config_kind) == bool(frontend.config_reader)
        assert all(map(registry.find_frontend, frontend.requires))


@pytest.mark.parametrize("stub", STUBS, ids=lambda stub: stub.name)
def test_each_stub_is_loaded_once_by_its_name(stub):
    stubs = PackageStubs(Program("train.py", LaunchContext(), Workspace(None, None, {})))
    assert isinstance(stubs.load(stub.name), resolve_name(stub.cls))
    assert stubs.load(stub.name) is stubs.load(stub.name)


@pytest.mark.parametrize(
    ("imports", "expected"),
    [
        ("torch, numpy", ""),
        ("pytorch_lightning, lightning.fabric", "Fabric Lightning ArgparseMethods Cli"),
        ("trl, omegaconf", "Parser Tokenizer Dataset Pretrained Trl Transformers Hydra"),
        ("accelerate, deepspeed", "DeepSpeed Accelerate"),
        ("deepspeed, hydra, accelerate", "DeepSpeed Hydra Accelerate"),
    ],
)
def test_stubs_are_added_in_import_order_before_the_generic_ones(imports, expected, tmp_path):
    write(tmp_path, {"train.py": f"import {imports}"})
    path = str(tmp_path / "train.py")
    program = Program(path, LaunchContext(), Workspace(None, None, {}))
    PackageStubs(program)
    first_added = len(program.interpreter.stubs) - 2
    program.interpreter.importer.load(path, "__main__")
    added = [type(stub).__name__ for stub in program.interpreter.stubs[first_added:]]
    assert added == [f"{name}Stub" for name in (*expected.split(), "Forward", "Module")]


def test_a_check_imports_only_the_frontends_that_it_uses(tmp_path):
    write(tmp_path, {"ds.json": {"zero_optimization": {"stage": 2}}})
    code = "import sys, zdoctor; zdoctor.check('ds.json'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    targets = [stub.cls for stub in STUBS] + [frontend.config_reader for frontend in FRONTENDS]
    imported = {target.partition(":")[0] for target in targets} & set(modules)
    assert imported == {"zdoctor.frontends.deepspeed.config"}


class AcmeStub(PackageStub):
    def __init__(self, program):
        self._program = program

    def call(self, name, arguments):
        if name == "acme.launch":
            self._program.new_setup("torch", arguments.at)


def test_one_entry_adds_a_package(check, monkeypatch):
    acme = Frontend(("acme",), stubs=(Stub("acme", "acme_stub:AcmeStub"),), job_calls=("launch",))
    monkeypatch.setitem(sys.modules, "acme_stub", sys.modules[__name__])
    for module in (registry, prefilter):
        monkeypatch.setattr(module, "FRONTENDS", (*FRONTENDS, acme))
    report = check({"train.py": "import acme\nacme.launch()"})
    assert (report.files, found(report)) == ({"train.py": "python"}, [])
