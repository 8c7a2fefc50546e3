"""The last task of a run: the report, the summary in the UI, and the events."""

from prefect.artifacts import create_markdown_artifact

from sluice.report.summary import REPORT_NAME, headline
from sluice.stages.promote import record_block
from sluice.stages.report import publish
from sluice.stages.run import Outcome, Run
from sluice.store.manifest import Manifest
from sluice.tasks.artifacts import summary_markdown
from sluice.tasks.events import announce
from sluice.tasks.stage import seconds, stage

_ANNOUNCED = "announced"


@stage("report", (98, 100))
def report(run: Run, base: Manifest, outcome: Outcome, dry_run: bool) -> Outcome:
    dataset = run.dataset
    if outcome.run_id == run.id:  # Otherwise it comes from the ledger, and has its report.
        outcome = outcome.model_copy(update={"seconds": seconds()})
        if outcome.decision == "blocked" and not dry_run:
            record_block(run, outcome.batch, base)
        publish(run, outcome)

    key = dataset.run_key(outcome.run_id, REPORT_NAME)
    web = run.settings.report_url
    link = f"{web.rstrip('/')}/{key}" if web else dataset.store.url(key)
    markdown = summary_markdown(dataset.store, outcome, link)
    create_markdown_artifact(markdown, key="summary", description=headline(outcome))

    if not dry_run:
        _announce(run, outcome, link)
    return outcome


def _announce(run: Run, outcome: Outcome, link: str) -> None:
    facts = {"run": outcome.run_id, "version": outcome.version, "report": link}
    name = outcome.batch.name
    if outcome.decision == "blocked":
        announce(run, "sluice.batch.blocked", name, outcome.reason, facts, identity=run.id)

    # The alarms belong to the run that decided. If that one was killed first, this one sends them.
    alarms = outcome.screening.alarms if outcome.screening else ()
    marker = run.dataset.run_key(outcome.run_id, _ANNOUNCED)
    if not alarms or run.dataset.store.exists(marker):
        return
    delivered = [
        announce(
            run,
            f"sluice.alarm.{alarm.kind}",
            name,
            alarm.message,
            facts | {"decision": outcome.decision, "images": alarm.images},
            identity=f"{outcome.run_id}/{index}",
        )
        for index, alarm in enumerate(alarms)
    ]
    if all(delivered):
        run.dataset.store.put(marker, b"")
