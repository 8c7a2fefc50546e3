"""Untidy batches through the real commands."""

import hashlib
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.batches import random_batch, saved, untidy, write_archive
from support.cli import sluice
from support.data import digits, write_files, write_parquet

import sluice as api


def verdicts(result):
    assert result.exit_code == 0, result.output
    return pq.read_table(result.json["verdicts"]).to_pylist()


def test_scan_gives_an_untidy_batch_the_verdicts_of_its_twin(store, tmp_path):
    pixels, labels = digits(900, 960)
    labels[0], labels[1] = "77", str((int(labels[1]) + 5) % 10)
    twins = (
        write_parquet(tmp_path / "b.parquet", pixels, labels),
        write_archive(tmp_path / "b.zip", untidy(pixels, labels)),
    )
    clean, found = (verdicts(sluice("scan", batch, "--store", store, "--json")) for batch in twins)
    for column in ("action", "findings", "image_id"):
        assert [row[column] for row in found] == [row[column] for row in clean]
    assert found[0]["action"] == "quarantined"
    assert "'7'" in found[0]["reasons"][0] and "sluice trust" in found[0]["reasons"][0]


def test_scan_of_a_batch_without_a_usable_image_is_exit_2(store, tmp_path):
    result = sluice("scan", write_files(tmp_path / "b", {"1/a.png": b"oops"}), "--store", store)
    assert result.exit_code == 2 and "no usable image" in result.stderr


def test_scan_takes_a_dataset_that_lacks_classes(store):
    pairs = [
        (Image.fromarray(image), label)
        for image, label in zip(*digits(900, 1000), strict=True)
        if label == "4"
    ]
    assert api.scan(pairs, store=store).counts["kept"] >= len(pairs) - 1


@pytest.mark.parametrize("seed", range(4))
def test_every_input_ends_as_exactly_one_verdict(store, tmp_path, seed):
    batch, inputs = random_batch(np.random.default_rng(seed), tmp_path, labels=["0", "1 ", "7", "é"])
    result = sluice("scan", batch, "--store", store, "--json")
    rows = verdicts(result)
    assert [row["row"] for row in rows] == list(range(len(inputs)))
    assert Counter((row["sha256"], row["action"] != "rejected") for row in rows) == Counter(
        (hashlib.sha256(data).hexdigest(), readable) for data, readable in inputs
    )
    assert sum(result.json["counts"].values()) == len(inputs)


def test_init_takes_an_untidy_set(tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_DENOISER_STEPS", "5")
    monkeypatch.setenv("SLUICE_PRECISION", "half")
    files = untidy(*digits(0, 250)) | {
        "w/images/unlisted.png": saved(Image.new("RGB", (1, 1))),
        "w/images/0.png": b"",
    }
    trusted, store = write_archive(tmp_path / "t.tar.gz", files), tmp_path / "store"
    result = sluice("init", trusted, "--store", store, "--backbone", "resnet18.tv_in1k", "--image-size", 32)
    assert result.exit_code == 0, result.output
    loaded = api.load(store)
    assert loaded.classes == list("0123456789")
    assert {image.tobytes() for image, _ in loaded} <= {image.tobytes() for image in digits(0, 250)[0]}
    assert "unlisted.png" in result.output
