import json
import sys

import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.data import digits, write_folder

from sluice.bench.speed import run_speed_suite
from sluice.bench.speed_data import read_sources, write_photographs, write_set
from sluice.bench.speed_process import timed
from sluice.errors import InputError, SluiceError


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speed-data")
    for name, start, stop in (("trusted", 0, 300), ("holdout", 300, 420), ("batch", 420, 520)):
        write_folder(folder / name, *digits(start, stop))
    return folder


def test_a_large_set_starts_with_the_sources_and_repeats_no_image(data, tmp_path):
    sources = read_sources(data / "batch")
    plain, relabelled = (
        pq.read_table(write_set(tmp_path / f"{share}.parquet", sources, range(450), relabel=share))
        for share in (0, 0.5)
    )
    images = [image["bytes"] for image in plain["image"].to_pylist()]
    assert images[:100] == [source.data for source in sources] and len(set(images)) == 450
    assert relabelled["image"] == plain["image"] and relabelled["label"] != plain["label"]


def test_photographs_have_twelve_megapixels_and_a_cameras_file_size(data, tmp_path):
    (file,) = write_photographs(tmp_path, read_sources(data / "batch"), 1, (4000, 3000)).glob("*/*.jpg")
    with Image.open(file) as image:
        assert image.size == (4000, 3000) and file.stat().st_size > 1_000_000


def test_the_memory_of_child_processes_counts_and_a_failure_is_no_timing():
    child = "import time; held = b'x' * 200_000_000; time.sleep(1)"
    parent = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"
    assert timed([sys.executable, "-c", parent, child]).peak_bytes > 200_000_000
    with pytest.raises(SluiceError, match=r"status 1:\nthe cause"):
        timed([sys.executable, "-c", "raise SystemExit('the cause')"])


def test_bad_arguments_are_refused_before_any_work(data, tmp_path):
    with pytest.raises(InputError, match="no row 'sacn'"):
        run_speed_suite(data, tmp_path, rows=["sacn"])
    with pytest.raises(InputError, match="has no 'trusted'"):
        run_speed_suite(tmp_path, tmp_path, rows=["imports"])


def test_the_scan_row_times_sluice_and_both_scripts(data, tmp_path, monkeypatch):
    pytest.importorskip("cleanlab")
    settings = {
        "BACKBONE": "resnet18.tv_in1k",
        "IMAGE_SIZE": "32",
        "PRECISION": "half",
        "DENOISER_STEPS": "5",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"SLUICE_{name}", value)
    monkeypatch.setattr("sluice.bench.speed_rows._SCAN_ROUNDS", 1)
    results = run_speed_suite(data, tmp_path, rows=["scan"], scale=0.01)
    assert not results.failures
    _, ours, tuned, plain = results.processes
    assert [figure.value for figure in results.figures] == [
        plain.seconds / ours.seconds,
        tuned.seconds / ours.seconds,
    ]
    assert list(json.loads((tmp_path / "speed.json").read_text())["rows"]) == ["scan"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["speed.json", "speed.md"]
