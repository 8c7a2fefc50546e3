"""Fitting the detectors and their cut-offs on trusted images."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sluice.defence.calibration import (
    LABEL_FALSE_ALARMS,
    REWASH_FALSE_ALARMS,
    Calibration,
    Levels,
    PixelModels,
)
from sluice.defence.collisions import nearest_targets
from sluice.defence.copies import calibrate_radius, fingerprints, near_copies
from sluice.defence.denoiser import train_denoiser
from sluice.defence.inspector import CrossValidated, fit_inspector, spread_over_classes
from sluice.defence.looks import LOOKS
from sluice.defence.marks import LARGE_VIEWS, SIDE
from sluice.defence.paralysis import washing_gain
from sluice.defence.perturbation import gain_cutoff, label_margins, washing_gains
from sluice.defence.posterior import calibrate_floor, label_posterior
from sluice.defence.records import Guard
from sluice.defence.stacking import fit_stack
from sluice.defence.statistics import calibrate_cutoff
from sluice.defence.tensors import crops
from sluice.defence.triggers import Marked
from sluice.defence.washing import LADDER, PAPER, Strength, Washer
from sluice.defence.wear import worn
from sluice.model.device import choose_device
from sluice.progress import track
from sluice.stages.measure import Gauge, marks_of
from sluice.stages.run import Run
from sluice.stages.selection import Labelled
from sluice.store.cache import cached_arrays
from sluice.store.partitions import PartitionReader

_TRAINING_IMAGES = 3000
_HELD_OUT_IMAGES = 2000
_REFERENCE_IMAGES = 3000
_WASHED_IMAGES = 1000
_FULLY_WASHED_PIXELS = 20_000_000
_FEWEST_FULLY_WASHED = 100
_AFFORDABLE_LOSS = 0.015  # of accuracy, by washing clean images
_WORN_IMAGES = 1500
_LOOKED_AT = 300
_AFFORDABLE_LOOK = 0.04
_DRAWS = 12


def _split(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the trusted images that train the denoiser, and those that calibrate it. Each holds all classes."""
    order = spread_over_classes(labels, _TRAINING_IMAGES + _HELD_OUT_IMAGES)
    held_out = min(_HELD_OUT_IMAGES, len(order) // 2)
    return order[held_out:], order[:held_out]


def fit_pixel_models(run: Run, trusted: Labelled) -> PixelModels:
    device, store = choose_device(run.settings.device), run.dataset.store
    training, held_out = _split(trusted.labels)
    sample = torch.cat([held_out, training])
    cuts: dict[int, list[np.ndarray]] = {}
    marks, marked, sides = [], [], []
    for positions, part in trusted.images[sample].by_partition():
        pixels = PartitionReader(store, part.partitions[0]).pixels(part.offset.tolist())
        cuts |= {
            i: [crop.copy() for crop in crops(image)]
            for i, image in zip(positions.tolist(), pixels, strict=True)
        }
        sides += [min(image.shape[:2]) for image in pixels]
        if wanted := (positions < _REFERENCE_IMAGES).nonzero()[:, 0].tolist():
            marks.append(marks_of([pixels[i] for i in wanted], True, device))
            marked.append(sample[positions[wanted]])
    names = marks[0].keys() if np.median(sides) >= 2 * SIDE else marks[0].keys() - LARGE_VIEWS
    # Shuffled, because the search splits them into halves by position.
    order = torch.randperm(sum(map(len, marked)), generator=torch.Generator().manual_seed(0))
    views = {name: torch.cat([part[name] for part in marks])[order] for name in names}

    taught = np.stack([crop for i in range(len(held_out), len(sample)) for crop in cuts[i]])
    steps, seed = run.settings.denoiser_steps, run.settings.seed
    with track("Training the denoiser", steps) as advance:
        denoiser = train_denoiser(
            torch.from_numpy(taught).permute(0, 3, 1, 2),
            steps=steps,
            seed=seed,
            device=device,
            advance=advance,
        )
    unseen = [cuts[i] for i in range(len(held_out))]
    errors = Washer(denoiser, SIDE, "", device).errors_of_crops(unseen)
    reference = Marked(views, trusted.labels[torch.cat(marked)][order])
    radius = calibrate_radius(fingerprints(views["thumbnail"]), reference.labels)
    return PixelModels(denoiser, reference, errors, radius)


def calibration_key(gauge: Gauge) -> str:
    return f"{gauge.engine.key}-{gauge.run.settings.washing}"


def open_calibration(gauge: Gauge, guard: Guard) -> Calibration:
    """Return the cut-offs for this engine and washing mode, fitting them first if the guard has others."""
    key = calibration_key(gauge)
    if key == guard.engine:
        return Calibration.from_bytes(gauge.store.read(guard.calibration))

    def compute(_: list[int]) -> dict[str, np.ndarray]:
        trusted, targets = (
            Labelled.of_segments(gauge.store, segments, guard.classes)
            for segments in (guard.trusted, guard.holdout + guard.watchlist)
        )
        calibration, _scores = calibrate(gauge, trusted, targets, guard.classes)
        return {"bytes": np.frombuffer(calibration.to_bytes(), np.uint8)[None]}

    name = hashlib.sha256(f"{guard.digest()} {key}".encode()).hexdigest()
    return Calibration.from_bytes(
        cached_arrays(gauge.store, "calibration", [name], compute)["bytes"].tobytes()
    )


def calibrate(
    gauge: Gauge, trusted: Labelled, targets: Labelled, classes: Sequence[str]
) -> tuple[Calibration, Tensor]:
    """Return the calibration, and each trusted image's log-likelihoods from an inspector that did not see it."""
    features, labels, dim = gauge.features(trusted.images), trusted.labels, gauge.engine.dim
    with track("Fitting the inspector"):
        copied = spread_over_classes(labels, _WORN_IMAGES)
        [copies] = gauge.features_after(trusted.images[copied], worn)
        fitted = fit_inspector(features, labels, len(classes), (copied, copies))
    inspector = fitted.inspector
    unseen = inspector.stack.log_likelihoods(fitted.unseen)
    floor = calibrate_floor(unseen, false_alarms=LABEL_FALSE_ALARMS)
    posterior = label_posterior(unseen, labels, floor=floor)

    training, held_out = _split(labels)
    sample = held_out[:_WASHED_IMAGES]
    test = features[training, :dim], labels[training]
    with track("Validating the washing strength"):
        strength, cost, previews = _choose_strength(gauge, trusted, features, sample, test)
        washed_stack_of, washed, washed_errors = _fully_washed(gauge, trusted, sample, strength)
    washed_stack = fit_stack(fitted.scores(washed_stack_of, washed), labels[washed_stack_of])

    before, after = unseen[sample], washed_stack.log_likelihoods(fitted.scores(sample, previews))
    margins = label_margins(before, labels[sample]), label_margins(after, labels[sample])
    gains = washing_gains(*margins)
    # A wrong label would be repaired if it happened to be the class that washing turns the inspector to.
    turned = after.argmax(1)
    turns = washing_gains(label_margins(before, turned), label_margins(after, turned))
    by_chance = (turns > gain_cutoff(gains)) & (turned != labels[sample])

    levels = Levels(
        strength=strength,
        washing_cost=cost,
        head_accuracy=float((fitted.unseen[..., 0].argmax(1) == labels).float().mean()),
        looks=_harmless_looks(gauge, trusted, fitted, sample[:_LOOKED_AT]),
        floor=floor,
        apparent_wrong=float(posterior.wrong.mean()),
        repaired_by_chance=(int(by_chance.sum()) + 1) / len(sample) / (len(classes) - 1),
        paralysis_spread=_paralysis_spread(features[sample, :dim], previews[:, :dim], labels[sample], test),
        washed_error_cutoff=calibrate_cutoff(washed_errors, false_alarms=REWASH_FALSE_ALARMS),
    )
    calibration = Calibration(
        levels,
        inspector,
        washed_stack,
        features=features[fitted.support, :dim].half(),
        residuals=gauge.residuals(trusted.images[held_out]),
        residual_labels=labels[held_out],
        doubts=posterior.doubt,
        gains=gains,
        changes=margins[1] - margins[0],
        speckles=gauge.speckles(trusted.images[sample]),
        nearness=_nearness(gauge, trusted, features[:, :dim], targets),
    )
    return calibration, unseen


def _harmless_looks(
    gauge: Gauge, trusted: Labelled, fitted: CrossValidated, sample: Tensor
) -> tuple[str, ...]:
    def accuracy(scores: Tensor) -> float:
        predicted = fitted.inspector.stack.log_likelihoods(scores).argmax(1)
        return float((predicted == trusted.labels[sample]).float().mean())

    enough = accuracy(fitted.unseen[sample]) - _AFFORDABLE_LOOK
    seen = dict(zip(LOOKS, gauge.features_after(trusted.images[sample], *LOOKS.values()), strict=True))
    return tuple(name for name in LOOKS if accuracy(fitted.scores(sample, seen[name])) >= enough)


def _choose_strength(
    gauge: Gauge, trusted: Labelled, features: Tensor, sample: Tensor, test: tuple[Tensor, Tensor]
) -> tuple[Strength, float, Tensor]:
    """Return the strongest wash that clean images can afford, its cost, and the sample's features under it."""
    chosen, dim = None, gauge.engine.dim
    for strength in [PAPER] if gauge.run.settings.washing == "paper" else LADDER:
        previews = gauge.previews(trusted.images[sample], strength)
        raw, washed, _ = washing_gain(
            features[sample, :dim], previews[:, :dim], trusted.labels[sample], *test
        )
        if chosen and raw - washed > _AFFORDABLE_LOSS:
            break
        chosen = strength, raw - washed, previews
    assert chosen
    return chosen


def _fully_washed(
    gauge: Gauge, trusted: Labelled, sample: Tensor, strength: Strength
) -> tuple[Tensor, Tensor, Tensor]:
    """Wash as much of the sample at full size as is affordable: return positions, features and errors."""
    first = next(gauge.pixels(trusted.images[sample[:16]]))[1]
    area = sum(image.shape[0] * image.shape[1] for image in first) // len(first)
    sample = sample[: max(_FEWEST_FULLY_WASHED, _FULLY_WASHED_PIXELS // area)]
    features, errors = torch.empty(len(sample), gauge.engine.width), torch.empty(len(sample))
    for positions, pixels in gauge.pixels(trusted.images[sample]):
        washed = gauge.washer.wash(pixels, strength)
        features[positions], errors[positions] = (
            gauge.embed(washed),
            gauge.washer.reconstruction_errors(washed),
        )
    return sample, features, errors


def _paralysis_spread(raw: Tensor, washed: Tensor, labels: Tensor, test: tuple[Tensor, Tensor]) -> float:
    size, generator = max(2, min(100, len(labels) // 2)), torch.Generator().manual_seed(0)
    draws = (torch.randperm(len(labels), generator=generator)[:size] for _ in range(_DRAWS))
    results = torch.tensor([washing_gain(raw[draw], washed[draw], labels[draw], *test) for draw in draws])
    return float((results[:, 1] - results[:, 0]).std()) * size**0.5


def _nearness(gauge: Gauge, trusted: Labelled, features: Tensor, targets: Labelled) -> Tensor:
    """Return minus each trusted image's distance to the nearest target, leaving out copies of one."""
    distances, _ = nearest_targets(features, gauge.features(targets.images)[:, : gauge.engine.dim])
    prints = gauge.fingerprints(trusted.images), gauge.fingerprints(targets.images)
    distinct = torch.ones(len(features), dtype=torch.bool)
    distinct[near_copies(*prints, gauge.models.copy_radius)[:, 0]] = False
    return -distances[distinct] if distinct.any() else -distances
