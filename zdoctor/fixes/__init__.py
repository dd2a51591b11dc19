"""Applies the rules' autofixes to the text of JSON and YAML files.

`edits` turns a fix into operations on a `Document`, which builds the new text with `formatting` and
verifies it by parsing it again. `repair` handles files that cannot be parsed, `safety` compares the
jobs before and after a fix, and `disk` writes the result. `zdoctor.api.fix` drives them.
"""
