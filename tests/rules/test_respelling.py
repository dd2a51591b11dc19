"""A finding depends on what a program does, not on its own names, its strings or its dead code."""

import ast
import re
import shutil

import pytest
import yaml
from support import ROOT

import zdoctor
from zdoctor.frontends import code
from zdoctor.rules.registry import RULES

WITH_PYTHON = {
    name: r for name, r in RULES.items() if any((ROOT / r.evidence / "bad").rglob("*.py"))
}


def own_names(trees, other_text):
    """Return the variables, functions and classes that nothing else refers to by name."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    defined = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    defined |= {n.arg for n in nodes if isinstance(n, ast.arg)}
    defined |= {n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    # A framework knows a class's members and their parameters, and a config may name a class.
    members = [line for n in nodes if isinstance(n, ast.ClassDef) for line in n.body]
    kept = {getattr(line, "name", "") for line in members}
    for line in members:
        part = line.args if isinstance(line, ast.FunctionDef) else line
        kept |= {getattr(n, "id", None) or getattr(n, "arg", "") for n in ast.walk(part)}
    kept |= {n.arg for n in nodes if isinstance(n, ast.keyword)}
    kept |= {n.attr for n in nodes if isinstance(n, ast.Attribute)}
    kept |= {n.asname or n.name.partition(".")[0] for n in nodes if isinstance(n, ast.alias)}
    kept |= {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    strings = [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
    return sorted(defined - kept - set(re.findall(r"\w+", " ".join([other_text, *strings]))))


def respell(folder, words):
    """Rename the folder's own names, and add `words` as a string, as variables and as dead code."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    trees = {path: ast.parse(path.read_text()) for path in files if path.suffix == ".py"}
    others = " ".join(path.read_text(errors="replace") for path in files if path not in trees)
    renamed = {name: f"x{n}" for n, name in enumerate(own_names(trees.values(), others))}
    calls = "".join(f"    thing.{word}({word}=1)\n    {word} = 1\n" for word in words)
    noise = f"_note = {' '.join(f'runs/{word}()' for word in words)!r}\n"
    noise += f"def _never_called(thing):\n{calls}    pass\n"
    for path, tree in trees.items():
        for node in ast.walk(tree):
            field = {ast.Name: "id", ast.arg: "arg"}.get(type(node), "name")
            if isinstance(node, ast.Name | ast.arg | ast.FunctionDef | ast.ClassDef):
                setattr(node, field, renamed.get(getattr(node, field), getattr(node, field)))
        path.write_text(noise + ast.unparse(tree))


@pytest.mark.parametrize("rule", WITH_PYTHON.values(), ids=WITH_PYTHON)
def test_the_bad_example_is_still_reported_when_respelled(rule, tmp_path, monkeypatch):
    folder = tmp_path / rule.evidence / "bad"
    shutil.copytree(
        ROOT / rule.evidence / "bad", folder, ignore=shutil.ignore_patterns("__pycache__")
    )
    for shared in (ROOT / "rules").iterdir():
        if not (tmp_path / "rules" / shared.name).exists():
            (tmp_path / "rules" / shared.name).symlink_to(shared)
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    evidence = yaml.safe_load((ROOT / rule.evidence / "evidence.yaml").read_text())
    options = {"gpus": 2, **evidence.get("check", {})}

    # The misleading words are those that the rule and the frontends ask about for this example.
    asked, matcher = {"lora", "peft", "seed", "add_argument", "broadcast"}, code._matcher
    monkeypatch.setattr(code, "_matcher", lambda names: asked.update(names) or matcher(names))
    [before] = [f for f in zdoctor.check(folder, **options).findings if f.rule == rule.name]
    words = {word for name in asked for word in re.findall(r"[A-Za-z_]\w+", name)} - {"False"}
    if rule.name != "unparsable-file":
        respell(folder, sorted(words))
    [after] = [f for f in zdoctor.check(folder, **options).findings if f.rule == rule.name]
    assert (after.rule, after.severity, after.at.path) == (
        before.rule,
        before.severity,
        before.at.path,
    )


def test_nothing_decides_by_searching_the_programs_text():
    """`Setup.mentions` remains for plugins. `Setup.uses` needs it only to skip a slow search."""
    sources = (path for path in (ROOT / "zdoctor").rglob("*.py"))
    users = {path.name for path in sources if ".mentions(" in path.read_text()}
    assert users == {"program.py", "code.py"}
