"""The scripts of one check share their imported modules, and cannot see each other's changes."""

import pytest

from zdoctor.interpreter.python.interpreter import Interpreter

FIT = "import lightning\nlightning.Trainer(strategy={}, gradient_clip_val=1).fit(None)\n"


@pytest.fixture
def interpreted(monkeypatch):
    """The path of each module, as often as it was interpreted."""
    paths, run = [], Interpreter.run_module

    def record(self, scope, syntax):
        paths.append(scope.path)
        run(self, scope, syntax)

    monkeypatch.setattr(Interpreter, "run_module", record)
    return paths


def faulty(report):
    return sorted({finding.at.path for finding in report.findings})


def test_a_module_is_interpreted_once_and_a_scripts_writes_are_undone(check, interpreted):
    read = "import shared\n" + FIT.format("shared.OPTIONS['strategy']")
    report = check(
        {
            "shared.py": "OPTIONS = {'strategy': 'ddp'}",
            "a.py": "import shared\nshared.OPTIONS['strategy'] = 'fsdp'\n" + read,
            "b.py": read,
        }
    )
    assert faulty(report) == ["a.py"]
    assert interpreted.count("shared.py") == 1


def test_a_registration_is_repeated_only_for_scripts_that_import_it(check, interpreted):
    read = "import registry\n" + FIT.format("registry.NAMES.get('best', 'ddp')")
    report = check(
        {
            "registry.py": "NAMES = {}",
            "plugin.py": "import registry\nregistry.NAMES['best'] = 'fsdp'",
            "a.py": "import plugin\n" + read,
            "b.py": read,
            "c.py": "import plugin\n" + read,
        }
    )
    assert faulty(report) == ["a.py", "c.py"]
    assert interpreted.count("plugin.py") == 1


def test_a_module_that_reads_a_variable_is_shared_only_while_that_is_the_same(check, interpreted):
    files = {"shared.py": "import os\nNAME = os.environ['NAME']"}
    for script, name in zip("abc", ("ddp", "ddp", "fsdp"), strict=True):
        files[f"{script}.py"] = "import shared\n" + FIT.format("shared.NAME")
        files[f"{script}.sh"] = f"NAME={name} OTHER={script} python {script}.py"
    assert faulty(check(files)) == ["c.py"]
    assert interpreted.count("shared.py") == 2


def test_an_import_that_resolves_to_another_file_is_not_shared(check):
    files = {"shared.py": "from local import NAME"}
    for name in ("ddp", "fsdp"):
        files[f"{name}/local.py"] = f"NAME = {name!r}"
        files[f"{name}/train.py"] = "import shared\n" + FIT.format("shared.NAME")
    assert faulty(check(files)) == ["fsdp/train.py"]


def test_a_module_that_parses_the_command_line_is_not_shared(check):
    files = {
        "shared.py": "import argparse\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--name')\nargs = parser.parse_args()"
    }
    for name in ("ddp", "fsdp"):
        files[f"{name}.py"] = "import shared\n" + FIT.format("shared.args.name")
        files[f"{name}.sh"] = f"python {name}.py --name {name}"
    assert faulty(check(files)) == ["fsdp.py"]


def test_among_many_scripts_those_that_reach_the_trainer_are_checked(check):
    library = """
        import lightning
        def score(): return 1
        def apply(function): function()
        class Runner:
            def run(self): lightning.Trainer(strategy=self.name, gradient_clip_val=1).fit(None)
        def make(name):
            runner = Runner()
            runner.name = name
            return runner
    """
    files = {"library.py": library}
    for number in range(5):
        files[f"score{number}.py"] = "import library\nif __name__ == '__main__': library.score()"
    files["train.py"] = "from library import *\nif __name__ == '__main__': apply(make('fsdp').run)"
    report = check(files)
    assert [finding.rule for finding in report.findings] == ["fsdp-norm-clipping"]
    assert sorted(report.files) == ["library.py", "train.py"]
