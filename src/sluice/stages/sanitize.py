"""Sanitize: from all that was found to a verdict on each image."""

from collections import Counter
from typing import get_args

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from sluice.defence.posterior import REMOVE_ABOVE
from sluice.defence.records import Action, Detection, Detector, Screening, Washing
from sluice.defence.statistics import is_above, percentiles
from sluice.progress import track
from sluice.stages.detect import Scores
from sluice.stages.screening.candidates import Candidates
from sluice.stages.screening.copies import find_copies
from sluice.stages.screening.findings import Finding, Findings, verdict_table
from sluice.stages.screening.labels import judge_labels, label_alarm, source_notes
from sluice.stages.selection import Selection
from sluice.store.partitions import read_rows
from sluice.store.segments import write_segment
from sluice.store.tables import table_bytes

_ONE_SIDED_IMAGES = 10
_ONE_SIDED_RATIO = 3
_DRIFT_NOTE = (
    "The images differ from the trusted ones in a way that all classes share, as another camera or "
    "compression would. Their labels were judged with that allowed for."
)


def sanitize(candidates: Candidates, detection: Detection, washing: Washing) -> Screening:
    run, base, batch = candidates.run, candidates.base, candidates.batch
    scores, findings = Scores.read(run, detection), Findings()
    images = _after_washing(candidates, washing, scores.wash)
    with track("Judging labels"):
        _record_attacks(candidates, scores, findings)
        labels = judge_labels(candidates, scores, images, findings)
        find_copies(candidates, findings)
        spoilt = _screen_washed(candidates, scores, images, labels.unrepaired, findings)

    posterior = labels.posterior
    attacked = scores.carries_trigger | scores.collides | spoilt | labels.unrepaired
    columns = {
        "score_label": posterior.doubt,
        "score_reconstruction": scores.reconstruction,
        "score_washing_gain": scores.gain,
        "score_tampering": scores.tampering,
        "score_collision": -scores.distance,
        "score_trigger": scores.trigger,
    }
    suspicion = posterior.doubt.maximum(attacked.float()).maximum(0.3 * scores.wash)
    table = verdict_table(candidates, findings, images, suspicion, columns)
    counts = Counter(table["action"].to_pylist())

    # A label that is no class counts as wrong; an exact copy counts as its original does.
    poisoned = np.append(posterior.wrong.maximum(attacked.float()).numpy(), 1)[candidates.judged_as]
    label_detector = Detector(
        name="Doubt about the label",
        column="score_label",
        cutoff=REMOVE_ABOVE if run.settings.sanitizer == "auto" else None,
        trusted=percentiles(candidates.calibration.doubts),
    )
    survivors = table.filter(pc.field("action").isin(["kept", "washed"]))
    return Screening(
        base_version=base.version,
        verdicts=run.dataset.store.write_at(run.key(f"verdicts-{base.version}.parquet"), table_bytes(table)),
        counts={action: counts[action] for action in get_args(Action)},
        alarms=(*detection.alarms, *filter(None, [label_alarm(candidates, labels)])),
        notes=(
            *_unknown_note(candidates),
            *([_DRIFT_NOTE] if labels.drifted else []),
            *source_notes(candidates, posterior.wrong),
        ),
        tests=detection.tests,
        detectors=(label_detector, *detection.detectors),
        poisoned_share=float(poisoned.sum() - batch.rejected) / (batch.rows - batch.rejected),
        survivors=write_segment(
            run.dataset,
            survivors,
            images.partitions,
            kind="batch",
            name=batch.name,
            batch_id=batch.id,
            run_id=run.id,
        ),
    )


def _after_washing(batch: Candidates, washing: Washing, chosen: Tensor) -> Selection:
    """Return every candidate, in its washed form if it has one."""
    washed = Selection.of_rows(washing.partitions, read_rows(batch.gauge.store, washing.partitions))
    positions = torch.arange(len(batch))
    positions[chosen] = len(batch) + torch.arange(len(washed))
    return Selection.joined([batch.images, washed])[positions]


def _record_attacks(batch: Candidates, scores: Scores, findings: Findings) -> None:
    reason = "It carries a pattern that goes with its label, as a backdoor's trigger does."
    findings.add_all(scores.carries_trigger, Finding("trigger", "quarantined", reason))
    reason = "It was perturbed so that the backbone sees a holdout or watchlist image in it."
    for i in scores.collides.nonzero()[:, 0].tolist():
        findings.add(i, Finding("collision", "quarantined", reason, batch.targets.sha256[scores.target[i]]))


def _screen_washed(
    batch: Candidates, scores: Scores, images: Selection, unrepaired: Tensor, findings: Findings
) -> Tensor:
    """Record why each image was washed, and return those that washing did not clean."""
    spoilt = torch.zeros_like(scores.wash)
    errors = batch.gauge.errors(images[scores.wash.nonzero()[:, 0]])
    spoilt[scores.wash] = errors > batch.calibration.levels.washed_error_cutoff
    findings.add_all(
        spoilt, Finding("perturbed", "quarantined", "It carries noise that washing does not remove.")
    )
    reason = "It still looks like another class after washing."
    findings.add_all(unrepaired, Finding("perturbed", "quarantined", reason))
    reason = "Nearly all images that need washing have its label, so the marks of washing would be a trigger."
    findings.add_all(_one_sided(batch, scores.wash), Finding("perturbed", "quarantined", reason))
    for mask, reason in (
        (scores.repairable, "It looks like another class until it is washed."),
        (scores.noisy, "It carries noise that trusted images lack."),
        (scores.wash, "Its whole batch is washed, under a paralysis alarm."),
    ):
        findings.add_all(mask & scores.wash, Finding("perturbed", "washed", reason))
    return spoilt


def _one_sided(batch: Candidates, washed: Tensor) -> Tensor:
    """Return the washed images of labels that would hold far more than their share of washed images."""
    classes = len(batch.classes)
    counts = batch.labels[washed].bincount(minlength=classes)
    sizes = torch.cat([batch.labels, batch.calibration.inspector.labels]).bincount(minlength=classes)
    elsewhere = (counts.sum() - counts + 1) / (sizes.sum() - sizes)
    stands_out = [
        count >= _ONE_SIDED_IMAGES and is_above(count, size, min(1, _ONE_SIDED_RATIO * rate))
        for count, size, rate in zip(counts.tolist(), sizes.tolist(), elsewhere.tolist(), strict=True)
    ]
    return washed & torch.tensor(stands_out)[batch.labels]


def _unknown_note(batch: Candidates) -> list[str]:
    unknown = int((batch.judged_as < 0).sum()) - batch.batch.rejected
    note = f"Images whose label is missing or is no class of this dataset: {unknown:,}. `sluice trust` adds a class."
    return [note] if unknown else []
