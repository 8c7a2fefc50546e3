"""A run's artifacts, as Markdown in which nothing from the batch is markup."""

import base64
import io
import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow.compute as pc
from PIL import Image, ImageOps

from sluice.defence.records import Screening
from sluice.report.summary import headline
from sluice.report.text import clip
from sluice.stages.run import Outcome
from sluice.store.objects import Store
from sluice.store.segments import segment_pixels
from sluice.store.tables import read_table

_SUSPECTS = 8
_THUMBNAIL = (80, 80)


def plain(text: str, limit: int = 2000) -> str:
    """Escape all that Markdown or HTML could act on."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", clip(text, limit))


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headers, ["---"] * len(headers), *rows))


def summary_markdown(store: Store, outcome: Outcome, report: str) -> str:
    parts = [f"## {headline(outcome)}", plain(outcome.reason)]
    command = f"`sluice report {outcome.run_id} --dataset {outcome.dataset}`"
    if report.startswith(("http://", "https://")):
        parts.append(f"[Open the report](<{report}>), or run {command}.")
    else:  # A browser follows no link from a web page to a file or to s3://.
        parts.append(f"Open the report with {command}. It is at {plain(report)}")
    if screening := outcome.screening:
        parts.append(table(list(screening.counts), [[f"{count:,}" for count in screening.counts.values()]]))
        parts += [f"**Alarm ({alarm.kind}).** {plain(alarm.message)}" for alarm in screening.alarms]
    if evaluation := outcome.evaluation:
        parts.append(
            f"Accuracy on the holdout: {evaluation.accuracy_before:.1%} now, "
            f"{evaluation.accuracy_after:.1%} with this batch."
        )
    if screening and screening.counts.get("quarantined"):
        parts += ["### The worst suspects", _suspects(store, screening)]
    return "\n\n".join(parts)


def _suspects(store: Store, screening: Screening) -> str:
    columns = ["source", "label", "action", "reasons", "suspicion", "partition", "offset"]
    verdicts = read_table(store, screening.verdicts, columns)
    quarantined = verdicts.filter(pc.field("action") == "quarantined")
    worst = quarantined.sort_by([("suspicion", "descending")]).slice(0, _SUSPECTS).to_pylist()
    places = [(row["partition"], row["offset"]) for row in worst]
    images = segment_pixels(store, screening.survivors.partitions, places)
    return table(
        ["Image", "File", "Label", "Why"],
        (
            [
                _thumbnail(pixels),
                plain(row["source"], 60),
                plain(row["label"] or "", 40),
                plain(" ".join(row["reasons"]), 300),
            ]
            for row, pixels in zip(worst, images, strict=True)
        ),
    )


def _thumbnail(pixels: np.ndarray) -> str:
    encoded = io.BytesIO()
    ImageOps.contain(Image.fromarray(pixels), _THUMBNAIL).save(encoded, "JPEG", quality=85)
    return f"![](data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()})"
