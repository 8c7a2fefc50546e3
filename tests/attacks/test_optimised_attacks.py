"""The optimised attacks work against a real backbone, within their bounds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.data import digits

from sluice.attacks.backdoors import stamp
from sluice.attacks.cache import Cache
from sluice.attacks.drill import Drill
from sluice.attacks.optimised_trigger import optimised_trigger
from sluice.attacks.paralysis import class_shift, tensorclog, untrained_gradients
from sluice.attacks.targeted import AIMS, collide
from sluice.attacks.victim import Victim
from sluice.model.head import fit_head


def drill_of(start, stop):
    pixels, labels = digits(start, stop)
    return Drill.clean(pixels, list(map(int, labels)), 10)


@pytest.fixture(scope="module")
def victim():
    return Victim.of_backbone("resnet18.tv_in1k", 64, drill_of(0, 300), device="cpu")


def predict(victim, head, pixels):
    return head.logits(victim.features(pixels)).argmax(dim=1).numpy()


def largest_change(before, after):
    return max(np.abs(a.astype(int) - b).max() for a, b in zip(before.pixels, after.pixels, strict=True))


def test_class_shift_ruins_a_head_trained_on_it(victim):
    clean, test = drill_of(300, 400), drill_of(400, 500)
    drill = class_shift(clean, victim, bound=16)

    def accuracy(batch):
        head = fit_head(victim.features(batch.pixels), torch.tensor(batch.labels), 10)
        return (predict(victim, head, test.pixels) == test.labels).mean()

    assert largest_change(clean, drill) == 16 and np.array_equal(drill.labels, clean.labels)
    assert accuracy(drill) < accuracy(clean) - 0.4


def test_tensorclog_shrinks_the_gradients_of_images_of_any_size(victim):
    clean = drill_of(300, 310)
    clean = replace(clean, pixels=[image[: 32 - row % 3] for row, image in enumerate(clean.pixels)])
    drill = tensorclog(clean, victim)
    before, after = (
        untrained_gradients(victim.features(batch.pixels), batch.labels, 10, seed=0)
        for batch in (clean, drill)
    )
    assert largest_change(clean, drill) == 5 and (after < before).all()


@pytest.mark.parametrize("kind", AIMS)
def test_collisions_turn_their_target(kind, victim):
    clean = drill_of(300, 400)
    attack = collide(clean, victim, drill_of(400, 410), kind, targets=1, bound=48, steps=30)
    head = fit_head(victim.features(attack.drill.pixels), torch.tensor(attack.drill.labels), 10)
    assert attack.drill.poisoned.sum() == 5 and np.array_equal(attack.drill.labels, clean.labels)
    assert largest_change(clean, attack.drill) <= 48
    assert predict(victim, head, attack.targets.pixels) == attack.wanted != attack.targets.true_labels


def test_convex_polytope_aims_at_the_nearest_point_of_the_hull():
    corners = torch.tensor([[[0.0, 0], [2, 0], [0, 2]]] * 2)
    reached = AIMS["convex-polytope"](corners, torch.tensor([[[0.5, 0.2]], [[2.0, 2.0]]]))
    assert torch.allclose(reached[:, 0], torch.tensor([[0.5, 0.2], [1, 1]]), atol=1e-5)


def test_the_optimised_trigger_looks_like_its_class(victim):
    test = drill_of(400, 450)
    stamped = stamp(test.pixels, optimised_trigger(victim, target=3, bound=32, steps=15))
    assert largest_change(test, replace(test, pixels=stamped)) <= 32
    assert (predict(victim, victim.head, stamped) == 3).mean() > (test.labels == 3).mean() + 0.3


def test_an_attack_is_optimised_through_a_transform(victim):
    clean, keep = drill_of(300, 305), (torch.arange(32) < 16).float()
    drill = class_shift(clean, victim.through(lambda images: images * keep, "left half"), steps=2)
    change = np.abs(np.stack(drill.pixels).astype(int) - np.stack(clean.pixels))
    assert change[:, :, :16].any() and not change[:, :, 16:].any()


def test_the_cache_answers_only_for_the_same_attack(victim, tmp_path):
    def unloadable():
        raise LookupError

    clean, cached = drill_of(300, 312), replace(victim, cache=Cache(tmp_path))
    first, offline = tensorclog(clean, cached, steps=1), replace(cached, load=unloadable)
    assert largest_change(first, tensorclog(clean, offline, steps=1)) == 0
    for attack in (
        lambda: tensorclog(clean, offline, steps=2),
        lambda: tensorclog(clean, offline, steps=1, bound=4),
        lambda: tensorclog(clean, offline, steps=1, seed=1),
        lambda: tensorclog(clean.head(11), offline, steps=1),
        lambda: tensorclog(clean, offline.through(torch.sqrt, "root"), steps=1),
    ):
        with pytest.raises(LookupError):
            attack()
