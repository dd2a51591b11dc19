"""An abstract interpreter that works out what a Python program would pass to a framework.

It walks the syntax tree, and imports and executes nothing. Each value is a `Node` that records its
source location: plain data (`zdoctor.parsers.tree`), a function, class or instance (`objects`), or
an `UnknownNode` if only a real run could compute it. When a condition is unknown, both branches are
interpreted from the same state and their writes are merged (`heap`), so a variable on which they
disagree becomes an unknown that lists its possible values. Unknown values carry taints, which
record what they were computed from, such as the rank or the loss (`taint`). The user's own modules
are interpreted too. Any other import is only a dotted name, and its behaviour comes from a
`PackageStub`: this package has stubs for the builtins, the standard library and argparse, and the
frontends add one for each framework. Steps, call depth, loop iterations and the sizes of values are
all limited. A program that exceeds the step limit is reported as not checked; past the other
limits, a value becomes unknown.

Start reading at `Interpreter` in `interpreter`, then `statements` and `expressions`.
"""
