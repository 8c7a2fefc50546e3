"""The images that a person picked from a run, and what would become of them in the current version."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, ValidationError, model_validator

from sluice.errors import InputError
from sluice.images.labels import nearest_class, resolve_labels
from sluice.records import Record, Segment
from sluice.store.manifest import Manifest
from sluice.store.objects import Store
from sluice.store.tables import read_table

Verdict = dict[str, Any]

JOINS = ("kept", "washed")

_FORM = '{"run": RUN, "images": [{"row": 12, "sha256": "...", "label": null}]}'


class Choice(Record):
    """An image, by its row, by the start of its hash, or by both. `label` relabels it."""

    row: Annotated[int, Field(ge=0)] | None = None
    sha256: Annotated[str, StringConstraints(pattern="^[0-9a-fA-F]{8,64}$", to_lower=True)] | None = None
    label: str | None = None

    @model_validator(mode="after")
    def _names_an_image(self) -> Self:
        if self.row is None and self.sha256 is None:
            raise ValueError("needs a row or a sha256")
        return self


class Selection(Record):
    """The file that a report saves."""

    run: str
    images: tuple[Choice, ...] = Field(min_length=1)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig", "replace"))
        except OSError as error:
            raise InputError(f"Cannot read the selection {path}: {error.strerror}.") from error
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the file"
            raise InputError(
                f"{path} is not a selection ({where}: {first['msg']}).\nIt should be {_FORM}."
            ) from error


def chosen_labels(
    verdicts: Sequence[Verdict], choices: Iterable[Choice], classes: Sequence[str]
) -> dict[int, str]:
    """Return the class of each chosen row. `verdicts` are in row order."""
    given: dict[int, str | None] = {}
    for choice in choices:
        verdict = _find(verdicts, choice)
        row = verdict["row"]
        if verdict["action"] == "rejected":
            raise InputError(
                f"Row {row} ({verdict['source']!r}) cannot be released: it is not a readable image."
            )
        label = verdict["label"] if choice.label is None else choice.label
        if given.setdefault(row, label) != label:
            raise InputError(f"Row {row} is chosen twice, as {given[row]!r} and as {label!r}.")
    labels = {}
    for (row, label), known in zip(given.items(), resolve_labels(list(given.values()), classes), strict=True):
        if known is None:
            near = nearest_class(label, classes)
            hint = f" (the nearest is {near!r})" if near else ""
            raise InputError(
                f"Row {row}: {label!r} is not a class of the dataset{hint}. "
                "Relabel the image, or add the class with `sluice trust`."
            )
        labels[row] = known
    return labels


def _find(verdicts: Sequence[Verdict], choice: Choice) -> Verdict:
    if choice.row is not None and choice.row >= len(verdicts):
        raise InputError(f"There is no row {choice.row}: the batch has rows 0 to {len(verdicts) - 1}.")
    candidates = verdicts if choice.row is None else [verdicts[choice.row]]
    found = [verdict for verdict in candidates if verdict["sha256"].startswith(choice.sha256 or "")]
    if not found:
        where = "No image of this batch has" if choice.row is None else f"Row {choice.row} does not have"
        raise InputError(f"{where} the hash {choice.sha256}. Is the choice from another run?")
    if len({(verdict["sha256"], verdict["label"]) for verdict in found}) > 1:
        rows = ", ".join(str(verdict["row"]) for verdict in found[:5])
        raise InputError(f"The hash {choice.sha256} fits rows that differ ({rows}). Choose by row.")
    return found[0]


def labels_by_image(store: Store, segments: Iterable[Segment]) -> dict[str, str]:
    """Return the label of every image in `segments`, by its id before and after washing."""
    labels: dict[str, str] = {}
    for segment in segments:
        members = read_table(store, segment.members, ["image_id", "original_id", "label"]).to_pydict()
        for column in ("image_id", "original_id"):
            labels.update(zip(members[column], members["label"], strict=True))
    return labels


def joined(verdict: Verdict, label: str) -> Verdict:
    """Return the verdict on an image that is in the dataset. What was found on it stays on record."""
    action = "kept" if verdict["image_id"] == verdict["original_id"] else "washed"
    said = [] if verdict["action"] in JOINS else ["Released by a person."]
    return verdict | {"label": label, "action": action, "reasons": [*said, *verdict["reasons"]]}


def admit(
    store: Store,
    base: Manifest,
    verdicts: Sequence[Verdict],
    labels: Mapping[int, str],
    *,
    withdrawn: Sequence[Segment],
) -> list[Verdict]:
    """Return new verdicts on the rows in `labels`.

    The dataset may have changed since they were screened, and no person's word lets it hold an image twice,
    train on its holdout, or take a label that is not a class. Images in `withdrawn` stay out.
    """
    held = labels_by_image(store, base.segments)
    holdout = labels_by_image(store, base.guard.holdout)
    out = labels_by_image(store, withdrawn)
    result = []
    for row, label in sorted(labels.items()):
        verdict = verdicts[row]
        ids = {verdict["image_id"], verdict["original_id"]}
        others = {held[each] for each in ids if each in held}
        if label not in base.guard.classes:
            finding, reason = "unknown-label", f"{label!r} is no longer a class of the dataset."
        elif ids & holdout.keys() or "holdout-copy" in verdict["findings"]:
            finding, reason = "holdout-copy", "It is a copy of a holdout image, and nothing trains on those."
        elif others - {label}:
            finding, reason = (
                "conflicting-copies",
                f"The dataset has this image as {min(others - {label})!r}.",
            )
        elif others:
            finding, reason = "duplicate", "The dataset has this image already."
        elif ids & out.keys():
            finding, reason = "withdrawn", "It is a copy of an image that was rolled back or retracted."
        else:
            held.update(dict.fromkeys(ids, label))
            result.append(joined(verdict, label))
            continue
        action = "duplicate" if finding == "duplicate" else "quarantined"
        findings = list(dict.fromkeys([*verdict["findings"], finding]))
        result.append(verdict | {"action": action, "findings": findings, "reasons": [reason]})
    return result
