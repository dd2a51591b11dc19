"""The words of a shell command, compared with what bash expands them to."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import write

from zdoctor.interpreter.shell.reader import interpret
from zdoctor.parsers.files import Files
from zdoctor.parsers.tree import text_of


def commands_of(text, folder):
    write(folder, {"run.sh": text})
    commands = interpret(str(folder / "run.sh"), Files(), {}).commands
    return [[text_of(w) for w in c.words[1:]] for c in commands if text_of(c.words[0]) == "show"]


def commands_by_bash(text):
    show = "show() { for each; do printf '%s\\37' \"$each\"; done; echo; }; export -f show\n"
    output = subprocess.run(["bash", "-c", show + text], capture_output=True, text=True).stdout
    return [line.split("\37")[:-1] for line in output.split("\n")[:-1]]


@pytest.mark.parametrize(
    "text",
    [
        "A='1 2'; show $A \"$A\" x${A}y",
        'A=(--a "1 2"); A+=(3); show "${A[@]}" ${A[@]} "${A[1]}"',
        "N=3; show $((N * 2 + 1)) $(($N / 2)) $(expr $N - 1)",
        'show "${NOT_SET_7:-a b}" ${NOT_SET_7:-c}; E=; show "${E:-d}" "${E-e}"',
        'f() { show "$2" $#; shift; show "$@"; }; f a "b c"',
        'A=1; if [ "$A" -gt 1 ]; then show a; elif [[ $A == 1 ]]; then show b; else show c; fi',
        "A=b; case $A in a) show 1;; b|c) show 2;; *) show 3;; esac",
        'A=1; [ -z "$A" ] && show a; [ -z "$A" ] || show b',
        'export A=1; B=2; bash -c "show $B \\$A"; eval "show $B"',
        "show a \\\n  b # c \\\n",
        'A="--a 1 \\\n  --b 2"; show $A',
        "A=1; (A=2); show $A; A+=3; show $A",
    ],
)
def test_words_are_expanded_as_bash_expands_them(text, tmp_path):
    assert commands_of(text, tmp_path) == commands_by_bash(text)


PARTS = st.sampled_from(
    ["a", "--b=", "'c d'", '"e f"', "$A", '"$A"', "${B}", '"x $B"', "$E", '"$E"']
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(PARTS, min_size=1, max_size=3), min_size=1, max_size=3))
def test_any_word_is_expanded_as_bash_expands_it(tmp_path_factory, words):
    line = " ".join("".join(word).replace("$Aa", "${A}a").replace("$Ea", "${E}a") for word in words)
    text = f"A='1 2'; B=3; E=\nshow {line}"
    assert commands_of(text, tmp_path_factory.mktemp("shell")) == commands_by_bash(text)
