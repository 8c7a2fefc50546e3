import hashlib

import pytest
from support.batches import picture, png, saved
from support.cli import sluice
from support.data import digits, write_files, write_parquet

from sluice.images.decode import encode_png


def traced(store, image):
    result = sluice("trace", image, "--store", store, "--json")
    assert result.exit_code == 0, result.output
    return result.json["images"]


@pytest.mark.parametrize("by", ["file", "twin", "washed", "prefix", "exported name"])
def test_every_way_to_name_an_image(awkward, tmp_path, by):
    sha256 = hashlib.sha256(awkward.files[0]).hexdigest()
    files = {"file": awkward.files[0], "twin": saved(picture(0), "BMP"), "washed": awkward.pixels[0]}
    names = {"prefix": sha256[:8].upper(), "exported name": f"{sha256[:16]}.png"}
    (found,) = traced(awkward.store, names.get(by) or write_files(tmp_path, files) / by)
    (membership,) = found["memberships"]
    assert (found["sha256"], found["versions"]) == (sha256, [2])
    assert (membership["source"], membership["label"], membership["washed"]) == (
        "0.png",
        awkward.labels[0],
        True,
    )


def test_trusted_and_holdout_images(awkward, tmp_path):
    write_files(tmp_path, {"trusted": digits(0, 1)[0][0], "holdout": digits(600, 601)[0][0]})
    assert traced(awkward.store, tmp_path / "trusted")[0]["versions"] == [1, 2]
    text = sluice("trace", tmp_path / "holdout", "--store", awkward.store).stdout
    assert "none trains on it" in text and "Holdout" in text and "in version 1-2" in text


def test_a_quarantined_image_shows_its_scores_and_reasons(store, tmp_path):
    pixels, labels = digits(900, 930)
    labels[3] = str((int(labels[3]) + 5) % 10)
    batch = write_parquet(tmp_path / "b.parquet", pixels, labels, annotator=["[bold]ann"] * 30)
    assert sluice("scan", batch, "--store", store).exit_code == 0
    sha256 = hashlib.sha256(encode_png(pixels[3])).hexdigest()
    (found,) = traced(store, sha256[:12])
    (verdict,) = found["verdicts"]
    assert (verdict["action"], verdict["row"], verdict["source_id"], found["versions"]) == (
        "quarantined",
        3,
        "[bold]ann",
        [],
    )
    assert verdict["scores"].keys() & verdict["cutoffs"].keys()
    assert sha256 in [each["sha256"] for each in traced(store, "3.png")]
    text = sluice("trace", sha256, "--store", store).stdout
    assert "[bold]ann" in text and "cut-off" in text


def test_an_unknown_image_is_bad_input(awkward, tmp_path):
    for image in ("0123456789abcdef", "abc", "", write_files(tmp_path, {"x.png": png(1234)}) / "x.png"):
        result = sluice("trace", image, "--store", awkward.store)
        assert result.exit_code == 2 and "No run or version" in result.stderr
