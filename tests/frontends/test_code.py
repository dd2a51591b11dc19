"""`Setup.calls` and `Setup.uses` answer from what the job reaches, not from its text."""

import pytest
from setups import torch_loop
from support import write

from zdoctor.frontends.launchers.context import LaunchContext
from zdoctor.frontends.python import read_script
from zdoctor.frontends.workspace import Workspace
from zdoctor.model.values import Absent, Known, Unknown


@pytest.fixture
def setup_of(tmp_path, monkeypatch):
    def read(code):
        monkeypatch.chdir(tmp_path)
        write(
            tmp_path, torch_loop("model = DDP(net); optimizer = AdamW(net.parameters())", then=code)
        )
        return read_script("train.py", LaunchContext(), Workspace(None, None, {})).setups[0]

    return read


MODULE = "class M(nn.Module):\n  def {}(self): self.helper()\n  def helper(self): lib.tidy()\nM()"


@pytest.mark.parametrize(
    ("code", "answer"),
    [
        ("lib.tidy()", Known),
        ("from lib import tidy as other\nother()", Known),
        ("def f(): lib.tidy()\nf()", Known),
        ("if os.environ['A']: thing.tidy()", Known),
        ("getattr(thing, 'tidy')", Known),
        ("tidy = 1\nprint(tidy, 'tidy()')", Absent),
        ("from lib import tidy", Absent),
        ("lib.untidy()", Absent),
        ("def f(): lib.tidy()", Absent),
        ("if False: lib.tidy()", Absent),
        ("def f(): lib.tidy()\nlib.later(f)", Unknown),
        ("def g(): lib.tidy()\nlib.later(lambda: g())", Unknown),
        ("try: lib.work()\nexcept OSError: lib.tidy()", Unknown),
        (MODULE.format("forward"), Unknown),
        (MODULE.format("never_called"), Absent),
        (MODULE.format("by_name") + "\nthing.by_name()", Unknown),
    ],
)
def test_a_name_counts_only_where_the_job_can_reach_it(setup_of, code, answer):
    assert isinstance(setup_of("import lib\nthing = lib.make()\n" + code).uses("tidy"), answer)


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("lib.f(level=2)", "level="),
        ("lib.f(level=False)", "level=False"),
        ("lib.thing.level = 2", "thing.level="),
        ("os.environ['LEVEL'] = '2'", "LEVEL="),
        ("os.environ.pop('LEVEL')", "LEVEL="),
        ("os.environ.update(LEVEL='2')", "LEVEL="),
    ],
)
def test_keywords_attributes_and_keys_that_are_set(setup_of, code, name):
    setup = setup_of("import lib\n" + code)
    assert isinstance(setup.uses(name), Known)
    other = name.removesuffix("False") if name.endswith("False") else name + "False"
    assert isinstance(setup.uses(other), Absent)


def test_calls_have_arguments_conditions_and_order(setup_of):
    setup = setup_of("""
        import lib
        lib.first(model.parameters())
        if dist.get_rank() == 0:
            lib.second("a", size=3)
    """)
    first, second = setup.calls("lib.*")
    assert (first.name, first.guards, "parameters" in first.marks) == ("lib.first", (), True)
    assert (second.arguments["0"].value, second.arguments["size"].value) == ("a", 3)
    assert [guard.ranks for guard in second.guards] == ["first"]
    assert isinstance(setup.uses("second", after=first), Known)
    assert isinstance(setup.uses("first", after=second), Absent)
