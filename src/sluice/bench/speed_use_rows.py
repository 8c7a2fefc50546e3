"""The rows of the speed suite that look at a dataset or use it."""

import sys
from statistics import median

from sluice.bench.speed_process import BASELINE, SLUICE, timed
from sluice.bench.speed_rig import Figure, Rig, at_least, at_most

_HEAVY = {"torch", "prefect", "great_expectations"}
_EPOCH = (
    "import json, sys, sluice; from sluice.bench.speed_baselines import epoch; "
    "print(json.dumps(epoch(sluice.load(sys.argv[1]))))"
)
_LOAD_ROUNDS = 7


def imports(rig: Rig) -> list[Figure]:
    where, figures = ("--store", rig.new_store("imports")), []
    for arguments in (("--help",), ("status", *where), ("log", *where)):
        trace = timed((sys.executable, "-X", "importtime", "-m", "sluice", *arguments)).stderr
        heavy = _HEAVY & {line.rpartition("|")[2].strip() for line in trace.splitlines()}
        rig.time(arguments[0], (*SLUICE, *arguments))
        figures.append(
            at_most(f"`{arguments[0]}`: imports of torch, Prefect or Great Expectations", len(heavy), 0, "")
        )
    return figures


def use(rig: Rig) -> list[Figure]:
    """`export` and `predict` on the trusted images, each beside its `ImageFolder` twin."""
    store, work = rig.new_store("used"), rig.work
    folder, model = work / "exported", work / "model"
    timed((*SLUICE, "export", work / "with-model", "--model", model, "--store", store))
    pairs = {
        "export": (
            rig.sluice("export", store, "export", folder),
            rig.time("ImageFolder, export", (*BASELINE, "export", folder, work / "copied")),
        ),
        "predict": (
            rig.sluice("predict", store, "predict", folder),
            rig.time("ImageFolder, predict", (*BASELINE, "predict", folder, "--model", model)),
        ),
    }
    return [
        at_least(
            f"`{name}` of {rig.count(5000):,} images, against `ImageFolder`", theirs.seconds / ours.seconds, 1
        )
        for name, (ours, theirs) in pairs.items()
    ]


def load(rig: Rig) -> list[Figure]:
    """The two differ by less than one run does from the next, so they take turns and the medians count."""
    store, folder = rig.new_store("loaded"), rig.work / "loaded-export"
    timed((*SLUICE, "export", folder, "--store", store))
    rounds = [
        (
            rig.time("sluice.load, one epoch", (sys.executable, "-c", _EPOCH, store)),
            rig.time("ImageFolder, one epoch", (*BASELINE, "load", folder)),
        )
        for _ in range(_LOAD_ROUNDS)
    ]
    what = f"`sluice.load` of {rig.count(5000):,} images, against `ImageFolder`"
    return [
        at_least(f"{what}: the whole process", median(b.seconds / a.seconds for a, b in rounds), 1),
        at_least(f"{what}: the epoch", median(b.json["seconds"] / a.json["seconds"] for a, b in rounds), 1),
    ]
