"""What is amiss with the trusted images, for the person who gave them."""

from collections import Counter

import pyarrow as pa
import torch
from torch import Tensor

from sluice.defence.calibration import Calibration
from sluice.defence.copies import near_copies
from sluice.defence.posterior import REMOVE_ABOVE
from sluice.records import ObjectRef
from sluice.report.text import listed
from sluice.stages.measure import Gauge
from sluice.stages.selection import Labelled
from sluice.stages.trust.trusted import Admitted
from sluice.store.segments import read_members
from sluice.store.tables import write_table

_SCHEMA = pa.schema((name, pa.string()) for name in ("set", "source", "sha256", "label", "finding", "detail"))
_SUMMARIES = {
    "unreadable": "could not be read, and are left out",
    "unlabelled": "have no label, and are left out",
    "duplicate": "are exact copies, and are held once",
    "conflicting-copies": "are exact copies with another label; the first label is used",
    "holdout-overlap": "are both trusted and in the holdout, and are held where they came first",
    "doubtful-label": "have a label that looks wrong",
    "near-copy": "are near copies of other trusted images",
    "near-holdout": "are near copies of holdout images, which flatters the accuracy",
}
_ENOUGH_IMAGES = 2500  # half calibrate the denoiser, and five of those must lie beyond its cut-off
_ENOUGH_PER_CLASS = 20
_WEAK_INSPECTOR = 0.7


def review(
    gauge: Gauge, admitted: Admitted, calibration: Calibration, unseen: Tensor
) -> tuple[ObjectRef, list[str]]:
    """Return a table of findings, and notes that sum it up."""
    classes = admitted.classes
    trusted, holdout = (
        Labelled.of_segments(gauge.store, each, classes) for each in (admitted.trusted, admitted.holdout)
    )
    members = pa.concat_tables(read_members(gauge.store, segment) for segment in admitted.trusted)
    prints, radius = gauge.fingerprints(trusted.images), gauge.models.copy_radius
    found = {
        ("doubtful-label", i): f"It looks like {classes[int(unseen[i].argmax())]!r}."
        for i in (calibration.doubts > REMOVE_ABOVE).nonzero()[:, 0].tolist()
    }
    for i, j in near_copies(prints, prints, radius).tolist():
        if j < i:
            found["near-copy", i] = f"It is nearly {members['source'][j].as_py()!r}."
    for i, j in near_copies(prints, gauge.fingerprints(holdout.images), radius).tolist():
        found["near-holdout", i] = f"It is nearly the holdout image {holdout.sha256[j][:16]}."
    rows = admitted.left_out + [
        members.slice(i, 1).to_pylist()[0] | {"set": "trusted", "finding": finding, "detail": detail}
        for (finding, i), detail in found.items()
    ]
    counts = Counter(row["finding"] for row in rows)
    notes = [
        f"Images that {text}: {counts[finding]:,} (`{finding}` in the review)."
        for finding, text in _SUMMARIES.items()
        if counts[finding]
    ]
    table = write_table(gauge.store, gauge.run.dataset.objects, pa.Table.from_pylist(rows, _SCHEMA))
    if (accuracy := calibration.levels.head_accuracy) < _WEAK_INSPECTOR:
        notes.append(
            f"The backbone gets only {accuracy:.0%} of unseen trusted images right, so many wrong labels will be "
            "missed. Try more trusted images, a larger --image-size or another --backbone."
        )
    return table, [*admitted.notes, *notes, *_shortages(trusted, holdout, classes)]


def _shortages(trusted: Labelled, holdout: Labelled, classes: tuple[str, ...]) -> list[str]:
    def fewer_than(labels: Tensor, enough: int) -> str:
        counts = torch.bincount(labels, minlength=len(classes)).tolist()
        return listed([repr(name) for name, count in zip(classes, counts, strict=True) if count < enough])

    notes = []
    if len(trusted.labels) < _ENOUGH_IMAGES:
        notes.append(
            f"With {len(trusted.labels):,} trusted images, the cut-offs are extrapolated. Reading them off at "
            f"their false-alarm rates takes {_ENOUGH_IMAGES:,}: add more with `sluice trust`."
        )
    if short := fewer_than(trusted.labels, _ENOUGH_PER_CLASS):
        notes.append(
            f"Labels are judged poorly in classes with under {_ENOUGH_PER_CLASS} trusted images: {short}."
        )
    if missing := fewer_than(holdout.labels, 1):
        notes.append(f"The holdout cannot show damage to classes that it lacks: {missing}.")
    return notes
