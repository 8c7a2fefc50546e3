"""`sluice serve`."""

import dataclasses
import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from sluice.cli import options, output
from sluice.settings import load_settings

if TYPE_CHECKING:
    from sluice.deployments.service import Addresses


def serve(
    store: options.StoreOption = None,
    dataset: Annotated[
        str | None,
        typer.Option(
            "--dataset", metavar="NAME", help="The dataset whose inbox is watched.", show_default="all"
        ),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            help="Where to listen. Beyond loopback it needs authentication.", show_default="127.0.0.1"
        ),
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="Of the Prefect server and UI.", show_default="4200")
    ] = None,
    worker: Annotated[bool, typer.Option(help="Run a worker here.")] = True,
    deploy: Annotated[bool, typer.Option(help="Create or update the deployments.")] = True,
    json: options.JsonOption = False,
) -> None:
    """Screen each batch that arrives in the inbox, with Prefect's UI, until Ctrl-C."""
    settings = load_settings(store=store, dataset=dataset, host=host, port=port)
    from sluice.flows.session import disable_telemetry

    disable_telemetry()
    from sluice.deployments import service
    from sluice.flows.backlog import watched
    from sluice.store.dataset import Dataset

    inboxes = watched(settings)
    if not inboxes:
        Dataset.open(settings.store, settings.dataset).current()  # It raises, and says what the store lacks.
    for inbox in inboxes:
        inbox.dataset.store.require_conditional_writes()
        if not inbox.url.startswith("s3://"):
            Path(inbox.url).mkdir(parents=True, exist_ok=True)

    def ready(addresses: "Addresses") -> None:
        rows = [("UI", addresses.ui), *(("Inbox", inbox) for inbox in addresses.inboxes)]
        rows += [("Notify", addresses.notifications)] if addresses.notifications else []
        hint = "Put each batch in a folder of its own in the inbox, then add an empty file named _SUCCESS."
        text = Text.assemble(("Serving. ", "bold green"), "Ctrl-C stops.\n", output.fields(rows), "\n", hint)
        output.emit(json, dataclasses.asdict(addresses), text)

    # SIGINT too: a shell starts a background job with it ignored.
    previous = {
        each: signal.signal(each, signal.default_int_handler) for each in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with suppress(KeyboardInterrupt):
            service.serve(settings, ready, worker=worker, apply=deploy)
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)
    output.note("Stopped.")
