"""What the rows of the speed suite share: data, stores, and timings that several of them need."""

import shutil
from functools import cached_property
from pathlib import Path

import safetensors
from pydantic import Field

from sluice.bench.speed_data import Source, read_sources, write_set
from sluice.bench.speed_process import BASELINE, SLUICE, Command, Timing, timed
from sluice.errors import InputError
from sluice.progress import track
from sluice.records import Record
from sluice.settings import load_settings

_FEWEST_A_CLASS = 10


class Figure(Record):
    """A measured value beside its target. `met` is None for one that only gives context."""

    measure: str
    value: float
    unit: str
    target: str = ""
    met: bool | None = None


class Process(Record):
    """One timed process. `stages` is what Sluice itself recorded of where the time went."""

    name: str
    seconds: float
    cpu_seconds: float | None = None
    peak_mib: float | None = None
    stages: dict[str, float] = Field(default_factory=dict)


def at_least(measure: str, value: float, bound: float, unit: str = "x") -> Figure:
    return Figure(measure=measure, value=value, unit=unit, target=f">= {bound:g}", met=value >= bound)


def at_most(measure: str, value: float, bound: float, unit: str = "x") -> Figure:
    return Figure(measure=measure, value=value, unit=unit, target=f"<= {bound:g}", met=value <= bound)


class Rig:
    """Everything is made on first use, in `work`, so a row costs only what it needs."""

    def __init__(self, data: Path, work: Path, scale: float) -> None:
        self.work, self.settings, self._scale = work, load_settings(), scale
        self.processes: list[Process] = []
        self._parts = {name: _part(data, name) for name in ("trusted", "holdout", "batch")}
        self._sources: dict[str, list[Source]] = {}
        self._scans: dict[int, tuple[Timing, Path]] = {}

    def sources(self, part: str) -> list[Source]:
        if part not in self._sources:
            self._sources[part] = read_sources(self._parts[part])
        return self._sources[part]

    def count(self, full: int) -> int:
        """Scale a number of images, but keep enough of each class to cross-validate."""
        classes = len({source.label for source in self.sources("holdout")})
        return max(round(full * self._scale), _FEWEST_A_CLASS * classes)

    def set(self, part: str, count: int) -> Path:
        path = self.work / f"{part}-{count}.parquet"
        return path if path.exists() else write_set(path, self.sources(part), range(count))

    def time(self, name: str, command: Command) -> Timing:
        with track(name):
            timing = timed(command)
        stages = timing.json.get("seconds", {}) if "--json" in command else {}
        self.processes.append(
            Process(
                name=name,
                seconds=timing.seconds,
                cpu_seconds=timing.cpu_seconds,
                peak_mib=timing.peak_bytes / 2**20,
                stages=stages,
            )
        )
        return timing

    def sluice(self, name: str, store: Path, *arguments: str | int | Path) -> Timing:
        where = ("--store", store, "--dataset", self.settings.dataset)
        return self.time(name, (*SLUICE, *arguments, *where, "--json"))

    def script(self, what: str, *paths: Path, tuned: bool) -> Timing:
        """Time the baseline on `paths`."""
        settings = self.settings
        options = ["--backbone", settings.backbone, "--size", str(settings.image_size)]
        options += ["--weights", settings.weights] if settings.weights else []
        options += ["--tuned"] if tuned else []
        return self.time(
            f"{'tuned' if tuned else 'plain'} script, {what}", (*BASELINE, "screen", *paths, *options)
        )

    @cached_property
    def trusted_sets(self) -> tuple[Path, Path]:
        return self.set("trusted", self.count(5000)), self.set("holdout", self.count(2000))

    @cached_property
    def init(self) -> Timing:
        from sluice.model.backbone import pretrained_network

        if not self.settings.weights:  # the download is no part of anybody's time
            pretrained_network(self.settings.backbone, self.settings.image_size)
        trusted, holdout = self.trusted_sets
        name = f"init, {self.count(5000) + self.count(2000):,} images"
        return self.sluice(name, self.work / "initial", "init", trusted, "--holdout", holdout)

    def new_store(self, name: str) -> Path:
        """Return a store as `init` leaves it: its cache knows the trusted images and no others."""
        _ = self.init
        return Path(shutil.copytree(self.work / "initial", self.work / name))

    def cold_scan(self, count: int) -> tuple[Timing, Path]:
        """Return the time of the first scan of `count` images, and the store that it leaves."""
        if count not in self._scans:
            store, batch = self.new_store(f"scan-{count}"), self.set("batch", count)
            self._scans[count] = self.sluice(f"scan, {count:,} images", store, "scan", batch), store
        return self._scans[count]


def embedded_images(store: Path) -> int:
    """Count the rows in a local store's feature cache: each is one pass through the backbone."""
    total = 0
    for shard in store.glob("cache/features/*/shards/*"):
        with safetensors.safe_open(shard, "numpy") as arrays:
            total += arrays.get_slice("features").get_shape()[0]
    return total


def _part(data: Path, name: str) -> Path:
    found = sorted(path for path in data.glob(f"{name}*") if path.name.partition(".")[0] == name)
    if not found:
        raise InputError(
            f"{data} has no {name!r}. It needs trusted, holdout and batch, as folders or Parquet."
        )
    return found[0]
