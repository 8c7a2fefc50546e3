"""Versions made of placeholder objects: all of the store's logic, without images or a backbone."""

import hashlib
import os
import time
from pathlib import Path

from sluice.defence.records import Guard, Screening
from sluice.model.records import BackboneRef, Model
from sluice.records import Batch, Partition, Segment
from sluice.settings import Settings
from sluice.stages.promote import create, promote, record_block
from sluice.stages.run import Outcome, Run
from sluice.store.dataset import OUTCOME
from sluice.store.verify import verify


class Versions:
    """A dataset, and the steps of a run on it. A batch's name stands for its content."""

    def __init__(self, location):
        self.location = location
        self.settings = Settings(store=location)
        self.dataset = self.run().dataset
        self.store = self.dataset.store

    def run(self):
        return Run.start(self.settings)

    def blob(self, text):
        return self.store.write(self.dataset.objects, text.encode(), ".bin")

    def batch(self, name):
        partition = Partition(images=self.blob(f"images of {name}"), first_row=0, rows=10)
        digest = hashlib.sha256(name.encode()).hexdigest()
        return Batch(id=digest, name=name, rows=10, rejected=0, partitions=(partition,))

    def segment(self, run, batch, kind):
        members = self.blob(f"members of {batch.name}")
        same = {"name": batch.name, "batch_id": batch.id, "partitions": batch.partitions}
        return Segment(kind=kind, run_id=run.id, count=10, members=members, **same)

    def model(self, name, accuracy=0.9):
        weights = self.blob(f"model {name}")
        return Model(classes=("a", "b"), weights=weights, predictions=weights, accuracy=accuracy)

    def guard(self, run):
        fitted = self.blob("guard")
        return Guard(
            classes=("a", "b"),
            working_size=32,
            backbone=BackboneRef(name="net", image_size=32, weights=fitted, dim=1, width=1),
            trusted=(self.segment(run, self.batch("trusted"), "trusted"),),
            holdout=(self.segment(run, self.batch("holdout"), "holdout"),),
            watchlist=(),
            pixels=fitted,
            engine="net",
            calibration=fitted,
            review=fitted,
        )

    def init(self):
        run = self.run()
        create(run, self.guard(run), self.model("init"))
        return self

    def screening(self, run, base, batch):
        return Screening(
            base_version=base.version,
            verdicts=self.store.write_at(run.key(f"verdicts-{base.version}.parquet"), batch.name.encode()),
            counts={"kept": 10},
            alarms=(),
            notes=(),
            tests=(),
            detectors=(),
            poisoned_share=0,
            survivors=self.segment(run, batch, "batch"),
        )

    def finish(self, run, batch, screening, decision, version):
        outcome = Outcome(
            run_id=run.id,
            dataset=self.dataset.name,
            started_at=run.started_at,
            decision=decision,
            reason=f"It was {decision}.",
            version=version,
            batch=batch,
            screening=screening,
            seconds={},
            settings={},
        )
        self.store.write_record(run.key(OUTCOME), outcome)

    def promote(self, name, base=None, *, accuracy=0.9, finish=True):
        run, batch, base = self.run(), self.batch(name), base or self.dataset.current()
        screening = self.screening(run, base, batch)
        manifest = promote(run, base, batch, screening, self.model(name, accuracy))
        if finish:
            self.finish(run, batch, screening, "promoted", manifest.version)
        return manifest

    def stop(self, name, decision):
        """Run a batch that makes no version. With no decision, the run dies."""
        run, batch, base = self.run(), self.batch(name), self.dataset.current()
        screening = self.screening(run, base, batch)
        if decision == "blocked":
            record_block(run, batch, base)
        if decision:
            self.finish(run, batch, screening, decision, base.version)
        return run

    def names(self):
        return [segment.name for segment in self.dataset.current().segments]

    def stored(self):
        return {entry.key for entry in self.store.list("")}

    def age(self, days):
        """Make every object of a local store that much older."""
        for path in Path(self.location).rglob("*"):
            os.utime(path, (time.time(), path.stat().st_mtime - days * 86400))

    def assert_sound(self):
        assert verify(self.dataset).problems == ()


def race(location, name, barrier):
    """Promote four batches, each time swapping the pointer at the same moment as the other racers."""
    versions = Versions(location)
    versions.store.require_conditional_writes()
    put_if, waited = versions.store.put_if, set()

    def together(key, data, tag):
        if round_ not in waited:
            waited.add(round_)
            barrier.wait(120)
        return put_if(key, data, tag)

    versions.store.put_if = together
    for round_ in range(4):
        barrier.wait(120)
        versions.dataset.retrying(lambda base, round_=round_: versions.promote(f"{name}{round_}", base))
