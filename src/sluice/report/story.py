"""What happened to the batch, stage by stage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from sluice.report.text import plural

if TYPE_CHECKING:
    from sluice.stages.run import Outcome

State = Literal["ok", "warning", "stop", "skipped"]
_STAGES = ("ingest", "detect", "wash", "sanitize", "fine-tune", "evaluate", "gate", "promote")


@dataclass(frozen=True)
class Step:
    name: str
    state: State
    text: str
    seconds: float | None


def _events(outcome: Outcome) -> Iterator[tuple[str, State, str]]:
    batch, screening, evaluation = outcome.batch, outcome.screening, outcome.evaluation
    read = f"{plural(batch.rows - batch.rejected, 'image')} read"
    yield (
        ("ingest", "warning", f"{read}, {batch.rejected:,} rejected")
        if batch.rejected
        else ("ingest", "ok", read)
    )
    if screening:
        alarms, counts = screening.alarms, screening.counts
        state: State = "stop" if any(alarm.blocks for alarm in alarms) else "warning" if alarms else "ok"
        yield "detect", state, plural(len(alarms), "alarm") if alarms else "No alarm"
        washed = counts.get("washed", 0)
        yield "wash", "ok", f"{plural(washed, 'image')} repaired" if washed else "None repaired"
        yield "sanitize", "ok", f"{counts.get('quarantined', 0):,} quarantined"
        if evaluation:
            yield "fine-tune", "ok", f"With {plural(screening.survivors.count, 'new image')}"
    if evaluation:
        state = "stop" if any(loss.shown for loss in evaluation.losses) else "ok"
        yield "evaluate", state, f"{evaluation.accuracy_before:.1%} → {evaluation.accuracy_after:.1%}"
    if failed := sum(not check.passed for check in outcome.checks):
        yield "gate", "stop", f"{failed} of {plural(len(outcome.checks), 'expectation')} failed"
    elif outcome.checks:
        yield "gate", "ok", f"{plural(len(outcome.checks), 'expectation')} passed"
    if outcome.decision == "promoted":
        yield "promote", "ok", f"Version {outcome.version}"
    else:
        yield "promote", "skipped", f"Version {outcome.version} stays"


def steps(outcome: Outcome) -> list[Step]:
    events = {
        name: Step(name, state, text, outcome.seconds.get(name)) for name, state, text in _events(outcome)
    }
    return [events.get(name, Step(name, "skipped", "Not run", None)) for name in _STAGES]
