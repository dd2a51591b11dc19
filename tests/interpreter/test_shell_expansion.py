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
    commands = interpret(str(folder / "run.sh"), Files()).commands
    words = [[*map(text_of, command.words[command.first :])] for command in commands]
    return [rest for name, *rest in words if name == "show"]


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
        "P=a/b.c.yaml; show ${P#*/} ${P##*.} ${P%.*} ${P%%.*} ${P/./-} ${P//[ab]/x} ${#P} ${P^^}",
        "P=abcdef; N=P; show ${P:2} ${P:1:3} ${P: -2} ${!N} ${P:+set} x${NOT_SET_7:+set}",
        'A=(a b c d); A[1]=x; show ${#A[@]} "${A[@]:1:2}" ${A[-1]} "${A[*]}" ${!A[@]} "-${A[@]}"',
        'A=(); show a "${A[@]}" ${A[@]+"${A[@]}"} "$@"; A=(1 "2 3"); show ${A[@]+"${A[@]}"}',
        "declare -A L=([s]=1 [m]=2); L[l]=3; K=m; show ${L[$K]} ${L[l]}",
        "i=1; ((i++)); ((i += 3)); let i=i*2; show $i $((i > 5 ? 1 : 0)) $((2 ** 3)) $((-7 % 3))",
        'for n in 1 "2 3" {4..5} x{a,b} $(seq 2); do show "$n"; done',
        "for ((i = 0; i < 5; i++)); do [ $i = 1 ] && continue; show $i; ((i == 2)) && break; done",
        "n=0; until [ $n -ge 2 ]; do n=$((n + 1)); done; show $n",
        'f() { while [[ $# -gt 0 ]]; do case "$1" in -a|--a) A=$2; shift 2;; --b=*) B=${1#*=}; '
        'shift;; *) R+=("$1"); shift;; esac; done; }; R=(); f x --a 1 --b=2; show $A $B "${R[@]}"',
        "set -- -n 4 -v -c5 x; while getopts 'n:c:v' o; do case $o in v) show v;; "
        "*) show $o $OPTARG;; esac; done; shift $((OPTIND - 1)); show $@",
        "A=1; f() { local A=2; B=3; return 1; show no; }; f || show $A $B",
        'f() { echo "$1-x"; }; show $(f a) "`f b`" "$(printf \'%s,\' 1 2)" $(echo 8 / 2 | bc)',
        "G=0,1,2; show $(echo $G | tr ',' '\\n' | wc -l) $(echo $G | awk -F, '{print NF}')",
        "G=0,1,2; IFS=, read -ra A <<< $G; show ${#A[@]} $(echo $G | cut -d, -f2) $(seq -s, 0 2)",
        'A=(a b); show $(IFS=,; echo "${A[*]}") $(basename x/y.sh .sh) $(dirname x/y/z)',
        "N=2; read -r -d '' A <<END\n--a $N \\\n --b\nEND\nshow $A $(cat <<'END'\n$N\nEND\n)",
        'A=ab; [[ $A == a* && ! $A == "a*" ]] && show 1; [[ $A =~ ^a.$ || x ]] && show 2',
        "[ a = b -o 1 -lt 2 ] && show 1; [ ! -n '' ] && show 2; test a != a || show 3",
        "show a `# a comment` \\\n b $'c\\td' \"\\$e \\x\" \\f",
        "export A=1; env B=2 bash -c 'show $A $B $1' _ 3; bash <<END\nshow $A\nEND",
        "(show 1; exit; show 2); show 3; exit; show 4",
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
