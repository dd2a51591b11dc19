"""The one exception that users are meant to see."""


class UsageError(Exception):
    """Nothing could be checked or run. The message is one sentence; the exit code is 2."""


class TrainingError(Exception):
    """The setup has a fault: a finding stopped the run, or a rank failed. The exit code is 1."""
