"""Each alarm, and each kind of finding that raised none, with pictures of what was found."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from markupsafe import Markup

from sluice.defence.records import Picture, Screening
from sluice.images.decode import to_pixels
from sluice.records import Batch
from sluice.report.pictures import Budget, Place, data_uri, difference, is_tiny, place_of, read_pixels
from sluice.report.rows import FINDING_NAMES, NAME_LENGTH, Rows, label_text
from sluice.report.text import clip, plural
from sluice.store.segments import read_members

if TYPE_CHECKING:
    from sluice.store.dataset import Dataset
    from sluice.store.manifest import Manifest

_PAGE_BYTES = 2_000_000
_READ_BYTES = 256_000_000
_SIDE = 256
_ALARMS = 40
_ALARMS_WITH_PICTURES = 10
_EXHIBITS_OF_AN_ALARM = 8
_EXHIBITS_OF_A_FINDING = 6
_PICTURES = 6

# Alarm kind -> its title, and the finding that it is the alarm for.
_KINDS = {
    "trigger": ("Backdoor trigger", "trigger"),
    "collision": ("Feature collision", "collision"),
    "paralysis": ("Paralysis attack", "perturbed"),
    "perturbation": ("Perturbed images", "perturbed"),
    "wrong-labels": ("Many wrong labels", "wrong-label"),
}
_PAIRED = {"collision": "Collides with", "holdout-copy": "Copy of", "conflicting-copies": "Copy of"}


@dataclass(frozen=True)
class Tile:
    uri: Markup
    caption: str
    tiny: bool
    """So small that it is shown pixel by pixel."""


@dataclass(frozen=True)
class Exhibit:
    """One image of the batch: alone, before and after washing, or beside the image it is related to."""

    row: int
    source: str
    label: str
    suggested: str | None
    tiles: list[Tile]


@dataclass
class Group:
    title: str
    message: str
    level: Literal["blocks", "alarm", "finding"]
    positions: list[int]
    stored: tuple[Picture, ...] = ()
    pictures: list[Tile] = field(default_factory=list)
    exhibits: list[Exhibit] = field(default_factory=list)


def _groups(screening: Screening, rows: Rows) -> list[Group]:
    groups, covered = [], set()
    alarms = sorted(screening.alarms, key=lambda alarm: not alarm.blocks)
    for rank, alarm in enumerate(alarms[:_ALARMS]):
        title, finding = _KINDS[alarm.kind]
        group = Group(title, alarm.message, "blocks" if alarm.blocks else "alarm", [])
        if rank < _ALARMS_WITH_PICTURES:
            group.stored = alarm.pictures[:_PICTURES]
            group.positions = [rows.position[row] for row in alarm.rows[:_EXHIBITS_OF_AN_ALARM]]
        if group.positions:
            covered.add(finding)
        groups.append(group)
    shown = {position for group in groups for position in group.positions}
    washed = rows.worst_first("washed")
    if washed and shown.isdisjoint(washed):
        message = f"{plural(len(washed), 'image')} passed screening after washing."
        groups.append(Group("Washed", message, "finding", washed[:_EXHIBITS_OF_A_FINDING]))
    for finding, positions in rows.quarantined_by_finding.items():
        if finding not in covered:
            message = f"{plural(len(positions), 'image')} quarantined."
            groups.append(
                Group(FINDING_NAMES[finding], message, "finding", positions[:_EXHIBITS_OF_A_FINDING])
            )
    return groups


class _Finder:
    """Finds the images that an exhibit shows."""

    def __init__(
        self, dataset: Dataset, base: Manifest, batch: Batch, screening: Screening, rows: Rows
    ) -> None:
        self._store, self._guard = dataset.store, base.guard
        self._batch, self._screening, self._rows = batch, screening, rows

    @cached_property
    def _targets(self) -> dict[str, tuple[Place, str]]:
        """Holdout and watchlist images by hash, each with its description."""
        targets = {}
        for segment in self._guard.holdout + self._guard.watchlist:
            members = read_members(self._store, segment).select(["sha256", "label", "partition", "offset"])
            for sha256, label, partition, offset in zip(*members.to_pydict().values(), strict=True):
                place = segment.partitions[partition], offset
                targets[sha256] = place, f"{segment.kind}: {label_text(label)}"
        return targets

    def _arrived(self, position: int) -> Place:
        return place_of(self._batch.partitions, self._rows["row"][position])

    def _related(self, position: int) -> tuple[Place, str] | None:
        rows = self._rows
        sha256 = rows["related_sha256"][position]
        if sha256 in self._targets:
            return self._targets[sha256]
        for other, candidate in enumerate(rows["sha256"]):
            if candidate == sha256 and other != position and rows.action[other] != "rejected":
                return self._arrived(other), f"row {rows['row'][other]}: {label_text(rows['label'][other])}"
        return None

    def places(self, position: int) -> list[tuple[Place, str]]:
        """Return the place and caption of the image as it arrived, then of any that belongs beside it."""
        rows, arrived = self._rows, self._arrived(position)
        if rows.action[position] == "washed":
            washed = (
                self._screening.survivors.partitions[rows["partition"][position]],
                rows["offset"][position],
            )
            return [(arrived, "Before"), (washed, "After washing")]
        relation = next((_PAIRED[name] for name in rows["findings"][position] if name in _PAIRED), None)
        if relation and (related := self._related(position)):
            return [(arrived, "In this batch"), (related[0], f"{relation} {related[1]}")]
        return [(arrived, "")]


def evidence(dataset: Dataset, base: Manifest, batch: Batch, screening: Screening, rows: Rows) -> list[Group]:
    """Return the groups of evidence, the ones that block first."""
    groups, finder = _groups(screening, rows), _Finder(dataset, base, batch, screening, rows)
    places = {position: finder.places(position) for group in groups for position in group.positions}
    wanted = (place for listed in places.values() for place, _ in listed)
    pixels = dict(read_pixels(dataset.store, wanted, limit=_READ_BYTES))
    budget = Budget(_PAGE_BYTES)

    def tiles(images: list[tuple[np.ndarray, str]], *, exact: bool) -> list[Tile]:
        made = [
            Tile(data_uri(image, _SIDE, exact=exact or is_tiny(image)), caption, is_tiny(image))
            for image, caption in images
        ]
        return made if budget.take(sum(len(tile.uri) for tile in made)) else []

    for group in groups:
        group.pictures = tiles(
            [(to_pixels(dataset.store.read(each.png)), each.caption) for each in group.stored], exact=True
        )
        for position in group.positions:
            if not all(place in pixels for place, _ in places[position]):
                continue
            images = [(pixels[place], caption) for place, caption in places[position]]
            if washed := rows.action[position] == "washed":
                removed, gain = difference(images[0][0], images[1][0])
                images.append((removed, f"Difference \N{MULTIPLICATION SIGN}{gain}"))
            if made := tiles(images, exact=washed):
                label, suggested = rows["label"][position], rows["suggested_label"][position]
                group.exhibits.append(
                    Exhibit(
                        row=rows["row"][position],
                        source=clip(rows["source"][position] or "", NAME_LENGTH),
                        label=label_text(label),
                        suggested=label_text(suggested) if suggested not in (None, label) else None,
                        tiles=made,
                    )
                )
    return groups
