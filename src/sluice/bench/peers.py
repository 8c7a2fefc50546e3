"""Other ways to screen a batch, on the same features. cleanlab and ART come with the `peers` extra."""

import importlib.util
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sluice.attacks.drill import Drill
from sluice.bench.lab import Lab
from sluice.bench.rows import removal
from sluice.defence.partition import rpia, spia
from sluice.model.head import fit_head

Figures = dict[str, dict[str, float]]

_FOLDS = 5
_SMALL_CLUSTER = 0.35
# The paper's settings. Its best n for RPIA, 2,000 of 10,000, is kept as parts of five images.
DELTA, ROUNDS = 0.2, 100
_SPIA_PARTS, _RPIA_PART_SIZE = 100, 5


def missing() -> list[str]:
    return [name for name in ("cleanlab", "art") if importlib.util.find_spec(name) is None]


def partitions(lab: Lab, drill: Drill, seed: int) -> Figures:
    """SPIA and RPIA, with a head fitted on the trusted images as the inspector."""
    inspector = lab.train()
    agrees = torch.from_numpy(lab.predict(inspector, drill.pixels) == drill.labels)
    accuracy, generator = lab.accuracy(inspector) / 100, torch.Generator().manual_seed(seed)
    parts = max(1, len(drill) // _RPIA_PART_SIZE)
    removed = {
        "SPIA": spia(agrees, parts=_SPIA_PARTS, accuracy=accuracy, delta=DELTA),
        "RPIA": rpia(agrees, parts=parts, rounds=ROUNDS, accuracy=accuracy, delta=DELTA, generator=generator),
    }
    return {name: removal(drill, mask.numpy()) for name, mask in removed.items()}


def cleanlab(lab: Lab, drill: Drill) -> Figures:
    """`find_label_issues` with its defaults, on both kinds of out-of-sample probabilities."""
    if "cleanlab" in missing():
        return {}
    features, trusted = lab.features(drill.pixels), lab.trusted_features
    labels, trusted_labels = torch.tensor(drill.labels), torch.tensor(lab.sets.trusted.labels)

    def compute() -> list[np.ndarray]:
        from cleanlab.filter import find_label_issues

        everything = torch.cat([labels, trusted_labels])
        by_trusted = fit_head(trusted, trusted_labels, drill.classes).logits(features).softmax(dim=1)
        by_folds = _out_of_fold(torch.cat([features, trusted]), everything, drill.classes)
        # cleanlab refuses a batch of one class; there the trusted images go in with it.
        count = len(drill) if len(labels.unique()) > 1 else len(everything)
        return [
            find_label_issues(everything[:count].numpy(), chances[:count].double().numpy(), n_jobs=1)[
                : len(drill)
            ]
            for chances in (torch.cat([by_trusted, by_folds[len(drill) :]]), by_folds)
        ]

    key = [part.numpy() for part in (features, labels, trusted, trusted_labels)]
    masks = _remember(lab, "cleanlab", key, compute)
    return {"cleanlab, trusted head": removal(drill, masks[0]), "cleanlab, folds": removal(drill, masks[1])}


def art(lab: Lab, drill: Drill) -> Figures:
    """ART's activation clustering and spectral signatures, each in the better of two settings."""
    if "art" in missing():
        return {}
    features, labels = lab.features(drill.pixels).numpy(), drill.labels
    # Spectral signatures must be told how much poison to expect. They are told the truth, in both senses.
    shares = [drill.poisoned.mean(), max(drill.poisoned[labels == label].mean() for label in set(labels))]

    def compute() -> list[np.ndarray]:
        from art.defences.detector.poison import ActivationDefence, SpectralSignatureDefense
        from art.estimators.classification import PyTorchClassifier

        # ART reads the activations of a network's last layer; here they are the features themselves.
        network = PyTorchClassifier(
            torch.nn.Sequential(torch.nn.Identity()),
            torch.nn.CrossEntropyLoss(),
            input_shape=features.shape[1:],
            nb_classes=len(set(labels)),
            device_type="cpu",
        )
        one_hot = (labels[:, None] == np.unique(labels)).astype(np.float32)
        dimensions = min(10, int(one_hot.sum(axis=0).min()))
        _, clean = ActivationDefence(network, features, one_hot).detect_poison(
            nb_clusters=2, nb_dims=dimensions, reduce="PCA", cluster_analysis="smaller"
        )
        smaller = np.array(clean) == 0
        # ART's "relative-size" analysis, which fails under current NumPy, spares clusters of a fair size.
        small = one_hot @ (smaller @ one_hot / one_hot.sum(axis=0)) < _SMALL_CLUSTER
        spectral = [
            SpectralSignatureDefense(network, features, one_hot, expected_pp_poison=share).detect_poison()[1]
            for share in shares
        ]
        return [smaller, smaller & small, *(np.array(clean) == 0 for clean in spectral)]

    figures = [removal(drill, mask) for mask in _remember(lab, "art", [features, labels, shares], compute)]

    def better(pair: list[dict[str, float]]) -> dict[str, float]:
        return max(pair, key=lambda rates: rates.get("RPR", 0) - rates.get("RBR", 0))

    return {"ART clustering": better(figures[:2]), "ART spectral": better(figures[2:])}


def _out_of_fold(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    folds = torch.empty_like(labels)
    folds[shuffled[labels[shuffled].argsort(stable=True)]] = torch.arange(len(labels)) % _FOLDS
    chances, head = torch.empty(len(labels), classes), None
    for fold in range(_FOLDS):
        held = folds == fold
        head = fit_head(features[~held], labels[~held], classes, start=head)
        chances[held] = head.logits(features[held]).softmax(dim=1)
    return chances


def _remember(lab: Lab, name: str, key: object, compute: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # both libraries warn about small classes and optional packages
        return lab.disk.arrays(name, key, compute)
