"""A run's outcome as plain data: the object that `--json` prints. Imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, get_args

from sluice.defence.records import Action

if TYPE_CHECKING:
    from sluice.stages.run import Outcome
    from sluice.store.dataset import Dataset

ACTIONS: tuple[Action, ...] = get_args(Action)
REPORT_NAME = "report.html"


def headline(outcome: Outcome) -> str:
    """Return the decision in a few words."""
    return {
        "promoted": f"Promoted as version {outcome.version}",
        "would-promote": "Would be promoted",
        "blocked": "Blocked",
        "unchanged": f"Unchanged at version {outcome.version}",
        "scanned": "Scanned",
    }[outcome.decision]


def summary(dataset: Dataset, outcome: Outcome) -> dict[str, Any]:
    """Return the outcome as JSON-safe data. What a run did not get to is `None` or empty."""
    screening, evaluation = outcome.screening, outcome.evaluation
    return {
        "decision": outcome.decision,
        "reason": outcome.reason,
        "dataset": outcome.dataset,
        "version": outcome.version,
        "run": outcome.run_id,
        "batch": {"id": outcome.batch.id, "name": outcome.batch.name, "images": outcome.batch.rows},
        "counts": {action: screening.counts.get(action, 0) for action in ACTIONS} if screening else {},
        "poisoned_share": screening.poisoned_share if screening else None,
        "alarms": [
            {**alarm.model_dump(mode="json", exclude={"pictures"}), "blocks": alarm.blocks}
            for alarm in (screening.alarms if screening else ())
        ],
        "notes": list(dict.fromkeys(outcome.batch.notes + (screening.notes if screening else ()))),
        "accuracy_before": evaluation.accuracy_before if evaluation else None,
        "accuracy_after": evaluation.accuracy_after if evaluation else None,
        "checks": [check.model_dump() for check in outcome.checks],
        "seconds": {stage: round(seconds, 3) for stage, seconds in outcome.seconds.items()},
        "verdicts": dataset.store.url(screening.verdicts.key) if screening else None,
        "report": dataset.store.url(dataset.run_key(outcome.run_id, REPORT_NAME)),
    }
