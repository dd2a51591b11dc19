"""Rules for files that the job cannot find or parse."""

from collections.abc import Iterator

from zdoctor.model.setup import Setup
from zdoctor.rules.autofix import values
from zdoctor.rules.base import Violation, rule


@rule("error", "files", fixes="safe or unsafe")
def unparsable_file(setup: Setup) -> Iterator[Violation]:
    """A file cannot be parsed by the program that will read it.

    DeepSpeed parses its config as Hjson, which allows comments, trailing commas and a byte-order
    mark. Lightning, Transformers, Accelerate and ESPnet parse the same file as strict JSON, and
    reject all three. A shell script is reported if `bash -n` refuses it, or if it was saved with
    Windows line endings. Hostfiles are checked too.
    """
    for problem in setup.unparsable_files:
        message = f"The file is {problem.message}. The job fails as soon as it reads it."
        yield Violation(
            message,
            f"{problem.fix}.",
            [(problem.at, "here")],
            autofix=values.repair_syntax(problem),
        )


@rule("warning", "files")
def missing_file(setup: Setup) -> Iterator[Violation]:
    """A config or a script that the job refers to does not exist.

    zdoctor looks for the file in the working directory, then in the referring file's directory and
    its parents. This is only a warning, because the file may exist on the machine where the job
    runs.
    """
    for problem in setup.missing_files:
        yield Violation(
            f"{problem.message} was not found, so it was not checked. If the job cannot find it "
            "either, it fails at start-up.",
            f"{problem.fix}.",
            [(problem.at, "referenced here")],
        )
