"""An initialised store, through which a benchmark sends batches as a user would."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sluice.attacks.cache import Cache, digest
from sluice.attacks.drill import Drill
from sluice.attacks.files import write_batch
from sluice.attacks.victim import Victim
from sluice.bench.data import Sets
from sluice.bench.usage import Usage
from sluice.defence.records import Screening
from sluice.defence.washing import Strength, Washer
from sluice.model.engine import Engine
from sluice.model.head import Head, balanced_weights, fit_head
from sluice.records import Batch
from sluice.settings import Settings
from sluice.stages.ingest import ingest
from sluice.stages.init import initialize
from sluice.stages.measure import Gauge
from sluice.stages.run import Run
from sluice.stages.scan import screen
from sluice.stages.trust.calibrate import open_calibration
from sluice.store.manifest import Manifest
from sluice.store.segments import segment_pixels
from sluice.store.tables import read_table

_COLUMNS = ("label_column", "image_column", "source_column")


@dataclass(frozen=True, eq=False)
class Screened:
    """What Sluice did with a drill. `survivors` are as they would be promoted: washed, if they were."""

    run: Run
    batch: Batch
    screening: Screening
    removed: np.ndarray
    washed: np.ndarray
    survivors: Drill
    usage: Usage

    @property
    def alarms(self) -> list[str]:
        return [alarm.kind for alarm in self.screening.alarms]


class Lab:
    """One dataset in the benchmark's store. Datasets share that store's feature cache.

    The dataset is made anew, so that no figure comes from an older guard, unless `reuse` is set.
    """

    def __init__(
        self, sets: Sets, settings: Settings, cache: Path, *, reuse: bool, watchlist: Drill | None = None
    ) -> None:
        self.sets, self.disk = sets, Cache(cache / "attacks")
        self._watchlist, self._reuse = watchlist, reuse
        parts = [(part.pixels, part.labels) for part in (sets.trusted, sets.holdout, watchlist) if part]
        name = digest(parts, sets.classes, settings.backbone, settings.image_size, settings.weights)[:16]
        own = {"store": str(cache.absolute() / "store"), "dataset": name}
        # The sets are written with the standard columns, whatever those of the user's files were.
        columns = {key: Settings.model_fields[key].default for key in _COLUMNS}
        self.settings = settings.model_copy(update=own | columns)

    @cached_property
    def base(self) -> Manifest:
        folder = Path(self.settings.store, "datasets", self.settings.dataset)
        finished = folder.with_suffix(".initialised")
        if self._reuse and finished.exists():
            return self.start().dataset.current()
        finished.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        parts = {"trusted": self.sets.trusted, "holdout": self.sets.holdout, "watchlist": self._watchlist}
        with tempfile.TemporaryDirectory() as scratch:
            paths = {name: self._write(part, scratch, name) for name, part in parts.items() if part}
            manifest = initialize(self.settings, paths.pop("trusted"), **paths)
        finished.touch()
        return manifest

    def start(self) -> Run:
        return Run.start(self.settings)

    def screen(self, drill: Drill, base: Manifest | None = None) -> Screened:
        """Write the drill to a file, then ingest and screen it as `sluice scan` does."""
        base, run = base or self.base, self.start()
        with tempfile.TemporaryDirectory() as scratch:
            path = self._write(drill, scratch, "batch")
            with Usage() as usage:
                batch = ingest(run, path, working_size=base.guard.working_size)
                screening = screen(run, base, batch)
        verdicts = read_table(run.dataset.store, screening.verdicts).sort_by("row")
        action = np.array(verdicts["action"].to_pylist())
        washed = action == "washed"
        changed = verdicts.filter(washed)
        places = list(zip(changed["partition"].to_pylist(), changed["offset"].to_pylist(), strict=True))
        pixels = segment_pixels(run.dataset.store, screening.survivors.partitions, places)
        served = replace(drill.plant("washed", np.flatnonzero(washed), pixels=pixels), attacks=drill.attacks)
        survivors = served.take(np.flatnonzero(washed | (action == "kept")))
        removed = np.isin(action, ["quarantined", "rejected"])
        return Screened(run, batch, screening, removed, washed, survivors, usage)

    @property
    def engine(self) -> Engine:
        return self._gauge.engine

    def features(self, pixels: Sequence[np.ndarray]) -> Tensor:
        """Return all the columns that screening sees, from the same engine and cache."""
        return self._gauge.embed(pixels)

    def pooled(self, pixels: Sequence[np.ndarray]) -> Tensor:
        """Return the columns that a promoted model is trained on."""
        return self.features(pixels)[:, : self.engine.dim]

    @cached_property
    def trusted_features(self) -> Tensor:
        return self.features(self.sets.trusted.pixels)

    @cached_property
    def holdout_features(self) -> Tensor:
        return self.features(self.sets.holdout.pixels)

    def train(self, drill: Drill | None = None, *, alone: bool = False) -> Head:
        """Fit a head as `fine-tune` does, on the trusted images and `drill`, or on `drill` `alone`."""
        drill = self.sets.trusted.take([]) if drill is None else drill
        return self.fit(self.pooled(drill.pixels), drill.labels, alone=alone)

    def fit(self, features: Tensor, given: np.ndarray, *, alone: bool = False) -> Head:
        classes, labels = len(self.sets.classes), torch.tensor(given)
        if not alone:
            features = torch.cat([self.trusted_features[:, : self.engine.dim], features])
            labels = torch.cat([torch.tensor(self.sets.trusted.labels), labels])
        if len(labels) == 0:  # nothing survived, so the head can only guess
            return Head(torch.zeros(classes, self.engine.dim), torch.zeros(classes))
        return fit_head(features, labels, classes, weights=balanced_weights(labels))

    def predict(self, head: Head, pixels: Sequence[np.ndarray]) -> np.ndarray:
        return head.logits(self.pooled(pixels)).argmax(dim=1).numpy()

    def confusion(self, head: Head) -> np.ndarray:
        """Return counts on the holdout, indexed [true][predicted]."""
        predicted = head.logits(self.holdout_features[:, : self.engine.dim]).argmax(dim=1).numpy()
        counts = np.zeros((len(self.sets.classes),) * 2, dtype=np.int64)
        np.add.at(counts, (self.sets.holdout.labels, predicted), 1)
        return counts

    def accuracy(self, head: Head) -> float:
        """Return the percentage of the holdout that is classified rightly."""
        return 100 * float(np.trace(self.confusion(head))) / len(self.sets.holdout)

    @cached_property
    def victim(self) -> Victim:
        return Victim.of_settings(self.settings, self.sets.trusted, self.disk)

    @cached_property
    def _gauge(self) -> Gauge:
        return Gauge(self.start(), self.base.guard.backbone, self.base.guard.pixels)

    @property
    def washer(self) -> Washer:
        return self._gauge.washer

    @cached_property
    def strength(self) -> Strength:
        """The strength of washing that `init` validated."""
        return open_calibration(self._gauge, self.base.guard).levels.strength

    def _write(self, drill: Drill, folder: str, name: str) -> str:
        path = Path(folder, f"{name}.parquet")
        write_batch(drill, self.sets.classes, path)
        return str(path)
