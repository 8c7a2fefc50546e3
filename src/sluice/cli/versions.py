"""`sluice status`, `log`, `verify`, `rollback` and `gc`. None of them imports torch or pyarrow."""

import re
import sys
from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import islice
from typing import Annotated, Any, get_args

import typer
from rich.filesize import decimal
from rich.text import Text

from sluice.cli import options, output
from sluice.errors import InputError
from sluice.records import Segment
from sluice.report.text import plural, printable
from sluice.settings import load_settings
from sluice.store import changes
from sluice.store.dataset import Dataset
from sluice.store.gc import Collection, Garbage, Kind
from sluice.store.manifest import Manifest
from sluice.store.rollback import roll_back
from sluice.store.verify import verify as verify_dataset

AuthorOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Who decided, for the log.", show_default="your login name")
]
ReasonOption = Annotated[str | None, typer.Option("--reason", "-m", metavar="TEXT", help="Why, for the log.")]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_KINDS: dict[Kind, str] = {
    "cache": "Caches, of all datasets in the store",
    "leavings": "Leavings of dead runs",
    "expired": "Old runs that made no version",
}


def status(
    store: options.StoreOption = None, dataset: options.DatasetOption = None, json: options.JsonOption = False
) -> None:
    """Show the current version."""
    target = _open(store, dataset)
    current = target.current()
    guard = current.guard
    withdrawn = [entry for entry in current.ledger if entry.decision != "promoted"]
    data = describe_version(current) | {
        "store": target.store.url(""),
        "format": current.format,
        "trusted": _count(guard.trusted),
        "holdout": _count(guard.holdout),
        "watchlist": _count(guard.watchlist),
        "batches": len(current.ledger) - len(withdrawn),
        "withdrawn": [entry.model_dump(exclude={"screening", "expired"}) for entry in withdrawn],
        "classes": guard.classes,
        "backbone": guard.backbone.name,
        "image_size": guard.backbone.image_size,
        "best_version": current.best_version,
        "best_accuracy": current.best_model.accuracy,
    }
    best = f"; best {current.best_model.accuracy:.1%}, in version {current.best_version}"
    rows = [
        ("Store", target.store.url("")),
        (
            "Images",
            f"{current.images:,} to train on ({data['trusted']:,} trusted), {data['holdout']:,} held out",
        ),
        ("Classes", f"{len(guard.classes):,}"),
        ("Batches", f"{data['batches']:,} promoted, {len(withdrawn):,} withdrawn"),
        ("Backbone", f"{guard.backbone.name} at {guard.backbone.image_size} px"),
        ("Accuracy", f"{current.model.accuracy:.1%} on the holdout{best}"),
        ("Made", f"{_when(current)} by {current.author} ({_change(current)}): {current.reason}"),
    ]
    title = (f"Dataset {target.name} is at version {current.version}.\n", "bold")
    output.emit(json, data, Text.assemble(title, output.fields(rows)))


def log(
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", metavar="N", min=1, help="Only the newest N versions.")
    ] = None,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    json: options.JsonOption = False,
) -> None:
    """List the versions, newest first: who made each, when and why."""
    target = _open(store, dataset)
    versions, rows = [], []
    for each in islice(target.walk(), limit):
        versions.append(describe_version(each))
        figures = (f"{each.images:,}", f"{each.model.accuracy:.1%}")
        rows.append(
            (each.version, _when(each), each.author, _change(each), *figures, each.run_id or "", each.reason)
        )
    headers = ("Version", "When", "Who", "Change", "Images", "Accuracy", "Run", "Why")
    output.emit(json, {"dataset": target.name, "versions": versions}, output.table(headers, rows))


def verify(
    store: options.StoreOption = None, dataset: options.DatasetOption = None, json: options.JsonOption = False
) -> None:
    """Check every object against its hash. Exits with 1 if any is missing or damaged."""
    target = _open(store, dataset)
    result = verify_dataset(target)
    checked = f"{result.objects:,} objects ({decimal(result.bytes)})"
    if result.problems:
        lines = [
            f"  {each.key}: {each.problem} "
            + (f"(needed by {each.needed_by})" if each.needed_by else "(not needed: `sluice gc` removes it)")
            for each in result.problems
        ]
        advice = "Restore what is needed from a copy. Running a batch again mends its image objects."
        title = (f"Checked {checked}; {len(lines):,} missing or damaged:\n", "bold red")
        text = Text.assemble(title, "\n".join([*lines, advice]))
    else:
        text = Text(f"All {checked} are sound, up to version {result.version}.", "bold green")
    output.emit(json, {"dataset": target.name, "ok": not result.problems, **result.model_dump()}, text)
    if result.problems:
        raise typer.Exit(1)


def rollback(
    version: Annotated[
        int | None,
        typer.Argument(
            metavar="[VERSION]", help="The version to go back to. Without it, undo the last change."
        ),
    ] = None,
    reason: ReasonOption = None,
    author: AuthorOption = None,
    restore_retracted: Annotated[
        bool,
        typer.Option("--restore-retracted", help="Also if VERSION holds a batch that was retracted since."),
    ] = False,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    json: options.JsonOption = False,
) -> None:
    """Make a new version with the images and model of an earlier one. What came since stays out."""
    before, after = roll_back(
        _open(store, dataset), version, reason=reason, author=author, restore_retracted=restore_retracted
    )
    show_change(before, after, json)


def gc(
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help="Also remove blocked batches, scans and dry runs this old, such as 30d."
        ),
    ] = None,
    idle: Annotated[
        str, typer.Option(metavar="AGE", help="Spare what is younger: a run in progress may need it.")
    ] = "24h",
    keep_cache: Annotated[bool, typer.Option("--keep-cache", help="Leave the caches.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove without asking.")] = False,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    json: options.JsonOption = False,
) -> None:
    """Show the caches and the leavings of dead runs and, if you agree, remove them."""
    target = _open(store, dataset)
    age = None if older_than is None else _duration("--older-than", older_than)
    found = Collection(target, idle=_duration("--idle", idle), older_than=age, keep_cache=keep_cache)
    rows = [
        (_KINDS[kind], f"{len(part):,}", decimal(_size(part)))
        for kind in get_args(Kind)
        if (part := [each for each in found.garbage if each.kind == kind])
    ]
    if rows:
        output.show(output.table(("To remove", "Objects", "Size"), rows), stderr=json)
    if found.too_young:
        output.note(f"{found.too_young:,} more stay for now: they are younger than --idle {idle}.")
    agreed = yes or (
        bool(rows) and not json and sys.stdin.isatty() and typer.confirm("Remove them?", err=True)
    )
    removed = found.sweep() if agreed else []
    data = {
        "dataset": target.name,
        "objects": [{"key": entry.key, "kind": kind, "bytes": entry.size} for kind, entry in found.garbage],
        "bytes": _size(found.garbage),
        "too_young": found.too_young,
        "removed": len(removed),
        "removed_bytes": _size(removed),
    }
    if not rows:
        text = "There is nothing to remove."
    elif agreed:
        text = f"Removed {plural(len(removed), 'object')} ({decimal(_size(removed))})."
    else:
        text = "Nothing was removed. To remove these, add --yes; --json lists them."
    output.emit(json, data, text)


def describe_version(manifest: Manifest) -> dict[str, Any]:
    stamp = {"author", "created_at", "reason", "run_id"}
    own = {"dataset", "version", "operation", "batch_id", "restores", "waived"}
    figures = {"images": manifest.images, "accuracy": manifest.model.accuracy}
    return manifest.model_dump(mode="json", include=stamp | own) | figures | {"batch": manifest.batch_name}


def show_change(before: Manifest, after: Manifest, json: bool, notes: Sequence[str] = ()) -> None:
    """Print what a person's command did to the dataset."""
    changed = after.version != before.version
    moves = {
        "withdrawn": changes.without(before.segments, after.segments),
        "added": changes.without(after.segments, before.segments),
    }
    data = describe_version(after) | {"changed": changed, "images_before": before.images, "notes": notes}
    data |= {
        way: [each.model_dump(include={"kind", "name", "run_id", "count"}) for each in segments]
        for way, segments in moves.items()
    }
    rows = [
        (way.capitalize(), f"{each.name} ({plural(each.count, 'image')}, run {each.run_id})")
        for way, segments in moves.items()
        for each in segments
    ]
    rows.append(("Images", f"{before.images:,} -> {after.images:,}" if changed else f"{after.images:,}"))
    rows.append(("Accuracy", f"{after.model.accuracy:.1%} on the holdout"))
    rows += [("Note", text) for text in notes]
    title = (
        f"Made version {after.version}: {printable(_change(after))}."
        if changed
        else f"Nothing to change in version {after.version}."
    )
    output.emit(json, data, Text.assemble((f"{title}\n", "bold green"), output.fields(rows)))


def _open(store: str | None, dataset: str | None) -> Dataset:
    settings = load_settings(store=store, dataset=dataset)
    return Dataset.open(settings.store, settings.dataset)


def _change(manifest: Manifest) -> str:
    if manifest.restores:
        return f"rollback to {manifest.restores}"
    what = f"{manifest.operation} {manifest.batch_name or ''}".strip()
    return f"{what}, waiving {', '.join(manifest.waived)}" if manifest.waived else what


def _when(manifest: Manifest) -> str:
    return f"{manifest.created_at:%Y-%m-%d %H:%M} UTC"


def _count(segments: Iterable[Segment]) -> int:
    return sum(segment.count for segment in segments)


def _size(garbage: Iterable[Garbage]) -> int:
    return sum(each.entry.size for each in garbage)


def _duration(flag: str, text: str) -> timedelta:
    found = re.fullmatch(r"(\d{1,4})([smhdw])", "0s" if text == "0" else text, re.ASCII)
    if not found:
        raise InputError(
            f"{flag} takes up to four digits and a unit (s, m, h, d or w), such as 30d, not {text!r}."
        )
    return timedelta(**{_UNITS[found[2]]: int(found[1])})
