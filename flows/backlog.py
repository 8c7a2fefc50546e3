"""What the watcher and the sweep both ask before they start a run. Imports no torch."""

from itertools import count

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import StateType

from sluice.settings import Settings
from sluice.stages.inbox import Inbox, inboxes

ARRIVAL_FLOW = "sluice-arrival"
SWEEP_FLOW = "sluice-sweep"

_PAGE = 200  # The most that a server gives by default.


def watched(settings: Settings) -> list[Inbox]:
    """Return the inbox of the dataset that the settings name or, if they name none, of every dataset."""
    return inboxes(settings.store, settings.dataset if "dataset" in settings.model_fields_set else None)


def queued(work_pool: str) -> set[tuple[str, str]]:
    """Return the dataset and batch of each run that waits for a worker."""
    found: set[tuple[str, str]] = set()
    with get_client(sync_client=True) as client:
        for offset in count(step=_PAGE):
            runs = client.read_flow_runs(
                flow_filter=FlowFilter(name={"any_": [ARRIVAL_FLOW]}),
                deployment_filter=DeploymentFilter(name={"any_": [work_pool]}),
                flow_run_filter=FlowRunFilter(state={"type": {"any_": [StateType.SCHEDULED]}}),
                limit=_PAGE,
                offset=offset,
            )
            found.update((run.parameters["dataset"], run.parameters["batch"]) for run in runs)
            if len(runs) < _PAGE:
                break
    return found
