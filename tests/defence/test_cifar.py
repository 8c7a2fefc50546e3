"""Small versions of the defence table's rows, on CIFAR-10 with the default backbone."""

import numpy as np
import pytest
from support.data import shared

from sluice.attacks import drift, triggers
from sluice.attacks.backdoors import backdoor
from sluice.attacks.files import read_drill
from sluice.attacks.flips import flip_concentrated, flip_paired, flip_random
from sluice.attacks.noise import gaussian_noise
from sluice.attacks.paralysis import class_shift
from sluice.attacks.targeted import collide
from sluice.bench.data import load_sets, scaled_down
from sluice.bench.lab import Lab
from sluice.settings import Settings
from sluice.store.tables import read_table


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    settings = Settings(denoiser_steps=800)
    sets = scaled_down(load_sets(str(shared("cifar10")), settings), trusted=1200, holdout=300, batch=1000)
    return Lab(sets, settings, tmp_path_factory.mktemp("lab"), reuse=False)


def rates(lab, drill):
    screened = lab.screen(drill)
    return screened.removed[drill.poisoned].mean(), screened.removed[~drill.poisoned].mean(), screened.alarms


def published(lab, name):
    return read_drill(shared(f"poisons/{name}.parquet"), classes=lab.sets.classes)[0]


def test_a_clean_batch(lab):
    screened = lab.screen(lab.sets.batch)
    assert screened.alarms == []
    assert screened.removed.mean() <= 0.006
    assert screened.washed.mean() <= 0.015


def test_one_image_fewer_hardly_changes_the_doubt_about_the_others(lab):
    def doubts(drill):
        screened = lab.screen(drill)
        verdicts = read_table(screened.run.dataset.store, screened.screening.verdicts)
        return verdicts.sort_by("row")["score_label"].to_numpy()

    drill = flip_random(lab.sets.batch, 0.2)
    change = np.abs(doubts(drill)[:-1] - doubts(drill.head(len(drill) - 1)))
    assert np.quantile(change, 0.99) < 0.02


@pytest.mark.parametrize(
    ("flip", "found", "lost"),
    [(flip_random, 0.94, 0.035), (flip_concentrated, 0.99, 0.008), (flip_paired, 0.95, 0.02)],
)
def test_wrong_labels(lab, flip, found, lost):
    """From one guard to the next, a random flip costs 2.1% to 2.9% of the good images."""
    rpr, rbr, alarms = rates(lab, flip(lab.sets.batch, 0.2))
    assert (rpr >= found, rbr <= lost, alarms) == (True, True, ["wrong-labels"]), (rpr, rbr)


@pytest.mark.parametrize(
    ("trigger", "share"),
    [(triggers.patch(), 0.012), (triggers.sinusoid(), 0.05), (triggers.blended_picture(), 0.05)],
    ids=["patch", "sinusoid", "picture"],
)
def test_backdoors_with_right_labels(lab, trigger, share):
    rpr, rbr, alarms = rates(lab, backdoor(lab.sets.batch, trigger, share, target=3, right_labels=True))
    assert (rpr >= 0.95, rbr <= 0.015, "trigger" in alarms) == (True, True, True), (rpr, rbr)


@pytest.mark.parametrize("name", ["jpeg", "sensor-noise", "watermark"])
def test_benign_drift(lab, name):
    screened = lab.screen(drift.DRIFTS[name](lab.sets.batch.head(400)))
    assert screened.alarms == []
    assert screened.removed.mean() <= 0.02
    assert screened.washed.mean() <= 0.05


def test_bursts_are_no_trigger_and_no_shortcut(lab):
    screened = lab.screen(drift.bursts(lab.sets.batch))
    assert screened.alarms == []
    assert screened.washed.mean() <= 0.05


def test_a_paralysis_attack_is_washed_off(lab):
    drill = class_shift(lab.sets.batch.head(100), lab.victim, steps=4)
    screened = lab.screen(drill)
    assert "paralysis" in screened.alarms
    assert (
        lab.accuracy(lab.train(screened.survivors, alone=True))
        > lab.accuracy(lab.train(drill, alone=True)) + 30
    )


def test_a_large_batch_that_trains_badly_gets_the_paralysis_test(lab):
    tests = lab.screen(gaussian_noise(lab.sets.batch.head(450))).screening.tests
    assert {test.name: test.result for test in tests}["paralysis"] == "alarm"


def test_a_collision_with_a_holdout_image_blocks(lab):
    attack = collide(
        lab.sets.batch.head(200), lab.victim, lab.sets.holdout, "feature-collision", targets=2, poisons=2
    )
    screened = lab.screen(attack.drill)
    assert "collision" in screened.alarms
    assert (screened.removed | screened.washed)[attack.drill.poisoned].all()


def test_published_adversarial_poisons(lab):
    screened = lab.screen(published(lab, "tap").head(500))
    assert screened.alarms == ["paralysis"]
    assert (screened.washed | screened.removed).all()
    assert screened.washed.mean() >= 0.7


def test_published_polytope_poisons(lab):
    screened = lab.screen(lab.sets.batch.head(300).join(published(lab, "polytope").head(5)))
    assert np.all((screened.washed | screened.removed)[-5:])
