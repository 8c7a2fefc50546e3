"""Go back to an earlier version, by making a new one."""

from sluice.errors import InputError
from sluice.store import changes
from sluice.store.dataset import Dataset
from sluice.store.manifest import Manifest, Stamp


def roll_back(
    dataset: Dataset,
    version: int | None = None,
    *,
    reason: str | None = None,
    author: str | None = None,
    restore_retracted: bool = False,
) -> tuple[Manifest, Manifest]:
    """Return the version that was current and the one that is: the same, if there was nothing to change.

    Without `version`, the last change is undone. The target is chosen once, so a batch that is promoted
    meanwhile is rolled back too, and never in place of the change that was meant.
    """
    start = dataset.current()
    number = _origin(dataset, start) - 1 if version is None else version
    if version is None and number == 0:
        raise InputError("The dataset is as `init` made it, so there is nothing to roll back.")
    target = dataset.version(number)

    def attempt(base: Manifest) -> tuple[Manifest, Manifest]:
        if _origin(dataset, base) == _origin(dataset, target):
            return base, base
        if not restore_retracted:
            _refuse_retracted(dataset, base, target)
        stamp = Stamp.now(reason or f"Back to version {target.version}", author=author)
        return base, dataset.commit(changes.rolled_back(base, stamp, target))

    return dataset.retrying(attempt)


def _origin(dataset: Dataset, manifest: Manifest) -> int:
    """Return the version that first had this content.

    Counting back from there, a second rollback goes further back instead of bringing back what the first
    took out.
    """
    while manifest.restores:
        manifest = dataset.version(manifest.restores)
    return manifest.version


def _refuse_retracted(dataset: Dataset, base: Manifest, target: Manifest) -> None:
    """A retracted batch must not return as a side effect of undoing something else."""
    for entry in base.ledger:
        then = target.entry(entry.batch_id)
        returns = entry.decision == "retracted" and then and then.decision == "promoted"
        if returns and not entry.version == _origin(dataset, base) == target.version + 1:
            raise InputError(
                f"Version {target.version} holds {entry.name!r}, which version {entry.version} retracted. "
                "Use `sluice retract` on the other batches, or --restore-retracted to bring it back."
            )
