"""A scan: ingest to sanitize, without Prefect, the suites or a promotion."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sluice.defence.records import Screening
from sluice.records import Batch
from sluice.settings import Settings
from sluice.stages.detect import detect
from sluice.stages.ingest import ingest
from sluice.stages.overlap import measuring
from sluice.stages.report import publish
from sluice.stages.run import Outcome, Run
from sluice.stages.sanitize import sanitize
from sluice.stages.screening.candidates import Candidates
from sluice.stages.wash import wash
from sluice.store.manifest import Manifest


def screen(run: Run, base: Manifest, batch: Batch, seconds: dict[str, float] | None = None) -> Screening:
    """Detect, wash and sanitize, and note in `seconds` how long each took."""
    seconds = {} if seconds is None else seconds
    with _timed(seconds, "detect"):
        candidates = Candidates(run, base, batch)
        detection = detect(candidates)
    with _timed(seconds, "wash"):
        washing = wash(candidates, detection)
    with _timed(seconds, "sanitize"):
        return sanitize(candidates, detection, washing)


def scan(settings: Settings, source: Any) -> Outcome:
    run, seconds = Run.start(settings), dict[str, float]()
    base = run.dataset.current()
    with _timed(seconds, "ingest"), measuring(run, base.guard) as written:
        batch = ingest(run, source, working_size=base.guard.working_size, written=written)
    screening = screen(run, base, batch, seconds)
    passed = f"{screening.survivors.count:,} of {batch.rows:,} images passed screening."
    outcome = Outcome(
        run_id=run.id,
        dataset=base.dataset,
        started_at=run.started_at,
        decision="scanned",
        reason=next((alarm.message for alarm in screening.alarms if alarm.blocks), passed),
        version=base.version,
        batch=batch,
        screening=screening,
        seconds=seconds,
        settings=settings.recorded(),
    )
    publish(run, outcome)
    return outcome


@contextmanager
def _timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - start
