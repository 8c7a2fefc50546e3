"""The stages as Prefect tasks. They take and return references into the store."""

from sluice.defence.records import Detection, Screening, Washing
from sluice.model.records import Evaluation, Model
from sluice.records import Batch
from sluice.stages import detect as _detect
from sluice.stages import evaluate as _evaluate
from sluice.stages import expectations
from sluice.stages import fine_tune as _fine_tune
from sluice.stages import ingest as _ingest
from sluice.stages import promote as _promote
from sluice.stages import sanitize as _sanitize
from sluice.stages import wash as _wash
from sluice.stages.run import Check, Run
from sluice.stages.screening.candidates import Candidates
from sluice.store.errors import LostRace
from sluice.store.manifest import Manifest
from sluice.tasks.cluster import spread
from sluice.tasks.gpu import device_slot
from sluice.tasks.stage import log, stage


@stage("ingest", (0, 15))
def ingest(run: Run, source: str) -> Batch:
    guard = run.dataset.current().guard
    with spread(run.settings, gpu=False) as mapper:
        batch = _ingest.ingest(run, source, working_size=guard.working_size, mapper=mapper)
    log(f"Run {run.id}: {batch.rows:,} inputs, of which {batch.rejected:,} cannot be read.")
    return batch


@stage("ingest-suite", (15, 18))
def check_ingest(run: Run, base: Manifest, batch: Batch) -> tuple[Check, ...]:
    return _logged(expectations.check_ingest(run, base, batch))


@stage("detect", (18, 65))
def detect(run: Run, base: Manifest, batch: Batch) -> Detection:
    log(f"Screening against version {base.version}.")
    with spread(run.settings, gpu=True) as mapper:
        return _detect.detect(Candidates(run, base, batch), mapper=mapper)


@stage("wash", (65, 78))
def wash(run: Run, base: Manifest, batch: Batch, detection: Detection) -> Washing:
    with spread(run.settings, gpu=True) as mapper:
        washing = _wash.wash(Candidates(run, base, batch), detection, mapper=mapper)
    log(f"Washed {sum(partition.rows for partition in washing.partitions):,} images.")
    return washing


@stage("sanitize", (78, 84))
def sanitize(run: Run, base: Manifest, batch: Batch, detection: Detection, washing: Washing) -> Screening:
    with device_slot(run.settings):
        screening = _sanitize.sanitize(Candidates(run, base, batch), detection, washing)
    log(", ".join(f"{count:,} {action}" for action, count in screening.counts.items()))
    return screening


@stage("fine-tune", (84, 92))
def fine_tune(run: Run, base: Manifest, screening: Screening) -> Model:
    if not screening.survivors.count:
        log("No image would be added, so the current model stands.")
        return base.model
    with device_slot(run.settings):
        return _fine_tune.fine_tune(run, base.guard, (*base.segments, screening.survivors), start=base.model)


@stage("evaluate", (92, 94))
def evaluate(run: Run, base: Manifest, candidate: Model) -> Evaluation:
    evaluation = _evaluate.evaluate(run, base, candidate)
    log(f"Accuracy on the holdout: {evaluation.accuracy_before:.1%} -> {evaluation.accuracy_after:.1%}.")
    return evaluation


@stage("gate-suite", (94, 96))
def check_gate(
    run: Run, base: Manifest, batch: Batch, screening: Screening, evaluation: Evaluation
) -> tuple[Check, ...]:
    return _logged(expectations.check_gate(run, base, batch, screening, evaluation))


@stage("promote", (96, 98))
def promote(run: Run, base: Manifest, batch: Batch, screening: Screening, model: Model) -> Manifest | None:
    """Return the new version, or None if another run made it first."""
    try:
        return _promote.promote(run, base, batch, screening, model)
    except LostRace as lost:
        log(str(lost))
        return None


def _logged(checks: tuple[Check, ...]) -> tuple[Check, ...]:
    log(f"{sum(check.passed for check in checks)} of {len(checks)} checks passed.")
    for check in checks:
        if not check.passed:
            log(f"Failed {check.name}: {check.message}")
    return checks
