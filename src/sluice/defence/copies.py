"""Near copies: the same picture, saved again, resized or slightly changed."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

from sluice.defence.tensors import dct_matrix, opponent_colours

_FREQUENCIES = 8
_INDEXED = 4  # the index holds the brightness frequencies below this
_CANDIDATES = 8
_WIDEST = 0.12  # a JPEG at quality 50 moves a 32-pixel image by about half of this
_FAINT = 1.0  # a flat image has no shape: its noise must not be scaled up into one


def fingerprints(thumbnails: Tensor) -> Tensor:
    """Return unit vectors of the coarse shapes and colours of byte thumbnails, whatever their exposure."""
    basis = dct_matrix(thumbnails.shape[-1])[:_FREQUENCIES]
    spectra = torch.einsum("oc,ncuv->nouv", opponent_colours(), basis @ (thumbnails / 255) @ basis.T)
    spectra[:, 1:, _INDEXED:] = spectra[:, 1:, :, _INDEXED:] = 0  # JPEG keeps little fine colour
    brightness = spectra[:, 0, 0, 0].clone()
    spectra[:, 0, 0, 0] = 0
    flat = spectra.flatten(1).norm(dim=1) < _FAINT
    spectra[flat, 0, 0, 0] = brightness[flat]
    return spectra.flatten(1) / spectra.flatten(1).norm(dim=1, keepdim=True).clamp_min(_FAINT)


def calibrate_radius(trusted: Tensor, labels: Tensor) -> float:
    """Return the distance within which images are copies: half of that of the nearest 2% of trusted ones."""
    distances = torch.cdist(trusted, trusted).fill_diagonal_(torch.inf)
    nearest, across = distances.amin(1), distances.masked_fill_(labels[:, None] == labels, torch.inf).amin(1)
    # Copies among the trusted images must not shrink it, but classes that all look alike must.
    distinct = nearest[nearest > _WIDEST / 4]
    return min(_WIDEST, *(float(each.quantile(0.02)) / 2 for each in (distinct, across) if len(each)))


def near_copies(queries: Tensor, known: Tensor, radius: float) -> Tensor:
    """Return (pairs, 2) positions in `queries` and `known`, up to a few for each query, the nearest first.

    Distances over a few frequencies are lower bounds, so a tree over those finds the pairs without trying all.
    """
    if not len(queries) or not len(known):
        return torch.empty(0, 2, dtype=torch.long)
    coarse = (torch.arange(_INDEXED)[:, None] * _FREQUENCIES + torch.arange(_INDEXED)).flatten()
    tree = KDTree(known[:, coarse].numpy(), balanced_tree=False)
    _, found = tree.query(
        queries[:, coarse].numpy(), _CANDIDATES, distance_upper_bound=radius, workers=torch.get_num_threads()
    )
    query, rank = np.nonzero(found < len(known))
    pairs = torch.from_numpy(np.stack([query, found[query, rank]], axis=1))
    near = [
        F.pairwise_distance(queries[part[:, 0]].float(), known[part[:, 1]].float()) <= radius
        for part in pairs.split(8192)
    ]
    return pairs[torch.cat(near)]


def copy_groups(prints: Tensor, radius: float) -> Tensor:
    """Number the images so that copies, and copies of copies, share a number."""
    pairs = near_copies(prints, prints, radius).numpy()
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(prints), len(prints)))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()
