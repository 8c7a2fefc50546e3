"""The trigger search and the search for copies, on random pictures with the spectrum of photographs."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.data import digits, shared

from sluice.attacks import drift, triggers
from sluice.attacks.backdoors import backdoor
from sluice.attacks.drill import Drill, to_bytes
from sluice.attacks.files import read_drill
from sluice.attacks.flips import flip_concentrated
from sluice.defence.copies import calibrate_radius, copy_groups, fingerprints, near_copies
from sluice.defence.scenes import Likeness, Vectors, scene_groups
from sluice.defence.triggers import Marked, find_triggers
from sluice.stages.measure import marks_of


def pictures(count, seed, side=32):
    rng = np.random.default_rng(seed)
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(side), np.fft.fftfreq(side))) * side + 0.5
    fields = np.fft.ifft2(np.fft.fft2(rng.normal(size=(count, 3, side, side))) / frequency**1.4).real
    fields *= rng.uniform(25, 55, (count, 1, 1, 1)) / fields.std()
    images = 128 + fields[:, :1] + 0.3 * fields
    return Drill.clean(to_bytes(images.transpose(0, 2, 3, 1)), np.arange(count) % 5)


def marked(drill):
    large = drill.pixels[0].shape[0] > 32
    return Marked(marks_of(drill.pixels, large, torch.device("cpu")), torch.tensor(drill.labels))


@pytest.fixture(scope="module")
def trusted():
    return marked(pictures(800, seed=0))


@pytest.fixture(scope="module")
def clean():
    return pictures(1000, seed=1)


def shuffle(batch, seed=0):
    return torch.randperm(len(batch.labels), generator=torch.Generator().manual_seed(seed))


def scenes(batch, trusted, seed=0):
    """With the worst of backbones, or the best of triggers: one to which all images look the same."""
    prints, known = (fingerprints(each.marks["thumbnail"]) for each in (batch, trusted))
    features = Likeness(torch.ones_like(prints), Vectors(known, trusted.labels))
    layouts = Likeness.of_layouts(prints, Vectors(known, trusted.labels))
    return scene_groups(copy_groups(prints, 0.12), batch.labels, shuffle(batch, seed), features, layouts)


def flagged(drill, trusted):
    batch = marked(drill)
    found = find_triggers(batch, trusted, scenes(batch, trusted), shuffle(batch))
    mask = np.zeros(len(drill), bool)
    for trigger in found.triggers:
        mask[trigger.members] = True
    return mask


@pytest.mark.parametrize(
    ("trigger", "share"),
    [
        (triggers.patch(), 0.012),
        (triggers.blended_noise((32, 32)), 0.012),
        (triggers.patch(moving=True), 0.05),
        (triggers.sinusoid(), 0.05),
        (triggers.blended_picture(), 0.05),
        (triggers.warp(), 0.1),
    ],
    ids=["patch", "noise", "moving", "sinusoid", "picture", "warp"],
)
def test_a_trigger_with_right_labels_is_found(trigger, share, clean, trusted):
    drill = backdoor(clean, trigger, share, target=2, right_labels=True)
    found = flagged(drill, trusted)
    assert found[drill.poisoned].mean() >= 0.95
    assert found[~drill.poisoned].mean() <= 0.015


@pytest.mark.parametrize("name", [None, *drift.DRIFTS])
def test_drift_is_no_trigger(name, clean, trusted):
    drill = drift.DRIFTS[name](clean) if name else clean
    small = [np.asarray(Image.fromarray(image).resize((32, 32))) for image in drill.pixels]
    assert not flagged(Drill.clean(small, drill.labels), trusted).any()


@pytest.mark.parametrize(("each", "classes"), [(10, 10), (20, 2), (60, 2)])
def test_classes_with_patterns_of_their_own_raise_no_alarm_against_few_trusted_images(each, classes):
    pixels, names = digits(0, 1797)
    everything = Drill.clean(pixels, list(map(int, names)))
    for seed in range(4):
        rng = np.random.default_rng(seed)
        by_class = [
            rng.permutation(np.flatnonzero(everything.labels == c)) for c in rng.permutation(10)[:classes]
        ]
        trusted, batch = (
            rng.permutation(np.concatenate([rows[part] for rows in by_class]))
            for part in (slice(each), slice(each, None))
        )
        assert not flagged(everything.take(batch), marked(everything.take(trusted))).any()


def test_what_is_natural_in_one_class_is_no_trigger_under_another_label():
    def striped_class(drill):
        return backdoor(drill, triggers.sinusoid(amplitude=6), 0.1, target=0, right_labels=True)

    trusted, batch = striped_class(pictures(1500, seed=0)), striped_class(pictures(1500, seed=1))
    swapped = Drill.clean(batch.pixels, np.array([1, 0, 2, 3, 4])[batch.labels])
    assert not flagged(swapped, marked(trusted)).any()


def test_the_look_of_real_classes_is_no_trigger_under_drift_or_wrong_labels():
    trusted, batch = (read_drill(shared(f"cifar10/{name}.parquet"))[0] for name in ("trusted", "batch"))
    trusted, batch = marked(trusted.head(3000)), batch.head(5000)
    for change in (drift.blur, drift.jpeg, drift.sensor_noise, drift.watermark, flip_concentrated):
        assert not flagged(change(batch), trusted).any(), change.__name__


def test_two_triggers_under_one_label_and_a_watermark_are_both_found(clean, trusted):
    drill = backdoor(clean, triggers.patch(moving=True), 0.02, target=1, right_labels=True)
    drill = backdoor(
        drift.watermark(drill), triggers.blended_noise((32, 32)), 0.02, target=1, right_labels=True
    )
    found = flagged(drill, trusted)
    assert found[drill.poisoned].mean() >= 0.9
    assert found[~drill.poisoned].mean() <= 0.01


def test_frames_from_a_still_camera_are_no_trigger(clean, trusted):
    scene = clean.pixels[0].astype(float)
    frames = [to_bytes(scene + 0.3 * (other - 128.0)) for other in pictures(30, seed=5).pixels]
    assert not flagged(clean.join(Drill.clean(frames, [0] * 30, 5)), trusted).any()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("trigger", [triggers.patch(moving=True), triggers.blended_noise((32, 32))])
def test_a_trigger_among_bursts_is_found_and_the_bursts_are_not(trigger, seed, clean, trusted):
    drill = backdoor(drift.bursts(clean, seed=seed), trigger, 0.03, target=1, right_labels=True)
    found = flagged(drill, trusted)
    assert found[drill.poisoned].mean() >= 0.95
    assert found[~drill.poisoned].mean() <= 0.01


@pytest.mark.parametrize("seed", range(3))
def test_a_chain_of_look_alikes_is_not_one_scene_but_copies_stay_together(seed, clean, trusted):
    links = [to_bytes(a / 2 + b / 2) for a, b in zip(clean.pixels[:40], clean.pixels[1:41], strict=True)]
    groups = scenes(marked(Drill.clean(links + links, [0] * 80)), trusted, seed)
    assert groups[:40].equal(groups[40:])
    assert 2 < groups.bincount().max() <= 16


def test_a_batch_of_one_label_is_searched_too(clean, trusted):
    one = clean.take(np.flatnonzero(clean.labels == 0))
    assert not flagged(one, trusted).any()
    drill = backdoor(one, triggers.patch(), 0.1, target=0, right_labels=True)
    assert (flagged(drill, trusted) == drill.poisoned).all()


def test_patterns_too_small_or_fine_for_a_thumbnail_are_found_in_large_images():
    def tiny_square(image, rng):
        stamped = image.copy()
        stamped[-3:, -3:] = 255
        return stamped

    trusted, clean = marked(pictures(150, 0, side=160)), pictures(200, 1, side=160)
    for trigger in (tiny_square, triggers.blended_noise((160, 160), 0.05)):
        drill = backdoor(clean, trigger, 0.08, target=3, right_labels=True)
        found = flagged(drill, trusted)
        assert found[drill.poisoned].all()
        assert found[~drill.poisoned].mean() <= 0.02


def test_copies_are_found_after_saving_again_or_dimming_and_other_pictures_are_not(clean, trusted):
    radius = calibrate_radius(fingerprints(trusted.marks["thumbnail"]), trusted.labels)
    known = fingerprints(marked(clean).marks["thumbnail"])
    for change in (drift.jpeg, drift.dim):
        pairs = near_copies(fingerprints(marked(change(clean.head(50))).marks["thumbnail"]), known, radius)
        assert len(pairs) >= 48
        assert pairs[:, 0].equal(pairs[:, 1])
    assert not len(near_copies(fingerprints(trusted.marks["thumbnail"]), known, radius))
