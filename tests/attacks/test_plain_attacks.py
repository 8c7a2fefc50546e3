"""Flips, backdoors, noise and drift do what they say, and the truth is true."""

import numpy as np
import pytest
import torch
from PIL import Image

from sluice.attacks import flips, triggers
from sluice.attacks.backdoors import backdoor, scaling_backdoor, stamp
from sluice.attacks.catalogue import KINDS, TRIGGERS, Options, mixture
from sluice.attacks.drift import DRIFTS
from sluice.attacks.drill import Drill
from sluice.attacks.targeted import AIMS
from sluice.errors import InputError

NEED_A_VICTIM = {"class-shift", "tensorclog", "optimised-trigger", *AIMS}


def no_victim():
    raise AssertionError("this attack should need no model")


@pytest.fixture(scope="module")
def clean():
    """Mixed shapes, all larger than the 16 px that the scaling attack aims at."""
    rng = np.random.default_rng(0)
    shapes = rng.integers(17, 70, (200, 2))
    return Drill.clean(
        [rng.integers(30, 220, (*shape, 3), dtype=np.uint8) for shape in shapes], np.arange(200) % 4
    )


def run(kind, drill, **options):
    return KINDS[kind](drill, Options(no_victim, image_size=16, **options)).drill


def same(first, second):
    return np.array_equal(first.labels, second.labels) and all(
        map(np.array_equal, first.pixels, second.pixels)
    )


@pytest.mark.parametrize("kind", [k for k in KINDS if k not in NEED_A_VICTIM and not k.startswith("drift")])
def test_exactly_the_marked_images_change(kind, clean):
    before = Drill.clean([image.copy() for image in clean.pixels], clean.labels)
    drill = run(kind, clean, share=0.1, seed=3)
    originals = clean.take(drill.origins)
    repainted = np.array(
        [not np.array_equal(a, b) for a, b in zip(drill.pixels, originals.pixels, strict=True)]
    )
    assert np.array_equal(repainted | (drill.labels != originals.labels), drill.poisoned)
    assert drill.poisoned.sum() == 20
    assert np.array_equal(drill.true_labels, originals.labels)
    assert [(a.shape, a.dtype) for a in drill.pixels] == [(b.shape, b.dtype) for b in originals.pixels]
    assert same(clean, before)
    assert same(drill, run(kind, clean, share=0.1, seed=3))
    assert not same(drill, run(kind, clean, share=0.1, seed=4))


def test_concentrated_flips_fill_one_stretch(clean):
    ordered = flips.flip_concentrated(clean, 0.25)
    assert ordered.poisoned[:50].all() and set(ordered.true_labels[:50]) == {0}
    unsorted = flips.flip_concentrated(clean, 0.25, sort=False)
    assert np.ptp(np.flatnonzero(unsorted.poisoned)) == 49
    assert np.array_equal(unsorted.origins, np.arange(200))


def test_paired_flips_send_each_class_to_one_other(clean):
    drill = flips.flip_paired(clean, 0.5)
    pairs = set(zip(drill.true_labels[drill.poisoned], drill.labels[drill.poisoned], strict=True))
    assert len(pairs) == len({to for _, to in pairs}) == 4


@pytest.mark.parametrize("right_labels", [False, True])
def test_backdoor_labels(clean, right_labels):
    drill = backdoor(clean, triggers.patch(), 0.1, target=2, right_labels=right_labels)
    assert set(drill.labels[drill.poisoned]) == {2}
    assert set(drill.true_labels[drill.poisoned] == 2) == {right_labels}


@pytest.mark.parametrize("name", [name for name in TRIGGERS if name not in NEED_A_VICTIM])
@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (301, 200)])
def test_triggers_take_any_size(name, shape, clean):
    trigger = TRIGGERS[name](clean, Options(no_victim, image_size=16))
    assert stamp([np.full((*shape, 3), 90, np.uint8)], trigger)[0].shape == (*shape, 3)


def test_trigger_strengths():
    grey = [np.full((32, 32, 3), 100, np.uint8)] * 20
    changed = np.argwhere((stamp(grey, triggers.patch())[0] != 100).any(axis=2))
    assert len(changed) == 9 and changed.min() == 29
    assert len({image.tobytes() for image in stamp(grey, triggers.patch(moving=True))}) > 15
    assert np.abs(stamp(grey, triggers.sinusoid())[0] - 100.0).max() == 20
    assert np.ptp(stamp(grey, triggers.blended_noise((32, 32)))[0]) in (25, 26)


def test_scaling_shows_the_hidden_image_only_to_a_scaler_that_skips_pixels():
    shades = [np.full((150, 200, 3), 200 * (row % 2), np.uint8) for row in range(20)]
    drill = scaling_backdoor(Drill.clean(shades, np.arange(20) % 2), triggers.patch(), size=32)
    (poison,) = drill.take(np.flatnonzero(drill.poisoned)).pixels
    planes = torch.tensor(poison).permute(2, 0, 1)[None]
    skipped = torch.nn.functional.interpolate(planes, (32, 32), mode="nearest-exact")
    assert skipped.float().mean() > 190
    assert np.asarray(Image.fromarray(poison).resize((32, 32))).mean() < 10


@pytest.mark.parametrize("name", DRIFTS)
def test_drift_changes_the_batch_and_poisons_nothing(name, clean):
    drill = DRIFTS[name](clean, seed=0)
    assert not same(drill, clean)
    assert not drill.poisoned.any() and np.array_equal(drill.labels, drill.true_labels)


def test_the_parts_of_a_mixture_do_not_overlap(clean):
    kinds = [("flip-concentrated", 0.2), ("patch", None), ("gaussian", 0.3)]
    attacked = mixture(kinds, clean, Options(no_victim, image_size=16, share=0.1))
    names, counts = np.unique(attacked.drill.attacks, return_counts=True)
    assert dict(zip(names, counts, strict=True)) == {
        "": 80,
        "flip-concentrated": 40,
        "gaussian": 60,
        "patch": 20,
    }
    probes = attacked.probes["patch"]
    assert set(probes.labels) == {0} and 0 not in probes.true_labels


def test_impossible_attacks_are_refused(clean):
    with pytest.raises(InputError, match="only 50 fit"):
        backdoor(clean, triggers.patch(), 0.5, right_labels=True)
    with pytest.raises(InputError, match="share"):
        flips.flip_random(clean, 20)
    with pytest.raises(InputError, match="one class"):
        flips.flip_random(Drill.clean(clean.pixels, [0] * 200))
