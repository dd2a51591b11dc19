"""The base classes of the Preflight callbacks, which reach one verdict on all ranks."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from zdoctor.api.check import CheckReport, Names, listed
from zdoctor.api.checker import CheckOptions
from zdoctor.frontends.live.locations import caller
from zdoctor.model.errors import PreflightError
from zdoctor.model.findings import SEVERITIES, CheckResult, Finding, require_fail_on
from zdoctor.model.probe import named_ranks
from zdoctor.rules.registry import all_rules
from zdoctor.rules.runner import rule_names

if TYPE_CHECKING:
    from zdoctor.api.live import LiveCheck


class PreflightBase:
    """The options and the cross-rank reporting that all Preflight callbacks share.

    A callback can be pickled into a user's checkpoint, so its attribute names must not change.
    """

    def __init__(self, fail_on: str = "error", ignore: Names = ()) -> None:
        """Configure the check.

        Args:
            fail_on: The lowest severity that stops the job: "error", "warning" or "never".
            ignore: The names of rules to skip.
        """
        require_fail_on(fail_on)
        self.fail_on, self.ignore = fail_on, sorted(rule_names(listed(ignore), all_rules()))
        # None until the job has started.
        self.report: CheckReport | None = None
        self._at = caller()
        self._live_check: LiveCheck | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_live_check": None}

    def _begin(self, *objects: Any) -> LiveCheck:
        from zdoctor.api.live import LiveCheck

        live_check = LiveCheck(objects, self._at, CheckOptions(ignore=self.ignore))
        live_check.read(is_running=True)
        return live_check

    def _report_or_raise(self, local: CheckResult, is_last: bool) -> None:
        """Merge the results of all ranks, so that either every rank raises or none does."""
        self.report = report = CheckReport(**vars(_merge_results(all_gather(local))))
        if report.fails(self.fail_on):
            raise PreflightError(report)
        if is_last and _rank() == 0:
            print(f"zdoctor preflight:\n{report.to_text()}", end="", file=sys.stderr, flush=True)


def _group() -> Any:
    module = sys.modules["torch"].distributed
    return module if module.is_available() and module.is_initialized() else None


def _rank() -> int:
    return int(_group().get_rank()) if _group() else 0


def all_gather(item: Any) -> list[Any]:
    """Return the `item` of every rank, in rank order. All ranks must call this."""
    items = [item] * (_group().get_world_size() if _group() else 1)
    if len(items) > 1:
        _group().all_gather_object(items, item)
    return items


def _merge_results(results: Sequence[CheckResult]) -> CheckResult:
    """Merge one result per rank. A finding that rank 0 does not have names its ranks."""
    ranks: dict[object, list[int]] = {}
    findings: dict[object, Finding] = {}
    for rank, result in enumerate(results):
        for finding in result.findings:
            findings.setdefault(key := (finding.rule, finding.at, finding.message), finding)
            ranks.setdefault(key, []).append(rank)
    labelled = [
        finding._replace(message=f"On {named_ranks(ranks[key])}: {finding.message}")
        if 0 not in ranks[key]
        else finding
        for key, finding in findings.items()
    ]
    return results[0]._replace(
        findings=sorted(labelled, key=lambda finding: SEVERITIES.index(finding.severity)),
        undecided=[*dict.fromkeys(item for each in results for item in each.undecided)],
        unchecked=[*dict.fromkeys(item for each in results for item in each.unchecked)],
        excerpts={at: text for each in results for at, text in each.excerpts.items()},
    )


class LightningPreflightBase(PreflightBase):
    """Preflight's hooks for both the `lightning` and the `pytorch_lightning` package.

    The settings are checked in `setup`, before the strategy can fail on them. The checkpoint is
    tested at the first batch, when the model is wrapped and every callback has started.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        loaders = trainer.fit_loop._data_source.instance
        live_check = self._begin(trainer, pl_module, None if loaders is pl_module else loaders)
        # These rules wait for the first batch, where real pickling gives a more reliable answer.
        result = live_check.result()
        early = [each for each in result.findings if each.rule not in _DEFERRED_RULES]
        self._report_or_raise(result._replace(findings=early), is_last=False)
        self._live_check = live_check

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        live_check, self._live_check = self._live_check, None
        if live_check:
            digests = all_gather(
                import_module("zdoctor.instrument.recorders.batches").digest(batch)
            )
            is_same = None if None in digests else len(digests) > 1 and len(set(digests)) == 1
            live_check.update_from_running(is_same)
            live_check.check_saving(is_running=True)
            self._report_or_raise(live_check.result(), is_last=True)


_DEFERRED_RULES = ("checkpoint-state-unpicklable", "hparams-hold-module")
