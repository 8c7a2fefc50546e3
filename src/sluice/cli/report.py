"""`sluice report`."""

import tempfile
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sluice.cli import options
from sluice.cli.output import console, emit
from sluice.errors import InputError
from sluice.report.summary import REPORT_NAME
from sluice.settings import load_settings

if TYPE_CHECKING:
    from sluice.store.dataset import Dataset


def _find_run(dataset: "Dataset", wanted: str | None) -> str:
    """Return the latest run that has a report, or the one whose id starts or ends with `wanted`."""
    runs = [run for run in dataset.runs() if not wanted or run.startswith(wanted) or run.endswith(wanted)]
    reported = (run for run in reversed(runs) if dataset.store.exists(dataset.run_key(run, REPORT_NAME)))
    found = next(reported, None)
    if found is None:
        dataset.current()
        if wanted:
            raise InputError(f"No run {wanted!r} has a report. Leave RUN out to get the latest.")
        raise InputError("No run has a report yet. Screen a batch with `sluice scan` or `sluice run`.")
    if wanted and (other := next(reported, None)):
        raise InputError(f"{wanted!r} fits several runs, such as {found} and {other}. Give more of the id.")
    return found


def report(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="A run's id, or its start or end.", show_default="the latest"),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Save a copy here.")] = None,
    browser: Annotated[
        bool | None,
        typer.Option("--open/--no-open", help="Open it in a browser.", show_default="in a terminal"),
    ] = None,
    store: options.StoreOption = None,
    dataset: options.DatasetOption = None,
    json: options.JsonOption = False,
) -> None:
    """Open a run's report, and print its path. A report on S3 is downloaded first."""
    settings = load_settings(store=store, dataset=dataset)
    from sluice.store.dataset import Dataset

    target = Dataset.open(settings.store, settings.dataset)
    run_id = _find_run(target, run)
    key = target.run_key(run_id, REPORT_NAME)
    url = target.store.url(key)
    if out is None and url.startswith("s3://"):
        out = Path(tempfile.mkdtemp(prefix="sluice-"))
    if out is None:
        path = Path(url)
    else:
        path = (out / f"report-{run_id}.html" if out.is_dir() else out).absolute()
        page = target.store.get(key)
        try:
            path.write_bytes(page)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
    emit(json, {"run": run_id, "report": url, "path": str(path)}, str(path))
    if browser or (browser is None and not json and console().is_terminal):
        webbrowser.open(path.as_uri())
