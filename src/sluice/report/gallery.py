"""The quarantined images, as the data from which the page's script builds the gallery."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import Any

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from sluice.records import Batch
from sluice.report.pictures import Budget, data_uri, place_of, read_pixels
from sluice.report.rows import FINDING_NAMES, NAME_LENGTH, Rows, label_text
from sluice.report.text import clip
from sluice.store.objects import Store

# Shares of the page's 10 MB.
_ROW_BYTES = 2_500_000
_THUMBNAIL_BYTES = 3_500_000
_CLASS_BYTES = 500_000

# Bounds on the work: a report is made on every scan.
_READ_BYTES = 256_000_000
_DECODED_BYTES = 16_000_000
_FEWEST_THUMBNAILS, _MOST_THUMBNAILS = 300, 2_000

_SIDE = 128
_REASON_LENGTH = 240


def script_json(value: object) -> Markup:
    """Return JSON that is ASCII, and that cannot close the element that holds it."""
    return htmlsafe_json_dumps(value, separators=(",", ":"))


def _by_priority(rows: Rows) -> list[int]:
    """Order the quarantine so that any first part has the clearest and the closest calls of each finding."""
    queues = [end for worst in rows.quarantined_by_finding.values() for end in (worst, worst[::-1])]
    merged = chain(chain.from_iterable(zip_longest(*queues)), rows.worst_first("quarantined"))
    return [position for position in dict.fromkeys(merged) if position is not None]


def _add_thumbnails(store: Store, batch: Batch, images: list[dict[str, Any]]) -> None:
    stored = sum(partition.images.size for partition in batch.partitions)
    count = min(max(_DECODED_BYTES * batch.rows // stored, _FEWEST_THUMBNAILS), _MOST_THUMBNAILS)
    places = [place_of(batch.partitions, image["row"]) for image in images[:count]]
    thumbnails = {
        partition.first_row + offset: data_uri(pixels, _SIDE)
        for (partition, offset), pixels in read_pixels(store, places, limit=_READ_BYTES)
    }
    budget = Budget(_THUMBNAIL_BYTES)
    for image in images[:count]:
        if (uri := thumbnails.get(image["row"])) and budget.take(len(uri)):
            image["picture"] = uri


def gallery(store: Store, batch: Batch, rows: Rows, classes: Sequence[str]) -> dict[str, Any]:
    """Return as many quarantined images as fit, and the classes that they can be relabelled to."""
    budget = Budget(_CLASS_BYTES)
    offered = [[name, label_text(name)] for name in classes]
    offered = [entry for entry in offered if budget.take(len(script_json(entry)) + 1)]
    index = {name: number for number, (name, _) in enumerate(offered)}

    images, budget = [], Budget(_ROW_BYTES)
    for position in _by_priority(rows):
        image = {
            "row": rows["row"][position],
            "sha256": rows["sha256"][position],
            "source": clip(rows["source"][position] or "", NAME_LENGTH),
            "label": label_text(rows["label"][position]),
            "suggested": index.get(rows["suggested_label"][position]),
            "findings": rows["findings"][position],
            "reason": clip(" ".join(rows["reasons"][position]), _REASON_LENGTH),
            "suspicion": round(float(rows.suspicion[position]), 4),
        }
        if not budget.take(len(script_json(image)) + 1):
            break
        images.append(image)
    if images:
        _add_thumbnails(store, batch, images)
    return {"images": images, "classes": offered, "findings": FINDING_NAMES}
