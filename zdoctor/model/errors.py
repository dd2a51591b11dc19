"""The one exception that users are meant to see."""


class UsageError(Exception):
    """Nothing could be checked or run. The message is one sentence; the exit code is 2."""
