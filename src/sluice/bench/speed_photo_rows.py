"""The rows of the speed suite that scan photographs."""

import shutil
from pathlib import Path

from sluice.bench.speed_data import write_photographs
from sluice.bench.speed_rig import Figure, Rig, at_least


def web(rig: Rig) -> list[Figure]:
    return _photographs(rig, rig.count(4000), (500, 375))


def photos(rig: Rig) -> list[Figure]:
    return _photographs(rig, rig.count(2000), (4000, 3000))


def _photographs(rig: Rig, count: int, size: tuple[int, int]) -> list[Figure]:
    folder, what = rig.work / "photos", f"{count:,} photographs of {size[0]} x {size[1]}"
    trusted = write_photographs(folder / "trusted", rig.sources("trusted"), 2 * rig.count(200), size)
    batch = write_photographs(folder / "batch", rig.sources("batch"), count, size)
    rig.sluice(f"init, for {what}", folder / "store", "init", trusted)
    ours = rig.sluice(f"scan, {what}", folder / "store", "scan", _cached(batch))
    plain, tuned = (rig.script(what, _cached(batch), tuned=t) for t in (False, True))
    megabytes = sum(file.stat().st_size for file in batch.rglob("*.jpg")) / count / 1e6
    shutil.rmtree(folder)
    return [
        at_least(f"`scan` of {what}, against the plain script", plain.seconds / ours.seconds, 4),
        at_least("The same, against the tuned script", tuned.seconds / ours.seconds, 2),
        Figure(measure="A photograph's mean size", value=megabytes, unit="MB"),
    ]


def _cached(folder: Path) -> Path:
    """Read the files through, or whoever ran first would fetch them from the disk for the others."""
    for file in folder.rglob("*.jpg"):
        file.read_bytes()
    return folder
