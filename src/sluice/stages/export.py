"""Write a version as a folder per class or as Parquet, with a card that gives its lineage."""

import hashlib
import itertools
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from sluice.errors import InputError
from sluice.images.decode import suffix_of
from sluice.progress import track
from sluice.stages.export_card import card
from sluice.stages.export_rows import Piece, Rows
from sluice.store.dataset import Dataset
from sluice.store.manifest import Manifest

Format = Literal["folder", "parquet"]

CARD = "README.md"
METADATA = "metadata.parquet"
SHARD_BYTES = 2**29
_DRAFT = ".unfinished-export"
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_FOLDER_NAME_BYTES = 200
# Separators, control characters, and a start that hides a folder or reads as a flag. Windows forbids more.
_UNSAFE = r"[/\\\x00-\x1f\x7f-\x9f]|^[.-]" + (
    r'|[<>:"|?*]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)).' if os.name == "nt" else ""
)


def export(dataset: Dataset, manifest: Manifest, out: Path, format: Format) -> None:
    """Write the training images, as they were screened, into a new or empty folder."""
    with _draft_of(out) as draft, track("Export", manifest.images) as advance:
        rows = Rows(dataset.store, manifest)
        counts: Counter[str] = Counter()

        def pieces() -> Iterator[Piece]:
            for piece in rows.pieces():
                yield piece
                counts.update(piece.rows["label"].to_pylist())
                advance(len(piece.images))

        (draft / CARD).touch()  # No class may take its name.
        if format == "folder":
            _write_folders(draft, rows.schema, pieces())
        else:
            _write_shards(draft, rows.schema, pieces(), manifest.guard.classes)
        files = "**" if format == "folder" else "data/*.parquet"
        (draft / CARD).write_text(card(dataset, manifest, counts, files), encoding="utf-8")


@contextmanager
def _draft_of(out: Path) -> Iterator[Path]:
    """Yield a folder whose contents become `out`'s only when they are complete."""
    draft = out / _DRAFT
    try:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise FileExistsError
        draft.mkdir()
    except FileExistsError:
        raise InputError(f"{out} exists and is not an empty folder. Choose another, or remove it.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
    try:
        yield draft
        for path in list(draft.iterdir()):
            path.rename(out / path.name)
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _file_names(piece: Piece) -> Iterator[tuple[str, str]]:
    for sha256, image in zip(piece.rows["sha256"].to_pylist(), piece.images, strict=True):
        yield sha256[:16], suffix_of(image)


def _write_folders(root: Path, schema: pa.Schema, pieces: Iterator[Piece]) -> None:
    folders: dict[str, str] = {}
    file_name = pa.field("file_name", pa.string())
    with pq.ParquetWriter(root / METADATA, schema.insert(0, file_name)) as metadata:
        for piece in pieces:
            paths = []
            for label, (stem, suffix), image in zip(
                piece.rows["label"].to_pylist(), _file_names(piece), piece.images, strict=True
            ):
                if label not in folders:
                    folders[label] = _new_folder(root, label)
                paths.append(_new_file(root, f"{folders[label]}/{stem}", suffix, image))
            metadata.write_table(piece.rows.add_column(0, file_name, pa.array(paths)))


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}~{number}" for number in itertools.count(2)))


def _new_folder(root: Path, label: str) -> str:
    """Make a class's folder. Only the file system knows which names it takes for the same."""
    escaped = re.sub(_UNSAFE, lambda match: f"%{ord(match[0]):02X}", label, flags=re.IGNORECASE)
    if len(escaped.encode()) > _FOLDER_NAME_BYTES:
        start = escaped.encode()[:_FOLDER_NAME_BYTES].decode(errors="ignore")
        escaped = f"{start}~{hashlib.sha256(label.encode()).hexdigest()[:8]}"
    name = next(name for name in _numbered(escaped) if not (root / name).exists())
    (root / name).mkdir()
    return name


def _new_file(root: Path, stem: str, suffix: str, data: bytes) -> str:
    names = _numbered(stem)
    while True:
        path = next(names) + suffix
        try:
            with open(f"{root}/{path}", "xb") as file:  # noqa: PTH123 (a Path costs as much as the write)
                file.write(data)
        except FileExistsError:
            continue
        return path


def _write_shards(root: Path, schema: pa.Schema, pieces: Iterator[Piece], classes: tuple[str, ...]) -> None:
    features = {"image": {"_type": "Image"}, "class_index": {"names": classes, "_type": "ClassLabel"}}
    image = pa.field("image", _IMAGE)
    schema = schema.insert(0, image).with_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    (root / "data").mkdir()
    for number, first in enumerate(pieces):
        path = root / "data" / f"train-{number:05}.parquet"
        with pq.ParquetWriter(path, schema, use_dictionary=["label", "batch"]) as shard:
            size = 0
            for piece in itertools.chain([first], pieces):
                cells = list(zip(piece.images, map("".join, _file_names(piece)), strict=True))
                shard.write_table(piece.rows.add_column(0, image, pa.array(cells, _IMAGE)))
                if (size := size + sum(map(len, piece.images))) >= SHARD_BYTES:
                    break
