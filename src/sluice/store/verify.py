"""Check every object of a dataset against the hash that was recorded for it."""

from concurrent.futures import ThreadPoolExecutor

from sluice.progress import track
from sluice.records import ObjectRef, Record
from sluice.store.dataset import Dataset
from sluice.store.errors import DamagedObject, MissingObject
from sluice.store.objects import CACHE
from sluice.store.survey import Problem, Survey


class Verification(Record):
    """`version` is None if the pointer cannot be read."""

    version: int | None
    objects: int
    bytes: int
    problems: tuple[Problem, ...]


def verify(dataset: Dataset) -> Verification:
    """Read all that any version or finished run needs, and whatever else is named by its hash."""
    store = dataset.store
    survey = Survey(dataset)
    wanted: dict[str, tuple[ObjectRef, str | None]] = dict(survey.needs)
    for run_id, run in sorted(survey.finished.items()):
        for ref in run.refs:
            wanted.setdefault(ref.key, (ref, f"run {run_id}"))
    for prefix in (f"{dataset.objects}/", f"{dataset.manifests}/", CACHE):
        for entry in store.list(prefix):
            if named := entry.as_ref():
                wanted.setdefault(entry.key, (named, None))

    def check(ref: ObjectRef, needed_by: str | None) -> None:
        try:
            store.read(ref)
        except DamagedObject as error:
            survey.note(error, needed_by)
        except MissingObject as error:
            if needed_by:  # `gc` may take anything else at any time
                survey.note(error, needed_by)

    with track("Checking objects", len(wanted)) as advance, ThreadPoolExecutor(4) as pool:
        for _ in pool.map(lambda item: check(*item), wanted.values()):
            advance(1)
    return Verification(
        version=survey.version,
        objects=len(wanted),
        bytes=sum(ref.size for ref, _ in wanted.values()),
        problems=tuple(problem for _, problem in sorted(survey.problems.items())),
    )
