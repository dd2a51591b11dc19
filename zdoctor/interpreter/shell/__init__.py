"""An abstract interpreter that lists the commands a shell script would run, fully expanded.

tree-sitter parses the script, and nothing is executed. Each value is a `Text`: a list of pieces
that record where they were written. A part that only a real run could compute, such as
`$(hostname)`, is a `Hole`, which appears in the text as a placeholder number (`text`). When a
condition is unknown, every branch is interpreted on a copy of the variables. A variable on which
the branches disagree becomes a hole, and the commands inside them are marked as uncertain. A loop's
body is interpreted once. Functions, `source`, `eval`, `bash -c` and other scripts are interpreted
too, and a few builtins such as `cd` and `shift` are modelled. Any other command is only recorded,
with its environment, for the frontends to read. Steps, nesting and the length of values are
limited, and a script that exceeds a limit is reported as not checked.

Start reading at `interpret` in `reader`. Its class handles control flow, and extends `runner`
(simple commands), which extends `expansion` (words).
"""
