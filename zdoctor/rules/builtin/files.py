"""Files that the job cannot open."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.rules.autofix import values
from zdoctor.rules.base import Violation, rule


@rule("error", "files", fixes="safe or unsafe")
def unparsable_file(setup: Setup) -> Iterator[Violation]:
    """A file cannot be parsed by the program that will read it.

    DeepSpeed reads Hjson, with comments, trailing commas and a byte-order mark. Lightning reads the
    same file as strict JSON, and refuses all three; so do Transformers, Accelerate and ESPnet.
    Hostfiles and the line ends of shell scripts are checked too.
    """
    for violation in setup.unparsable_files:
        message = f"The file is {violation.message}. The job fails as soon as it reads it."
        yield Violation(
            message, f"{violation.fix}.", [(violation.at, "here")], autofix=values.syntax(violation)
        )


@rule("warning", "files")
def missing_file(setup: Setup) -> Iterator[Violation]:
    """A config that the setup refers to is not there.

    It is looked for from the working directory, then from the referring file's folder and its
    parents. This is only a warning, since the job's machine may have a file that this one lacks.
    """
    for violation in setup.missing_files:
        yield Violation(
            f"{violation.message} was not found, so it was not checked. If the job cannot find it "
            "either, it fails at start-up.",
            f"{violation.fix}.",
            [(violation.at, "named here")],
        )
