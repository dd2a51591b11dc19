"""The Python interpreter's limits on file size, steps and the size of values."""

import pytest
from support import found, script

import zdoctor

FAULT = ["error fsdp-norm-clipping"]
NORM_CLIPPING = 'L.Trainer(strategy="fsdp", gradient_clip_val=1)'


def test_an_unreadable_file_is_reported_and_the_others_are_still_checked(check):
    report = check(
        {
            "a.py": script(NORM_CLIPPING + ".fit(Net())"),
            "b.py": "import lightning\n" + "# padding\n" * 250_000,
            "c.py": "import lightning\nlightning.Trainer(devices=2",
            "old_notes.py": "print 'Python 2'\nmain()",
        }
    )
    assert found(report) == [*FAULT, "error unparsable-file"]
    assert [each.path for each in report.unchecked] == ["b.py"]


@pytest.mark.parametrize(
    "code",
    [
        "x = 9 ** 9 ** 9 ** 9\ny = 1 << 10 ** 12\nz = 'a' * 10 ** 12",
        "x = 'ab'\n" + "x = x + x\nx = f'{x}{x}'\nx = x.replace('a', x)\n" * 100,
        "x = [1]\n" + "x = x + x\nx += x\nx = [*x, *x]\n" * 100,
        "x = [0]\n" + "x = [x, x, x, x]\n" * 100 + "x == x\ncopy.deepcopy(x)",
        "def f(n): return f(n + 1) + f(n + 2)\nf(0)",
        "while True:\n    pass",
        "x = {}\nx['x'] = x\nDeepSpeedStrategy(config=x)\ncopy.deepcopy(x)",
    ],
)
def test_nothing_is_evaluated_without_bound(check, code):
    assert found(check({"train.py": script(f"{code}\n{NORM_CLIPPING}")})) == FAULT


def test_functions_that_show_nothing_do_not_use_up_the_steps(check):
    calls = "".join(f"def f{n}():\n" + f"    f{n + 1}()\n" * 9 for n in range(20))
    assert found(check({"train.py": script(f"{calls}f0()\n{NORM_CLIPPING}")})) == FAULT


def test_a_program_that_takes_too_many_steps_is_reported_as_not_checked(check):
    calls = "".join(
        f"def f{n}():\n" + f"    f{n + 1}()\n" * 9 + "    return {}\n" for n in range(20)
    )
    with pytest.raises(zdoctor.UsageError, match="takes more than 400,000 steps"):
        check({"train.py": script(f"{calls}f0()\nL.Trainer()")})
