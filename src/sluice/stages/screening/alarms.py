"""Putting an alarm together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sluice.defence.records import Alarm, AlarmKind, Picture
from sluice.stages.screening.candidates import Candidates

_ROWS = 200


def alarm(
    batch: Candidates,
    kind: AlarmKind,
    message: str,
    concerned: Tensor,
    scores: Tensor,
    pictures: Sequence[Picture] = (),
) -> Alarm:
    """`concerned` are positions among the candidates, and `scores` rank all candidates."""
    worst = concerned[scores[concerned].argsort(descending=True, stable=True)]
    classes, counts = batch.labels[concerned].unique(return_counts=True)
    return Alarm(
        kind=kind,
        message=message,
        classes=tuple(batch.classes[i] for i in classes[torch.argsort(-counts, stable=True)].tolist()),
        images=len(concerned),
        rows=tuple(batch.row[worst[:_ROWS]].tolist()),
        pictures=tuple(pictures),
    )
