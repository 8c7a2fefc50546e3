"""`sluice bench`, through the real stages, on digits."""

import json
from pathlib import Path

import pytest
from support.cli import sluice
from support.data import digits, write_parquet

SMALL = {"BACKBONE": "resnet18.tv_in1k", "IMAGE_SIZE": "64", "PRECISION": "half", "DENOISER_STEPS": "20"}


@pytest.fixture
def bench(tmp_path, monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setenv(f"SLUICE_{name}", value)
    for part, (start, stop) in {"trusted": (0, 400), "holdout": (400, 600), "batch": (600, 900)}.items():
        write_parquet(tmp_path / "digits" / f"{part}.parquet", *digits(start, stop))
    places = ("--data", tmp_path / "digits", "--out", tmp_path / "out", "--cache", tmp_path / "cache")
    return lambda *flags: sluice("bench", *places, *flags)


def test_rows_are_measured_beside_the_peers_and_merged(bench):
    pytest.importorskip("cleanlab")
    pytest.importorskip("art")
    flags = ("--suite", "defence", "--batch-size", "300", "--json")
    (flips,) = bench(*flags, "--only", "flip-paired", "--seeds", "2").json["rows"]
    assert len(flips["metrics"]["RPR"]["values"]) == 2
    assert flips["metrics"]["RPR"]["mean"] > 70 > 15 > flips["metrics"]["RBR"]["mean"]
    for peer in ("cleanlab, trusted head", "cleanlab, folds", "RPIA"):
        assert flips["peers"][peer]["RPR"]["mean"] > 70 > flips["peers"][peer]["RBR"]["mean"]

    second = bench(*flags, "--only", "blended-noise-5%-wrong,published-tap", "--reuse").json
    backdoor, published = second["rows"]
    assert backdoor["effective"] and backdoor["metrics"]["success undefended"]["mean"] > 50
    assert backdoor["metrics"]["success defended"]["mean"] < backdoor["metrics"]["success undefended"]["mean"]
    assert {"ART clustering", "ART spectral"} <= backdoor["peers"].keys()
    assert published["status"].startswith("not run: needs --poisons")

    assert len(json.loads(Path(second["results"]).read_text())["rows"]) == 3
    assert "| flip-paired | 300 |" in Path(second["table"]).read_text(encoding="utf-8")
    assert (Path(second["plots"]) / "removal.png").stat().st_size > 5000


def test_an_unknown_row_is_refused(bench):
    result = bench("--only", "flips")
    assert result.exit_code == 2 and "--list" in result.stderr


def test_rows_are_listed_without_data():
    assert "partition-4" in sluice("bench", "--suite", "papers", "--list", "--json").json["rows"]
