"""Functions from a Setup to findings, a module for each topic."""

from zdoctor.rules import batch, clipping, files, keys, optimizers, overrides, pickling, precision
from zdoctor.rules.base import Rule

_TOPICS = (clipping, pickling, optimizers, precision, batch, overrides, keys, files)
RULES: dict[str, Rule] = {
    rule.name: rule for topic in _TOPICS for rule in vars(topic).values() if isinstance(rule, Rule)
}
