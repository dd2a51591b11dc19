"""An abstract interpreter that lists the commands a shell script would run, fully expanded.

Nothing is executed. `parser` and `words` turn the script into the tree of `syntax`. Each value is a
`Text`: a list of pieces that record where they were written. A part that only a real run could
compute, such as `$(hostname)`, is a `Hole`, which appears in the text as a placeholder number
(`text`). When a condition is unknown, every branch is interpreted on a copy of the `state`. A
variable on which the branches disagree becomes a hole, and the commands inside them are marked as
uncertain. Loops, functions, `source`, `eval`, `bash -c`, `sbatch` and other scripts are followed,
and the `builtins` and a few text `utilities` are modelled. Any other command is only recorded, with
its environment, for the frontends to read. Steps, nesting and the length of values are limited, and
a script that exceeds a limit is reported as not checked.

Start reading at `interpret` in `reader`. Its class handles control flow, and extends `runner`
(simple commands), `children` (other scripts), `builtins` and `expansion` (words), in that order.
"""
