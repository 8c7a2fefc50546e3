"""Gaussian noise, the Data Washing paper's example of an attack that is neither paralysis nor targeted."""

import numpy as np

from sluice.attacks.drill import Drill, to_bytes


def gaussian_noise(drill: Drill, share: float = 1.0, *, deviation: float = 0.1, seed: int = 0) -> Drill:
    """Add noise whose `deviation` is a share of the full range."""
    rng = np.random.default_rng(seed)
    rows = drill.choose(drill.count(share), rng)
    noisy = [to_bytes(rng.normal(drill.pixels[row], 255 * deviation)) for row in rows]
    return drill.plant("gaussian", rows, pixels=noisy)
