"""The report: one HTML file that needs no network and stays under 10 MB."""

from __future__ import annotations

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from sluice.defence.records import Screening
from sluice.report import charts
from sluice.report.evidence import evidence
from sluice.report.gallery import gallery, script_json
from sluice.report.rows import NAME_LENGTH, Rows
from sluice.report.story import steps
from sluice.report.summary import headline, summary
from sluice.report.text import clip, plural
from sluice.store.tables import read_table

if TYPE_CHECKING:
    from sluice.stages.run import Outcome
    from sluice.store.dataset import Dataset

_TEXT_LENGTH = 700
_REJECTED = 50


def _resource(name: str) -> str:
    return files("sluice.report").joinpath(name).read_text(encoding="utf-8")


def _bounded(value: object) -> object:
    """Keep every string that a template prints short and printable, whoever wrote it."""
    return clip(value, _TEXT_LENGTH) if isinstance(value, str) and not isinstance(value, Markup) else value


def _score(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(_resource),
        autoescape=True,
        finalize=_bounded,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(clip=clip, plural=plural, number=format, score=_score)
    return environment


def _screened(dataset: Dataset, outcome: Outcome, screening: Screening) -> dict[str, Any]:
    rows = Rows(read_table(dataset.store, screening.verdicts))
    base = dataset.version(screening.base_version)
    quarantine = gallery(dataset.store, outcome.batch, rows, base.guard.classes)
    histograms = (charts.histogram(rows, detector) for detector in screening.detectors)
    return {
        "groups": evidence(dataset, base, outcome.batch, screening, rows),
        "order": charts.along_order(rows),
        "by_class": charts.by_column(rows, "label"),
        "by_source": charts.by_column(rows, "source_id") if any(rows["source_id"]) else [],
        "histograms": [histogram for histogram in histograms if histogram],
        "rejected": [
            (rows["row"][i], clip(rows["source"][i] or "", NAME_LENGTH), " ".join(rows["reasons"][i]))
            for i in rows.worst_first("rejected")[:_REJECTED]
        ],
        "listed": len(quarantine["images"]),
        "pictured": sum("picture" in image for image in quarantine["images"]),
        "gallery": script_json({"run": outcome.run_id, **quarantine}),
    }


def render(dataset: Dataset, outcome: Outcome) -> str:
    script = _resource("gallery.js")
    return (
        _environment()
        .get_template("page.html")
        .render(
            outcome=outcome,
            headline=headline(outcome),
            summary=summary(dataset, outcome),
            steps=steps(outcome),
            screened=_screened(dataset, outcome, outcome.screening) if outcome.screening else None,
            classes=charts.class_results(outcome.evaluation) if outcome.evaluation else [],
            style=Markup(_resource("page.css")),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )
