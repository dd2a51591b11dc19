"""Which scripts the parser refuses, compared with `bash -n`."""

import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zdoctor.interpreter.shell.parser import parse

SCRIPT = """\
#!/bin/bash
usage() { echo "usage: $0 [-n N]" >&2; exit 1; }
function join { local IFS=$1; shift; echo "$*"; }
ARGS=(--lr 1e-4  # the peak
  --name "a b" ${EXTRA:+--extra "$EXTRA"})
while [[ $# -gt 0 && "$1" != -- ]]; do
  case "$1" in
    -n|--nodes) N=$2; shift ;;
    (--x=*) X=${1#*=} ;&
    *) usage
  esac
  shift
done
for ((i = 0; i < N; i++)); do echo $((i * (2 + 1))) `date +%s`; done > log 2>&1
if [ -z "${A[0]}" ]; then A=$(ls | head -n 1); elif ! (cd x && make); then :; else B='$x'; fi
for host in $(cat <(hosts)); do ssh "$host" "echo \\"$(hostname)\\"" & done
cat <<-END | tee ds.json
	{"stage": $STAGE}
	END
until [[ $X =~ ^(a|b)+$ ]]; do read -r X <<< $'a\\tb'; done
srun torchrun \\
  train.py "${ARGS[@]}" || { echo failed; exit 1; }
"""
TOKENS = re.findall(r"\w+|\s|.", SCRIPT)
INSERTED = ["", *"\"'`(){};&|<>\\\n#$! ", " fi ", " done ", " then ", "$(", "${", " [[ ", ";;"]


def is_refused_by_bash(text):
    """At an error inside `[[ ]]` or `for (( ))`, bash stops reading and still exits with 0."""
    done = subprocess.run(["bash", "-nv"], input=f"{text}\n\n#end\n".encode(), capture_output=True)
    return bool(done.returncode) or b"#end" not in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        SCRIPT,
        "if a; then b; fi; fi",
        "if a; then\n# nothing\nfi",
        "if a\n b\nfi",
        "for a in 1 2 do b; done",
        "{ a }",
        "{ a; } > b; (c) | { d; }",
        "a &; b",
        "a \\\n\n  | b",
        "a |\n\n b &&\n c",
        "a > ",
        "A=<your path>",
        "A=<your path> b",
        "A = (1 2)",
        "python train.py model.size=(1,2)",
        "echo it's",
        "a # it's",
        "cat <<END\nit's\n",
        "ls !(a)",
        "[[ a == @(a|b) ]]",
        "[[ a b ]]",
        "a \\",
        "f()\n{\n a\n}",
        "f() a",
        "time ! a; coproc b",
    ],
)
def test_a_script_is_refused_exactly_if_bash_refuses_it(text):
    assert (parse(text).error is not None) == is_refused_by_bash(text)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(range(len(TOKENS))), st.sampled_from(INSERTED))
def test_a_damaged_script_is_refused_exactly_if_bash_refuses_it(index, inserted):
    text = "".join([*TOKENS[:index], inserted, *TOKENS[index + 1 :]])
    assert (parse(text).error is not None) == is_refused_by_bash(text)


def test_extended_globs_are_accepted_once_they_are_turned_on():
    assert parse("shopt -s extglob\nrm !(keep)").error is None
