"""The rows of the speed suite. Each runs what it needs and returns its figures."""

import shutil
import socket
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from subprocess import Popen

from sluice.bench.speed_data import write_set
from sluice.bench.speed_photo_rows import photos, web
from sluice.bench.speed_process import SLUICE, background
from sluice.bench.speed_rig import Figure, Process, Rig, at_least, at_most, embedded_images
from sluice.bench.speed_use_rows import imports, load, use
from sluice.errors import SluiceError
from sluice.store.dataset import Dataset

_SERVE_TIMEOUT_SECONDS = 1800
_SCAN_ROUNDS = 3


def scan(rig: Rig) -> list[Figure]:
    """The race with the tuned script is the close one, so the two take turns and the median counts."""
    count = rig.count(10_000)
    what, batch = f"{count:,} images", rig.set("batch", count)
    ours, tuned = [rig.cold_scan(count)[0]], [rig.script(what, batch, tuned=True)]
    for turn in range(1, _SCAN_ROUNDS):
        ours.append(rig.sluice(f"scan, {what}", rig.new_store(f"turn-{turn}"), "scan", batch))
        tuned.append(rig.script(what, batch, tuned=True))
    plain, seconds = rig.script(what, batch, tuned=False), median(each.seconds for each in ours)
    return [
        at_least(f"`scan` of {what}, against the plain script", plain.seconds / seconds, 4),
        at_least(
            f"`scan` of {what}, against the tuned script", median(each.seconds for each in tuned) / seconds, 2
        ),
    ]


def small(rig: Rig) -> list[Figure]:
    count = rig.count(1000)
    what, batch = f"{count:,} images", rig.set("batch", count)
    scanned, ran = rig.cold_scan(count)[0], rig.sluice(f"run, {what}", rig.new_store("ran"), "run", batch)
    plain, tuned = (rig.script(what, batch, tuned=t) for t in (False, True))
    return [
        at_least(f"`scan` of {what}, against the plain script", plain.seconds / scanned.seconds, 4),
        at_least("The same, against the tuned script", tuned.seconds / scanned.seconds, 2),
        Figure(
            measure="`run` of them, against the plain script", value=plain.seconds / ran.seconds, unit="x"
        ),
    ]


def serve(rig: Rig) -> list[Figure]:
    """From an arrival's marker to the new version, on a server that is up and idle."""
    count = rig.count(10_000)
    scanned, _ = rig.cold_scan(count)
    store, log = rig.new_store("served"), rig.work / "serve.log"
    dataset = Dataset.open(str(store), rig.settings.dataset)
    arrival = store / "inbox" / dataset.name / "batch"
    arrival.mkdir(parents=True)
    shutil.copy(rig.set("batch", count), arrival)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with background((*SLUICE, "serve", "--store", store, "--port", port), log) as server:
        _wait(lambda: "Serving." in log.read_text(), server, log)
        time.sleep(rig.settings.poll_seconds)  # its worker finishes starting
        start = time.perf_counter()
        (arrival / "_SUCCESS").touch()
        _wait(
            lambda: dataset.current().version > 1 or any(store.glob("datasets/*/runs/*/report.html")),
            server,
            log,
        )
        seconds = time.perf_counter() - start
        if dataset.current().version == 1:
            raise SluiceError("`sluice serve` did not promote the clean batch.")
    name = f"arrival to promotion under serve, {count:,} images"
    rig.processes.append(Process(name=name, seconds=seconds))
    return [at_most("`run` under `serve`, beyond `scan`", seconds - scanned.seconds, 15, "s")]


def _wait(done: Callable[[], bool], server: Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _SERVE_TIMEOUT_SECONDS
    while not done():
        if server.poll() is not None or time.monotonic() > deadline:
            raise SluiceError(f"`sluice serve` stopped or hangs:\n{log.read_text()[-2000:]}")
        time.sleep(0.1)


def init(rig: Rig) -> list[Figure]:
    ours, what = rig.init, f"{rig.count(5000) + rig.count(2000):,} images"
    tuned = rig.script(what, *rig.trusted_sets, tuned=True)
    return [at_most(f"`init` on {what}, over the tuned script", ours.seconds / tuned.seconds, 2)]


def rescan(rig: Rig) -> list[Figure]:
    count = rig.count(10_000)
    first, store = rig.cold_scan(count)
    relabelled = write_set(rig.work / "relabelled.parquet", rig.sources("batch"), range(count), relabel=0.1)
    before = embedded_images(store)
    second = rig.sluice(f"second scan, {count:,} images", store, "scan", relabelled)
    return [
        at_least("A second `scan` with new labels, against the first", first.seconds / second.seconds, 3),
        Figure(
            measure="Images that it embedded (washed copies)", value=embedded_images(store) - before, unit=""
        ),
    ]


def rpia(rig: Rig) -> list[Figure]:
    import torch

    from sluice.defence import partition

    count, generator = rig.count(10_000), torch.Generator().manual_seed(0)
    scanned, _ = rig.cold_scan(count)
    agrees = torch.rand(count, generator=generator) < 0.75  # as with a fifth of the labels flipped
    start = time.perf_counter()
    partition.rpia(agrees, parts=count // 5, rounds=100, accuracy=0.92, delta=0.2, generator=generator)
    share = 100 * (time.perf_counter() - start) / scanned.seconds
    return [at_most(f"RPIA, n = {count // 5:,}, k = 100, as a share of the scan", share, 1, "%")]


def _tenfold(rig: Rig, full: int) -> list[Figure]:
    count = rig.count(full)
    (small, _), (large, _) = rig.cold_scan(count), rig.cold_scan(10 * count)
    what = f"`scan` of {10 * count:,} images"
    return [
        at_most(f"{what} over {count:,}: time", large.seconds / small.seconds, 11),
        at_most(f"{what} over {count:,}: peak memory", large.peak_bytes / small.peak_bytes, 1.5),
        at_most(f"{what}: peak memory", large.peak_bytes / 2**30, 3, "GiB"),
    ]


def tenfold(rig: Rig) -> list[Figure]:
    return _tenfold(rig, 4000)


def tenfold_large(rig: Rig) -> list[Figure]:
    return _tenfold(rig, 20_000)


def growth(rig: Rig) -> list[Figure]:
    """The same new batch onto the trusted images alone, and onto those and a large scanned batch."""
    size, count = 10 * rig.count(20_000), rig.count(1000)
    large, small = rig.cold_scan(size)[1], rig.new_store("small")
    _promote_scan(rig, large)
    batch = write_set(rig.work / "increment.parquet", rig.sources("batch"), range(size, size + count))
    few, many = (Dataset.open(str(store), rig.settings.dataset).current().images for store in (small, large))
    before = embedded_images(large)
    onto_small = rig.sluice(f"run, {count:,} images onto {few:,}", small, "run", batch)
    onto_large = rig.sluice(f"run, {count:,} images onto {many:,}", large, "run", batch)
    what = f"`run` of {count:,} images onto {many:,}"
    return [
        at_most(f"{what}, over onto {few:,}", onto_large.seconds / onto_small.seconds, 2),
        at_most(f"{what}: peak memory", onto_large.peak_bytes / 2**30, 3, "GiB"),
        Figure(
            measure="Images that it embedded (with washed copies)",
            value=embedded_images(large) - before,
            unit="",
        ),
    ]


def _promote_scan(rig: Rig, store: Path) -> None:
    """Make a large dataset from what a scan kept, without screening it a second time."""
    from sluice.stages.fine_tune import fine_tune
    from sluice.stages.promote import promote, read_outcome
    from sluice.stages.run import Run

    run = Run.start(rig.settings.model_copy(update={"store": str(store)}))
    scanned = min(store.glob("datasets/*/runs/*/outcome.json")).parent.name
    base, outcome = run.dataset.current(), read_outcome(run.dataset, scanned)
    assert outcome.screening is not None
    model = fine_tune(run, base.guard, (*base.segments, outcome.screening.survivors), start=base.model)
    promote(run, base, outcome.batch, outcome.screening, model)


_ROWS = (
    init,
    scan,
    small,
    rescan,
    rpia,
    imports,
    use,
    load,
    serve,
    web,
    photos,
    tenfold,
    tenfold_large,
    growth,
)
ROWS: dict[str, Callable[[Rig], list[Figure]]] = {row.__name__.replace("_", "-"): row for row in _ROWS}
