"""The gate: a batch goes from ingest to a decision."""

import logging
import os
from pathlib import PurePath
from typing import cast

from prefect import State, flow, runtime
from prefect.states import Completed

from sluice.flows.session import connected, settle, terminal_shows
from sluice.report.text import clip
from sluice.settings import Settings
from sluice.stages.decision import judge, recall
from sluice.stages.run import Outcome, Run
from sluice.tasks import stages
from sluice.tasks.report import report
from sluice.tasks.stage import metered


def decide(run: Run, source: str, *, dry_run: bool = False) -> Outcome:
    """The DAG. A blocked batch goes through all of it too, so that a person has all the evidence."""
    batch = stages.ingest(run, source)
    while True:
        base = run.dataset.current()
        if outcome := recall(run, batch):
            break
        checks = stages.check_ingest(run, base, batch)
        detection = stages.detect(run, base, batch)
        washing = stages.wash(run, base, batch, detection)
        screening = stages.sanitize(run, base, batch, detection, washing)
        candidate = stages.fine_tune(run, base, screening)
        evaluation = stages.evaluate(run, base, candidate)
        checks += stages.check_gate(run, base, batch, screening, evaluation)
        outcome = judge(run, base, batch, screening, evaluation, checks)
        if dry_run or outcome.decision != "would-promote":
            break
        if made := stages.promote(run, base, batch, screening, candidate):
            outcome = outcome.model_copy(update={"decision": "promoted", "version": made.version})
            break
        # Another run moved the dataset on: screen and evaluate again, against its version.
    return report(run, base, outcome, dry_run)


def final_state(outcome: Outcome) -> State:
    """Name the state after the decision. A block is work well done, so its type is Completed, not Failed."""
    name = outcome.decision.title().replace("-", "")
    return Completed(name=name, message=outcome.reason, data=outcome)


def run_name(dataset: str, batch: str) -> str:
    return f"{dataset}/{clip(PurePath(batch).name or batch, 80)}"


def _name() -> str:
    parameters = runtime.flow_run.parameters
    return run_name(parameters["settings"].dataset, parameters["source"])


@flow(name="sluice", flow_run_name=_name, persist_result=False, validate_parameters=False)
def gate(settings: Settings, source: str, dry_run: bool = False) -> State:
    """Screen a batch, train on what survives, and promote it if the gate passes."""
    with metered() as meter:
        try:
            return final_state(decide(Run.start(settings), source, dry_run=dry_run))
        finally:
            settle(meter.last_task)


def run_batch(settings: Settings, source: str | os.PathLike[str], dry_run: bool = False) -> Outcome:
    """Run the flow against the Prefect server of the user's profile, or a temporary one."""
    with connected() as session, terminal_shows(lambda record: record.levelno == logging.WARNING):
        session.wait()
        state = gate(settings, os.fspath(source), dry_run, return_state=True)
        return cast(Outcome, state.result())
