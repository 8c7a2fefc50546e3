import json
import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report.fabricated import HOSTILE, fabricate
from support.cli import sluice

from sluice.defence.records import Detector
from sluice.report import charts
from sluice.report.page import render
from sluice.report.pictures import difference
from sluice.report.rows import Rows
from sluice.report.text import clip, printable
from sluice.stages.report import publish
from sluice.stages.run import Outcome


def gallery_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page)[1])


def test_the_largest_batch_with_the_worst_content_stays_under_10_mb(tmp_path):
    classes = tuple(f"{number}" + "<\U0001f408" * 60 for number in range(1000))
    plan = [("quarantined", name) for name in ("trigger", "collision", "wrong-label")] + [
        ("washed", "perturbed")
    ]
    run, outcome = fabricate(
        tmp_path, rows=200_000, classes=classes, name=lambda row: f"{row}" + "&" * 300, side=128, plan=plan
    )
    crowded = outcome.screening.model_copy(update={"alarms": outcome.screening.alarms * 400})
    page = render(run.dataset, outcome.model_copy(update={"screening": crowded, "reason": "<" * 10**7}))

    assert len(page.encode()) < 10_000_000
    assert "1,160 more alarms" in page
    assert "20 of 1,000 classes" in page
    images = gallery_of(page)["images"]
    pictured = {image["findings"][0] for image in images if "picture" in image}
    assert len(images) > 500
    assert pictured == {"trigger", "collision", "wrong-label"}


def test_only_partitions_with_something_to_show_are_read(tmp_path, monkeypatch):
    run, outcome = fabricate(tmp_path, plan=[("kept", None)])
    store, read = run.dataset.store, []
    monkeypatch.setattr(store, "get", lambda key, get=store.get: read.append(key) or get(key))
    page = render(run.dataset, outcome)

    assert outcome.screening.verdicts.key in read
    assert outcome.batch.partitions[0].images.key not in read
    assert 'id="evidence"' not in page and 'id="quarantine"' not in page


def test_the_page_names_no_place_outside_the_store(tmp_path):
    run, outcome = fabricate(tmp_path)
    page = render(run.dataset, outcome)
    assert str(tmp_path) not in page
    assert "://" not in page


@pytest.mark.parametrize("missing", [("evaluation",), ("evaluation", "screening")])
def test_a_run_that_stopped_early_has_a_report(tmp_path, missing):
    run, outcome = fabricate(tmp_path, rows=1)
    page = render(run.dataset, outcome.model_copy(update=dict.fromkeys(missing)))
    assert outcome.reason in page
    assert "Not run" in page and 'id="model"' not in page


def test_approval_is_offered_only_for_what_can_be_waived(tmp_path):
    run, outcome = fabricate(tmp_path)
    assert f"sluice release {run.id} --waive trigger" in render(run.dataset, outcome)
    checks = [check.model_copy(update={"passed": False}) for check in outcome.checks]
    assert f"release {run.id}" not in render(run.dataset, outcome.model_copy(update={"checks": checks}))


def test_report_command_finds_the_run_and_fetches_it(location, tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr("webbrowser.open", opened.append)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    run, outcome = fabricate(location)
    assert "No run has a report yet" in sluice("report", "--store", location).stderr
    for run_id in ("20300101-000000-aaaaaa", "20300102-000000-bbbbbb"):
        publish(run, outcome.model_copy(update={"run_id": run_id}))
    run.dataset.store.put(run.dataset.run_key("20300103-000000-crashed", "verdicts.parquet"), b"")

    latest = sluice("report", "--store", location, "--json").json
    assert latest["run"] == "20300102-000000-bbbbbb" and not opened
    assert run.dataset.store.read_record(run.dataset.run_key(latest["run"], "outcome.json"), Outcome).batch

    copy = tmp_path / "copy.html"
    assert sluice("report", "aaaaaa", "--store", location, "--out", copy, "--open").exit_code == 0
    assert opened == [copy.as_uri()]
    assert "20300101-000000-aaaaaa" in copy.read_text()

    for wanted, message in {"2030": "several runs", "../x": "No run '../x'"}.items():
        result = sluice("report", wanted, "--store", location)
        assert result.exit_code == 2 and message in result.stderr


def test_a_concentrated_attack_shows_along_the_order_and_by_class():
    bad = np.arange(1000) < 200
    table = {
        "action": np.where(bad, "quarantined", "kept"),
        "suspicion": bad * 1.0,
        "label": np.where(bad, "b", "a"),
    }
    rows = Rows(pa.table(table))
    assert [each.shares["quarantined"] for each in charts.along_order(rows)] == [1] * 20 + [0] * 80
    assert [(each.name, each.images) for each in charts.by_column(rows, "label")] == [("b", 200), ("a", 800)]


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(st.none() | st.floats(width=32), min_size=1, max_size=30), st.none() | st.floats(width=32))
def test_any_scores_make_a_drawable_histogram(scores, cutoff):
    rows = Rows(pa.table({"score": pa.array(scores, pa.float32())}))
    chart = charts.histogram(rows, Detector(name="", column="score", cutoff=cutoff))
    if chart is None:
        assert not np.isfinite(rows.numbers("score")).any()
    else:
        assert max(chart.batch) == 1 and min(chart.batch) >= 0 and 0 <= chart.cutoff_at <= 1


def test_a_faint_perturbation_is_amplified():
    clean = np.full((8, 8, 3), 100, np.uint8)
    picture, gain = difference(clean + 4, clean)
    assert gain == 31 and (picture == 128 + 4 * 31).all()


@settings(derandomize=True)
@given(st.text(st.characters()) | st.sampled_from(HOSTILE), st.integers(3, 50))
def test_clipped_text_is_short_and_harmless(text, limit):
    clipped = clip(text, limit)
    assert len(clipped) <= limit
    assert printable(clipped) == clipped and "\x1b" not in clipped
