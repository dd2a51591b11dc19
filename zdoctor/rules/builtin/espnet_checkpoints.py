"""Rules for what ESPnet's DeepSpeed trainer does with `keep_nbest_models`."""

from collections.abc import Iterator

from zdoctor.model import run_length
from zdoctor.model.settings import integer
from zdoctor.model.setup import Setup
from zdoctor.model.values import Known, known_or
from zdoctor.rules.base import Violation, label, matches, on, rule


def _counts_kept(setup: Setup) -> list[int]:
    """Return `keep_nbest_models` as a list, if it is set for ESPnet's DeepSpeed trainer."""
    kept = setup.arguments["keep_nbest_models"]
    conditions = (
        setup.framework == "espnet",
        on(setup, "deepspeed"),
        matches(setup.is_distributed),
    )
    if not (isinstance(kept, Known) and all(each is True for each in conditions)):
        return []
    listed = kept.value if isinstance(kept.value, list) else [kept.value]
    return [count for count in map(integer, listed) if count]


@rule("warning", "espnet")
def espnet_best_model_link_dangles(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, ESPnet's link to the best model dangles unless it averages several.

    With a single model to average, ESPnet links to `<N>epoch.pth`, which only its default trainer
    writes. That happens if `keep_nbest_models` is 1, or more than the number of epochs.
    """
    counts, epochs = _counts_kept(setup), known_or(run_length.espnet_epochs(setup), None)
    if counts and epochs and not any(1 < count <= epochs for count in counts):
        yield Violation(
            "ESPnet has only one model to average, so it links the averaged model to an epoch's "
            ".pth file. The DeepSpeed trainer never writes that file, so decoding cannot open it.",
            "set keep_nbest_models to at least 2 and at most max_epoch, or decode from the "
            "checkpoint_<N> folder.",
            [
                *label(setup.arguments["keep_nbest_models"], "the models to average"),
                *label(setup.engine, "DeepSpeed is on"),
            ],
        )


@rule("note", "espnet")
def espnet_keeps_every_checkpoint(setup: Setup) -> Iterator[Violation]:
    """Under DeepSpeed, ESPnet deletes no checkpoint, whatever `keep_nbest_models` is.

    Each holds the optimizer's state as well as the weights.
    """
    counts, epochs = _counts_kept(setup), known_or(run_length.espnet_epochs(setup), None)
    if counts and epochs and epochs > max(counts):
        yield Violation(
            f"keep_nbest_models is {max(counts)}, but ESPnet's DeepSpeed trainer keeps the "
            f"checkpoints of all {epochs} epochs, each with the optimizer's state.",
            "make room for all of them, or delete old checkpoint_<N> folders that are not among "
            "the best.",
            label(setup.arguments["keep_nbest_models"], "the limit"),
        )
