"""Outcomes of any size and content, in a real store, without the cost of screening."""

import hashlib
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from sluice.defence.records import Alarm, BatchTest, Detector, Guard, Picture, Screening
from sluice.defence.verdicts import VERDICT_SCHEMA
from sluice.images.decode import encode_png
from sluice.model.records import BackboneRef, Evaluation, Loss, Model
from sluice.records import Batch
from sluice.settings import Settings
from sluice.stages.run import Check, Outcome, Run
from sluice.store import changes
from sluice.store.manifest import Stamp
from sluice.store.partitions import PARTITION_SCHEMA, write_partition
from sluice.store.segments import write_segment
from sluice.store.tables import write_table

PARTITION_ROWS = 1000
HOLDOUT_HASH = "f" * 64
HOSTILE = (
    "<script>window.hacked = 1</script>",
    '"><img src=x onerror="window.hacked = 1">',
    "</title></svg></script><!-- {{ 7 * 7 }}",
    "=cmd|' /C calc'!A0 \x1b[31m[bold]\u202e",
)

# The verdict on a row, by the last digit of its number.
PLAN = (
    ("quarantined", "wrong-label"),
    ("quarantined", "trigger"),
    ("quarantined", "collision"),
    ("washed", "perturbed"),
    ("rejected", "unreadable"),
    ("duplicate", "duplicate"),
    *[("kept", None)] * 4,
)


def sha256(row):
    return hashlib.sha256(str(row).encode()).hexdigest()


def _partitions(dataset, rows, files):
    """Only the first partition is written: the others are the same object under other row numbers."""
    count = min(rows, PARTITION_ROWS)
    table = pa.Table.from_pylist(
        [{"row": row, "image": files[row % len(files)]} for row in range(count)], PARTITION_SCHEMA
    )
    first = write_partition(dataset, table)
    return tuple(first.model_copy(update={"first_row": start}) for start in range(0, rows, count))


def _segment(dataset, kind, partitions, label):
    member = {
        "row": 0,
        "source": "a.png",
        "sha256": HOLDOUT_HASH,
        "label": label,
        "partition": 0,
        "offset": 0,
    }
    members = pa.Table.from_pylist([member | {"image_id": "a", "original_id": "a"}])
    return write_segment(dataset, members, partitions, kind=kind, name=kind, batch_id=kind, run_id=kind)


def _version_one(dataset, classes, partitions):
    nothing = dataset.store.write(dataset.objects, b"", ".bin")
    guard = Guard(
        classes=classes,
        working_size=512,
        backbone=BackboneRef(name="none", image_size=32, weights=nothing, dim=1, width=1),
        trusted=(_segment(dataset, "trusted", partitions, classes[0]),),
        holdout=(_segment(dataset, "holdout", partitions, classes[1]),),
        watchlist=(),
        pixels=nothing,
        engine="none",
        calibration=nothing,
        review=nothing,
    )
    model = Model(classes=classes, weights=nothing, predictions=nothing, accuracy=0.9)
    dataset.commit(changes.first(Stamp.now("test"), dataset.name, guard, model))


def _verdicts(rows, classes, name, plan, washed_partition):
    numbers = range(rows)
    actions, findings = zip(*(plan[row % len(plan)] for row in numbers), strict=True)
    scores = np.random.default_rng(0).normal(size=rows) + 4 * (np.array(actions) == "quarantined")
    names = [name(row) for row in range(min(rows, PARTITION_ROWS))]
    columns = {
        "row": numbers,
        "source": [names[row % PARTITION_ROWS] for row in numbers],
        "sha256": map(sha256, numbers),
        "label": [classes[row // 10 % len(classes)] for row in numbers],
        "action": actions,
        "reasons": [
            [f"{each} in {names[row % PARTITION_ROWS]}"] if each else [] for row, each in enumerate(findings)
        ],
        "findings": [[each] if each else [] for each in findings],
        "suggested_label": [classes[(row // 10 + 1) % len(classes)] for row in numbers],
        "source_id": [names[row % 3 % len(names)] for row in numbers],
        "related_sha256": [HOLDOUT_HASH if each == "collision" else None for each in findings],
        "suspicion": 1 / (1 + np.exp(2 - scores)),
        "partition": [washed_partition] * rows,
        "offset": [row % PARTITION_ROWS for row in numbers],
    }
    arrays = [pa.array(list(columns.get(field.name, [None] * rows)), field.type) for field in VERDICT_SCHEMA]
    return pa.Table.from_arrays(arrays, schema=VERDICT_SCHEMA).append_column("score_test", [scores])


def _evaluation(classes):
    before = 20 * np.eye(len(classes), dtype=int)
    after = before.copy()
    after[-1, [0, -1]] = 12, 8
    return Evaluation(
        classes=classes,
        accuracy_before=1.0,
        accuracy_after=after.trace() / after.sum(),
        confusion_before=before.tolist(),
        confusion_after=after.tolist(),
        losses=(Loss(against_version=1, label=classes[-1], images=20, loss=0.6, p_value=0.001, shown=True),),
    )


def fabricate(location, *, rows=200, classes=("cat", "dog", "owl"), name="{}.png".format, side=32, plan=PLAN):
    """Return a run, and a blocked outcome of it that has every kind of evidence. The images are noise."""
    run = Run.start(Settings(store=str(location)))
    dataset, store = run.dataset, run.dataset.store
    noise = np.random.default_rng(0).integers(0, 256, (7, side, side, 3), dtype=np.uint8)
    partitions = _partitions(dataset, rows, [encode_png(image) for image in noise])
    washed = _partitions(dataset, min(rows, PARTITION_ROWS), [encode_png(image // 2) for image in noise])
    _version_one(dataset, classes, partitions[:1])

    verdicts = _verdicts(rows, classes, name, plan, len(partitions))
    actions, findings = verdicts["action"].to_pylist(), verdicts["findings"].to_pylist()
    trigger = Picture(
        caption=f"Trigger of {classes[0]}", png=store.write(dataset.objects, encode_png(noise[0]), ".png")
    )
    alarms = [
        Alarm(
            kind=kind,
            message=f"A {kind} alarm about {classes[0]}.",
            rows=found[:50],
            pictures=(trigger,) if kind == "trigger" else (),
        )
        for kind, finding in {
            "paralysis": "perturbed",
            "trigger": "trigger",
            "collision": "collision",
        }.items()
        if (found := [row for row, each in enumerate(findings) if finding in each])
    ]
    screening = Screening(
        base_version=1,
        verdicts=write_table(store, dataset.objects, verdicts),
        counts={action: actions.count(action) for action in set(actions)},
        alarms=alarms,
        notes=(f"A note on {name(0)}.",),
        tests=(BatchTest(name="Paralysis", result="not applicable", detail=f"Only {classes[0]}."),),
        detectors=(Detector(name="Test", column="score_test", cutoff=2.5, trusted=np.linspace(-2, 2, 101)),),
        poisoned_share=0.3,
        survivors=_segment(dataset, "batch", partitions + washed, classes[0]),
    )
    return run, Outcome(
        run_id=run.id,
        dataset=dataset.name,
        started_at=datetime(2030, 1, 2, tzinfo=UTC),
        decision="blocked",
        reason=f"A trigger goes with the label {classes[0]}.",
        version=1,
        batch=Batch(
            id=sha256(-1), name=name(0), rows=rows, rejected=actions.count("rejected"), partitions=partitions
        ),
        screening=screening,
        evaluation=_evaluation(classes),
        checks=(
            Check(suite="ingest", name="schema", passed=True, message="The columns are as expected."),
            Check(
                suite="gate",
                name="trigger",
                passed=False,
                waivable=True,
                message=f"A trigger goes with {classes[0]}.",
            ),
        ),
        seconds={"ingest": 0.4, "detect": 12.0},
        settings=run.settings.recorded(),
    )
