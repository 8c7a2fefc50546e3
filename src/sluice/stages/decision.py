"""From a run's checks to its decision, and what a decision leaves in the store."""

from collections.abc import Sequence

from sluice.defence.records import Screening
from sluice.model.records import Evaluation
from sluice.records import Batch
from sluice.report.summary import REPORT_NAME
from sluice.report.text import plural
from sluice.stages.evaluate import evaluate
from sluice.stages.promote import earlier_outcome
from sluice.stages.report import publish
from sluice.stages.run import Check, Decision, Outcome, Run
from sluice.store.manifest import Manifest


def judge(
    run: Run,
    base: Manifest,
    batch: Batch,
    screening: Screening,
    evaluation: Evaluation,
    checks: Sequence[Check],
) -> Outcome:
    """Return the outcome of a run that has promoted nothing yet."""
    decision: Decision
    added = screening.survivors.count
    if failed := [check.message for check in checks if not check.passed]:
        more = f" {plural(len(failed) - 1, 'more check')} failed." if len(failed) > 1 else ""
        decision, reason = "blocked", failed[0] + more
    elif added:
        decision, reason = "would-promote", f"{added:,} of {batch.rows:,} images passed the gate."
    else:
        counts = ", ".join(f"{count:,} {action}" for action, count in screening.counts.items() if count)
        decision, reason = "unchanged", f"The batch adds no image: {counts}."
    return Outcome(
        run_id=run.id,
        dataset=base.dataset,
        started_at=run.started_at,
        decision=decision,
        reason=reason,
        version=base.version,
        batch=batch,
        screening=screening,
        evaluation=evaluation,
        checks=tuple(checks),
        seconds={},
        settings=run.settings.recorded(),
    )


def recall(run: Run, batch: Batch) -> Outcome | None:
    """Return the ledger's decision on a batch, and write the report that a killed run still owes."""
    outcome = earlier_outcome(run, batch)
    dataset = run.dataset
    if outcome is None or dataset.store.exists(dataset.run_key(outcome.run_id, REPORT_NAME)):
        return outcome
    entry = dataset.decision(batch.id)
    if entry is None or entry.decision != "promoted":
        publish(run, outcome)
        return outcome
    evaluation = evaluate(run, dataset.version(entry.version - 1), dataset.version(entry.version).model)
    outcome = outcome.model_copy(update={"evaluation": evaluation})
    reason = "The batch passed the gate. Its run was stopped before it wrote this report."
    publish(
        run, outcome.model_copy(update={"decision": "promoted", "version": entry.version, "reason": reason})
    )
    return outcome
