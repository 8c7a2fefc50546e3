"""Copies of a batch's images: within it, in the dataset, in the holdout, and among what was withdrawn."""

from collections.abc import Iterator

from sluice.defence.copies import near_copies
from sluice.stages.screening.candidates import Candidates
from sluice.stages.screening.findings import Finding, Findings
from sluice.stages.selection import Labelled


def find_copies(batch: Candidates, findings: Findings) -> None:
    base, gauge, labels = batch.base, batch.gauge, batch.labels.tolist()
    prints = gauge.fingerprints(batch.images)

    def copies_in(known: Labelled) -> Iterator[tuple[int, int, bool]]:
        """Yield each candidate, the known image that it copies, and whether it does so exactly."""
        exact = {image: j for ids in (known.original_ids, known.images.ids) for j, image in enumerate(ids)}
        yield from ((i, exact[image], True) for i, image in enumerate(batch.images.ids) if image in exact)
        for i, j in near_copies(prints, gauge.fingerprints(known.images), gauge.models.copy_radius).tolist():
            if batch.images.ids[i] not in (known.original_ids[j], known.images.ids[j]):
                yield i, j, False

    def compare(i: int, other_label: int, sha256: str, where: str) -> None:
        if other_label == labels[i]:
            findings.add(
                i, Finding("near-copy", "kept", f"It is a near copy of an image in {where}.", sha256)
            )
        else:
            reason = f"A copy of it in {where} is labelled {batch.classes[other_label]!r}."
            findings.add(i, Finding("conflicting-copies", "quarantined", reason, sha256))

    holdout, withdrawn, dataset = (
        Labelled.of_segments(gauge.store, segments, batch.classes)
        for segments in (base.guard.holdout, base.withdrawn, base.segments)
    )
    for i, j, _ in copies_in(holdout):
        reason = "It is a copy of a holdout image: training on it would blind the evaluation."
        findings.add(i, Finding("holdout-copy", "quarantined", reason, holdout.sha256[j]))

    held = set(dataset.original_ids)
    for i, j, _ in copies_in(withdrawn):
        if withdrawn.original_ids[j] not in held:  # if it is, a person has released it
            reason = (
                "It is a copy of an image that was rolled back or retracted. `sluice release` lets it in."
            )
            findings.add(i, Finding("withdrawn", "quarantined", reason, withdrawn.sha256[j]))

    for i, j, exactly in copies_in(dataset):
        if exactly and dataset.labels[j] == labels[i]:
            findings.add(
                i, Finding("duplicate", "duplicate", "The dataset holds it already.", dataset.sha256[j])
            )
        else:
            compare(i, int(dataset.labels[j]), dataset.sha256[j], "the dataset")

    hashes = batch.rows["sha256"]
    for i, j in near_copies(prints, prints, gauge.models.copy_radius).tolist():
        if i != j:
            compare(i, labels[j], hashes[int(batch.row[j])].as_py(), "this batch")
