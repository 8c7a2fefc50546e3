"""Make version 1 of a dataset from trusted images."""

import os

from sluice.settings import Settings
from sluice.stages.fine_tune import fine_tune
from sluice.stages.promote import create
from sluice.stages.run import Run
from sluice.stages.trust.guard import Source, extend_guard
from sluice.store.manifest import Manifest


def initialize(
    settings: Settings, trusted: str | os.PathLike[str], *, holdout: Source = None, watchlist: Source = None
) -> Manifest:
    run = Run.start(settings)
    run.dataset.require_new()
    guard = extend_guard(run, None, trusted=trusted, holdout=holdout, watchlist=watchlist)
    return create(run, guard, fine_tune(run, guard, guard.trusted))
