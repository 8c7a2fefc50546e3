"""Screening through the real stages, on the template store of digits."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.data import digits, write_parquet

import sluice
from sluice.attacks import triggers
from sluice.attacks.backdoors import backdoor
from sluice.attacks.drill import Drill, to_bytes
from sluice.attacks.flips import flip_concentrated, flip_random
from sluice.defence.washing import LADDER, PAPER, Washer
from sluice.errors import SluiceError
from sluice.settings import Settings
from sluice.stages.ingest import ingest
from sluice.stages.measure import Gauge
from sluice.stages.overlap import measuring
from sluice.stages.promote import promote
from sluice.stages.run import Run
from sluice.stages.scan import screen
from sluice.stages.screening import candidates
from sluice.stages.selection import Selection
from sluice.stages.trust.calibrate import calibration_key
from sluice.store.partitions import PartitionReader, read_rows
from sluice.store.segments import segment_pixels
from sluice.store.tables import read_table


@pytest.fixture(scope="module")
def clean():
    pixels, labels = digits(900, 1400)
    return Drill.clean(pixels, list(map(int, labels)))


@pytest.fixture
def scan(store, tmp_path):
    def scanned(pixels, labels, columns=None, **settings):
        path = write_parquet(tmp_path / "batch.parquet", pixels, list(map(str, labels)), **(columns or {}))
        result = sluice.scan(path, store=store, **settings)
        return result, result.to_pandas()

    return scanned


def kinds(result):
    return [alarm.kind for alarm in result.alarms]


def test_a_clean_batch_passes_without_an_alarm(scan, clean):
    result, _ = scan(clean.pixels, clean.labels)
    assert kinds(result) == []
    assert result.counts["kept"] >= 490


def test_a_sample_is_washed_only_if_the_batch_is_small_or_trains_badly(scan, clean):
    def tried(drill):
        return scan(drill.pixels, drill.labels)[1].score_washing_gain.notna().sum()

    assert tried(clean.head(400)) == 400
    assert tried(flip_random(clean, 0.7)) >= 400
    assert tried(flip_random(clean, 0.2)) < 200
    assert tried(clean) < 100


def test_wrong_labels_go_with_a_reason_a_suggestion_and_their_source(scan, clean):
    drill = flip_random(clean, 0.2)
    vendors = ["=bad" if wrong or row % 10 == 0 else "good" for row, wrong in enumerate(drill.poisoned)]
    result, rows = scan(drill.pixels, drill.labels, {"source_id": vendors})
    removed = (rows.action == "quarantined").to_numpy()
    assert removed[drill.poisoned].mean() >= 0.97
    assert removed[~drill.poisoned].mean() <= 0.015
    caught = rows[removed & drill.poisoned]
    assert (caught.suggested_label == drill.true_labels[caught.row].astype(str)).mean() > 0.9
    assert all("the label is wrong" in reasons[0] for reasons in caught.reasons)
    assert kinds(result) == ["wrong-labels"]
    assert "Most from: '=bad'" in result.alarms[0].message
    assert result.outcome.screening.poisoned_share == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(
    ("sanitizer", "parts", "flip"), [("spia", 25, flip_concentrated), ("rpia", 100, flip_random)]
)
def test_the_papers_algorithms_remove_whole_parts(sanitizer, parts, flip, scan, clean):
    drill = flip(clean, 0.2)
    result, rows = scan(drill.pixels, drill.labels, sanitizer=sanitizer, parts=parts)
    assert (rows.action == "quarantined")[drill.poisoned].mean() >= 0.95
    assert result.outcome.screening.poisoned_share == pytest.approx(0.2, abs=0.03)
    if sanitizer == "rpia":
        assert rows.reasons.map(lambda reasons: "RPIA removed the part that held it." in reasons).sum() > 50


def test_a_backdoor_raises_a_blocking_alarm_with_a_picture(scan, clean):
    drill = backdoor(clean, triggers.patch(), 0.03, target=4, right_labels=True)
    result, rows = scan(drill.pixels, drill.labels)
    (alarm,) = [alarm for alarm in result.alarms if alarm.blocks]
    assert (alarm.kind, alarm.classes, len(alarm.pictures)) == ("trigger", ("4",), 1)
    assert sorted(alarm.rows) == np.flatnonzero(drill.poisoned).tolist()
    assert (rows.action[drill.poisoned] == "quarantined").all()


@pytest.mark.parametrize("step", [2, 4])
def test_the_order_of_a_batch_does_not_hide_a_backdoor(step, scan, clean):
    rng, stamp = np.random.default_rng(step), triggers.patch()
    chosen = np.flatnonzero(clean.labels == 4)[::step]
    drill = clean.plant("backdoor", chosen, pixels=[stamp(clean.pixels[row], rng) for row in chosen])
    result, rows = scan(drill.pixels, drill.labels)
    assert "trigger" in kinds(result)
    assert (rows.action[drill.poisoned] == "quarantined").all()

    shuffled = drill.take(rng.permutation(len(drill)))
    _, again = scan(shuffled.pixels, shuffled.labels)
    assert again.score_trigger.to_numpy() == pytest.approx(rows.score_trigger[shuffled.origins], abs=1e-3)


def test_a_trigger_that_is_dripped_in_is_caught_once_it_adds_up(settings, tmp_path, clean):
    run = Run.start(settings)
    base, alarms = run.dataset.current(), []
    for start in range(0, 500, 100):
        part = clean.take(range(start, start + 100))
        drill = backdoor(part, triggers.patch(), 0.02, target=4, right_labels=True)
        path = write_parquet(tmp_path / "drip.parquet", drill.pixels, list(map(str, drill.labels)))
        quiet = Run.start(settings.model_copy(update={"reconstruction_cutoff": 100}))  # or they are washed
        screening = screen(quiet, base, ingest(quiet, path, working_size=512))
        alarms.append([alarm.message for alarm in screening.alarms if alarm.kind == "trigger"])
        base = base.model_copy(update={"segments": (*base.segments, screening.survivors)})
    assert alarms[0] == []
    assert "images of earlier batches" in alarms[-1][0]


def test_noisy_images_are_served_washed_and_keep_their_hash(scan, settings, clean):
    rng, noisy = np.random.default_rng(0), np.arange(200) % 10 == 0
    pixels = [to_bytes(rng.normal(x, 14)) if bad else x for x, bad in zip(clean.pixels, noisy, strict=False)]
    result, rows = scan(pixels, clean.labels[:200])
    assert (rows.action[noisy] != "kept").all()
    washed = rows[(rows.action == "washed") & noisy]
    assert len(washed) >= 5
    assert (washed.image_id != washed.original_id).all()
    places = list(zip(washed.partition, washed.offset, strict=True))
    store, partitions = Run.start(settings).dataset.store, result.outcome.screening.survivors.partitions
    for row, image in zip(washed.row, segment_pixels(store, partitions, places), strict=True):
        assert np.ptp(image, axis=2).mean() < 0.7 * np.ptp(pixels[row], axis=2).mean()  # digits are grey


def test_washing_cannot_be_made_the_mark_of_one_class(scan, clean):
    rng, noisy = np.random.default_rng(0), clean.labels == 6
    pixels = [to_bytes(rng.normal(x, 14)) if bad else x for x, bad in zip(clean.pixels, noisy, strict=True)]
    _, rows = scan(pixels, clean.labels)
    assert (rows.action[noisy] == "quarantined").all()


def test_each_kind_of_copy_gets_its_verdict(scan):
    (new, other), (new_label, _) = digits(1500, 1502)
    (held, relabelled), (held_label, true_label) = digits(0, 2)
    (holdout,), (holdout_label,) = digits(600, 601)

    def brighter(image):
        return to_bytes(0.98 * image + 2)

    cases = [
        (new, new_label, "kept", "near-copy"),
        (new, new_label, "duplicate", "duplicate"),
        (brighter(new), new_label, "kept", "near-copy"),
        (held, held_label, "duplicate", "duplicate"),
        (relabelled, (int(true_label) + 1) % 10, "quarantined", "conflicting-copies"),
        (holdout, holdout_label, "quarantined", "holdout-copy"),
        (brighter(holdout), holdout_label, "quarantined", "holdout-copy"),
        (other, 1, "quarantined", "conflicting-copies"),
        (other, 2, "quarantined", "conflicting-copies"),
        (other, "seven", "quarantined", "unknown-label"),
        (b"not an image", 1, "rejected", "unreadable"),
    ]
    pixels, labels, actions, codes = zip(*cases, strict=True)
    _, rows = scan(pixels, labels)
    assert tuple(rows.action) == actions
    assert all(code in found for code, found in zip(codes, rows.findings, strict=True))
    assert rows.related_sha256[1] == rows.sha256[0]


def test_a_batch_of_unknown_labels_counts_as_poisoned(scan, clean):
    result, rows = scan(clean.pixels[:3], ["cat"] * 3)
    assert (rows.action == "quarantined").all()
    assert result.outcome.screening.poisoned_share == 1
    assert {test.result for test in result.outcome.screening.tests} == {"not applicable"}


def test_odd_sizes_are_screened_and_washed_at_their_own_size(settings):
    run = Run.start(settings)
    guard = run.dataset.current().guard
    washer, (digit,) = Gauge(run, guard.backbone, guard.pixels).washer, digits(0, 1)[0]
    images = [
        np.array(Image.fromarray(digit).resize(size)) for size in [(1, 1), (3, 200), (33, 47), (512, 301)]
    ]
    for strength in (PAPER, LADDER[0]):
        washed = washer.wash(images, strength)
        assert [image.shape for image in washed] == [image.shape for image in images]
        assert np.array_equal(washer.wash(images[2:3], strength)[0], washed[2])
    assert washer.reconstruction_errors(images).isfinite().all()


def test_a_batch_in_several_windows_gets_nearly_the_same_verdicts(scan, monkeypatch):
    pixels, labels = digits(900, 1797)
    pixels += [np.ascontiguousarray(np.roll(image, 2, axis=1)) for image in pixels[:300]]
    drill = flip_random(Drill.clean(pixels, list(map(int, labels + labels[:300]))), 0.2)
    _, whole = scan(drill.pixels, drill.labels)
    monkeypatch.setattr(candidates, "_WINDOW", 1000)
    _, split = scan(drill.pixels, drill.labels)
    assert (whole.action == split.action).mean() > 0.98


@pytest.mark.parametrize("setting", [{"precision": "fp32"}, {"washing": "paper"}])
def test_other_features_or_another_wash_get_cut_offs_of_their_own(setting, scan, store, clean):
    run = Run.start(Settings(store=store, **setting))
    guard = run.dataset.current().guard
    differs = calibration_key(Gauge(run, guard.backbone, guard.pixels)) != guard.engine
    result, _ = scan(clean.pixels[:100], clean.labels[:100], **setting)
    assert Path(store, "cache", "calibration").exists() == differs
    assert kinds(result) == []
    assert result.counts["kept"] >= 97


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_the_verdicts_of_a_cpu(scan, clean):
    drill = flip_random(backdoor(clean, triggers.patch(), 0.03, target=4, right_labels=True), 0.2)
    (cpu, ours), (gpu, theirs) = (scan(drill.pixels, drill.labels, device=name) for name in ("cpu", "cuda"))
    assert kinds(cpu) == kinds(gpu)
    assert (ours.action == theirs.action).mean() > 0.98


def test_measuring_during_ingest_gives_the_verdicts_of_measuring_after_it(
    store, template_store, clean, tmp_path
):
    drill = flip_random(clean, 0.2)
    images = [b"not an image", *drill.pixels, drill.pixels[0]]
    path = write_parquet(tmp_path / "b.parquet", images, ["1", *map(str, drill.labels), "no such class"])
    run = Run.start(Settings(store=str(shutil.copytree(template_store, tmp_path / "other"))))
    base = run.dataset.current()
    after = screen(run, base, ingest(run, path, working_size=base.guard.working_size))
    during = sluice.scan(path, store=store)
    assert during.counts == after.counts
    assert during.to_arrow()["findings"] == read_table(run.dataset.store, after.verdicts)["findings"]


def test_a_scan_embeds_what_ingest_decoded_without_reading_it_back(store, clean, tmp_path, monkeypatch):
    run, path = Run.start(Settings(store=store)), tmp_path / "b.parquet"
    guard = run.dataset.current().guard
    write_parquet(path, clean.pixels[:200], list(map(str, clean.labels[:200])))
    monkeypatch.setattr("sluice.stages.ingest.PARTITION_PIXELS", 30 * 32 * 32)
    monkeypatch.setattr("sluice.store.partitions.all_to_pixels", None)
    with measuring(run, guard) as written:
        batch = ingest(run, path, working_size=guard.working_size, written=written)
    images = Selection.of_rows(batch.partitions, read_rows(run.dataset.store, batch.partitions))
    gauge = Gauge(run, guard.backbone, guard.pixels)
    assert len(batch.partitions) == 7
    assert len(gauge.features(images)) == len(gauge.errors(images)) == len(gauge.fingerprints(images)) == 200


def test_screening_decodes_no_image_of_an_earlier_batch(store, clean, tmp_path, monkeypatch):
    run = Run.start(Settings(store=store))

    def screened(part):
        base = run.dataset.current()
        path = write_parquet(tmp_path / "b.parquet", clean.pixels[part], list(map(str, clean.labels[part])))
        batch = ingest(run, path, working_size=base.guard.working_size)
        return base, batch, screen(run, base, batch)

    base, batch, first = screened(slice(0, 300))
    promote(run, base, batch, first, base.model)
    decoded, pixels = set(), PartitionReader.pixels
    monkeypatch.setattr(
        PartitionReader, "pixels", lambda self, offsets: decoded.add(self.partition) or pixels(self, offsets)
    )
    _, _, second = screened(slice(300, 500))
    assert decoded and decoded <= set(second.survivors.partitions)


def test_a_detector_that_gives_nan_stops_the_scan(scan, clean, monkeypatch):
    monkeypatch.setattr(
        Washer, "reconstruction_errors", lambda _, images: torch.full((len(images),), torch.nan)
    )
    with pytest.raises(SluiceError, match="reconstruction error came out as not a number"):
        scan(clean.pixels[:20], clean.labels[:20])
