"""The deployed flows: one run for each arrival, and the sweep that finds what was missed.

Their settings come from the worker's environment, so that no parameter holds a secret or picks a store.
"""

from contextlib import suppress
from uuid import UUID

from prefect import State, flow, get_run_logger, runtime
from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Completed, Crashed, Failed

from sluice.errors import InputError
from sluice.flows.backlog import ARRIVAL_FLOW, SWEEP_FLOW, queued, watched
from sluice.flows.gate import decide, final_state, run_name
from sluice.settings import load_settings
from sluice.stages.inbox import Arrival, Inbox
from sluice.stages.run import Run
from sluice.tasks.artifacts import plain, table
from sluice.tasks.events import announce
from sluice.tasks.stage import metered

_LISTED = 200


def _name() -> str:
    parameters = runtime.flow_run.parameters
    return run_name(parameters["dataset"], parameters["batch"])


@flow(name=ARRIVAL_FLOW, flow_run_name=_name, persist_result=False)
def arrival(dataset: str, batch: str) -> State:
    """Take a batch in the inbox through the gate, unless another run has."""
    run = Run.start(load_settings(dataset=dataset))
    inbox, attempts = Inbox(run.dataset), run.settings.max_attempts
    seen = inbox.find(batch)
    claim = seen and inbox.claim(seen, run.id, runtime.flow_run.id, attempts)
    if seen is None or claim is None:
        return Completed(
            name="Skipped", message="The batch is not in the inbox, or another run has taken it."
        )
    if seen.status == "running" and seen.flow_run:
        _mark_crashed(seen.flow_run)
    if claim.settled:
        return _set_aside(run, claim)
    try:
        with inbox.holding(claim), metered():
            outcome = decide(run, inbox.source(claim))
    except Exception as error:
        if (left := inbox.fail(claim, error, attempts)).status != "set-aside":
            raise
        get_run_logger().exception("The last attempt failed.")
        return _set_aside(run, left)
    except BaseException:
        if _cancelled():
            inbox.fail(claim, InputError("Its run was cancelled."), attempts)
        else:
            inbox.release(claim)
        raise
    inbox.settle(claim, outcome)
    return final_state(outcome)


@flow(name=SWEEP_FLOW, flow_run_name="sweep", persist_result=False)
def sweep() -> State:
    """Start a run for each batch that is ready and has none, and list those that are set aside."""
    settings = load_settings()
    arrivals = [each for inbox in watched(settings) for each in inbox.arrivals()]
    waiting = queued(settings.work_pool)
    missed = [each for each in arrivals if each.ready and (each.dataset, each.batch) not in waiting]
    for each in missed:
        run_deployment(
            f"{ARRIVAL_FLOW}/{settings.work_pool}",
            parameters={"dataset": each.dataset, "batch": each.batch},
            flow_run_name=run_name(each.dataset, each.batch),
            timeout=0,
            as_subflow=False,
        )
    aside = [each for each in arrivals if each.status == "set-aside"]
    if aside:
        rows = ([plain(each.dataset), plain(each.batch), plain(each.message)] for each in aside[:_LISTED])
        create_markdown_artifact(table(["Dataset", "Batch", "Error"], rows), key="set-aside")
    return Completed(
        message=f"Arrivals: {len(arrivals)}. Started now: {len(missed)}. Set aside: {len(aside)}."
    )


def _set_aside(run: Run, left: Arrival) -> State:
    message = f"{left.message} To try again, write the batch's _SUCCESS anew."
    announce(
        run, "sluice.batch.set-aside", left.batch, message, {"failures": left.failures}, identity=left.id
    )
    return Failed(name="SetAside", message=message)


def _mark_crashed(flow_run: str) -> None:
    """End a run that was killed together with its worker, which would show as running for ever."""
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        state = client.read_flow_run(UUID(flow_run)).state
        if state and not state.is_final():
            crashed: State = Crashed(message="It stopped renewing its claim, and another run took the batch.")
            client.set_flow_run_state(flow_run, crashed, force=True)


def _cancelled() -> bool:
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(runtime.flow_run.id)).state
    return state is not None and (state.is_cancelling() or state.is_cancelled())
