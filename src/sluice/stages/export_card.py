"""The dataset card of an export: what it holds and how it came to be."""

import re
from collections.abc import Iterable, Mapping, Sequence

from sluice.report.text import clip
from sluice.store.dataset import Dataset
from sluice.store.manifest import Manifest


def card(dataset: Dataset, manifest: Manifest, counts: Mapping[str, int], files: str) -> str:
    """Return Markdown with the header that Hugging Face reads. `files` is the pattern of the data files."""
    classes = [(index, name, f"{counts.get(name, 0):,}") for index, name in enumerate(manifest.guard.classes)]
    segments = [
        (segment.kind, segment.name, f"{segment.count:,}", segment.batch_id[:16], segment.run_id)
        for segment in manifest.segments
    ]
    versions = [
        (each.version, each.operation, f"{each.created_at:%Y-%m-%d %H:%M} UTC", each.author, each.reason)
        for each in dataset.walk()
        if each.version <= manifest.version
    ]
    return f"""\
---
task_categories:
- image-classification
configs:
- config_name: default
  data_files:
  - split: train
    path: "{files}"
---

# {_text(manifest.dataset)}, version {manifest.version}

{manifest.images:,} training images in {len(classes):,} classes, exported by Sluice. The holdout is left out.

The images are exactly those that were screened: upright, opaque RGB, at most {manifest.guard.working_size} px
on their longer side, and washed where `washed` is true. `sha256` is the hash of the file that arrived, and
each file name starts with its first 16 digits. `sluice trace` tells any image's history.

## Classes

{_table(("class_index", "label", "Images"), classes)}

## Where the images came from

{_table(("Kind", "Batch", "Images", "Batch id", "Run"), segments)}

## Lineage

{_table(("Version", "Operation", "When", "Who", "Why"), versions)}
"""


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headers, ["---"] * len(headers), *([_text(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _text(value: str) -> str:
    """Spell as entities the characters that could start markup or a link."""
    return re.sub(
        r"[&<>\\`*_\[\]|~$@]|:(?=//)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", clip(value, 300)
    )
