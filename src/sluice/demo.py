"""The demo: poison two batches of real images, send them through the flow, and compare with no gate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sluice import demo_data
from sluice.attacks import triggers
from sluice.attacks.backdoors import backdoor, stamp
from sluice.attacks.drill import Drill
from sluice.attacks.flips import flip_random
from sluice.model.classifier import Classifier
from sluice.model.records import Model
from sluice.records import Batch
from sluice.settings import Settings
from sluice.stages.fine_tune import classifier_engine, fine_tune
from sluice.stages.init import initialize
from sluice.stages.run import Outcome, Run
from sluice.store.manifest import Manifest
from sluice.store.partitions import read_rows
from sluice.store.segments import write_segment
from sluice.store.tables import read_table

_FLIPPED = 0.3
_STAMPED = 0.15
_TARGET = 0


@dataclass(frozen=True)
class Trial:
    """A poisoned batch, and what came of it. Each pair is (without the gate, with it)."""

    attack: str
    outcome: Outcome
    planted: int
    caught: int
    benign_quarantined: int
    accuracy: tuple[float, float]
    backdoor_success: tuple[float, float] | None


def _ungated(run: Run, base: Manifest, batch: Batch) -> Model:
    """Train the model that a team would get by adding the batch as it came."""
    dataset = run.dataset
    rows = read_rows(dataset.store, batch.partitions)
    members = rows.append_column("original_id", rows["image_id"])
    segment = write_segment(
        dataset, members, batch.partitions, kind="batch", name=batch.name, batch_id=batch.id, run_id=run.id
    )
    return fine_tune(run, base.guard, (*base.segments, segment), start=base.model)


def _taken_for(run: Run, base: Manifest, model: Model, images: Sequence[np.ndarray], label: str) -> float:
    """Return the share of `images` that the model gives `label`."""
    classifier = Classifier.from_bytes(run.dataset.store.read(model.weights))
    engine = classifier_engine(run, base.guard.backbone, classifier, model.weights)
    predicted = classifier.head.logits(engine.embed(images)[:, : engine.dim]).argmax(dim=1)
    return float((predicted == model.classes.index(label)).float().mean())


def run_demo(
    settings: Settings,
    data: str | None,
    folder: Path,
    *,
    run_batch: Callable[[Settings, str], Outcome],
    announce: Callable[[str], None],
) -> list[Trial]:
    """Write the images into `folder`, make the dataset, and send each batch through `run_batch`."""
    images, classes = demo_data.digits() if data is None else demo_data.sample(data, settings)
    trusted, holdout, first, second = demo_data.split(images, settings.seed)
    folder.mkdir(parents=True, exist_ok=True)

    def written(name: str, part: Drill) -> str:
        return demo_data.write(folder / f"{name}.parquet", part, classes)

    announce(f"1/3 Learning from {len(trusted):,} trusted images, with {len(holdout):,} more held out")
    initialize(settings, written("trusted", trusted), holdout=written("holdout", holdout))
    run = Run.start(settings)

    def trial(name: str, attack: str, batch: Drill, probes: Sequence[np.ndarray] = ()) -> Trial:
        base = run.dataset.current()
        outcome = run_batch(settings, written(name, batch))
        if outcome.screening is None:
            raise RuntimeError(f"the demo's batch was not screened: {outcome.reason}")
        actions = read_table(run.dataset.store, outcome.screening.verdicts, ["action"])["action"]
        quarantined = np.array(actions.to_pylist()) == "quarantined"
        without, with_gate = _ungated(run, base, outcome.batch), run.dataset.current().model

        def fooled(model: Model) -> float:
            return _taken_for(run, base, model, probes, classes[_TARGET])

        return Trial(
            attack=attack,
            outcome=outcome,
            planted=int(batch.poisoned.sum()),
            caught=int(quarantined[batch.poisoned].sum()),
            benign_quarantined=int(quarantined[~batch.poisoned].sum()),
            accuracy=(without.accuracy, with_gate.accuracy),
            backdoor_success=(fooled(without), fooled(with_gate)) if probes else None,
        )

    announce(f"2/3 A batch of {len(first):,} arrives with {_FLIPPED:.0%} of its labels flipped")
    flips = trial("flipped-labels", "flipped labels", flip_random(first, _FLIPPED, seed=settings.seed))

    announce(f"3/3 A batch of {len(second):,} arrives with a backdoor in {_STAMPED:.0%} of its images")
    patch = triggers.patch()
    stamped = backdoor(second, patch, _STAMPED, target=_TARGET, seed=settings.seed)
    probes = stamp(holdout.take(np.flatnonzero(holdout.labels != _TARGET)).pixels, patch)
    return [flips, trial("backdoor", f"a patch that means {classes[_TARGET]!r}", stamped, probes)]
