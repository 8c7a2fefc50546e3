"""Publish a run's outcome: as data, and as a page for people."""

from sluice.report.page import render
from sluice.report.summary import REPORT_NAME
from sluice.stages.run import Outcome, Run
from sluice.store.dataset import OUTCOME


def publish(run: Run, outcome: Outcome) -> None:
    """Write `outcome.json` and `report.html` into the folder of the run that `outcome` names."""
    dataset = run.dataset
    dataset.store.write_record(dataset.run_key(outcome.run_id, OUTCOME), outcome)
    dataset.store.put(dataset.run_key(outcome.run_id, REPORT_NAME), render(dataset, outcome).encode())
