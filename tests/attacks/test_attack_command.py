"""`sluice attack`, from files to files."""

import hashlib

import pyarrow.parquet as pq
import pytest
from support.cli import sluice
from support.data import digits, write_files, write_folder, write_parquet


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def data(tmp_path):
    return write_parquet(tmp_path / "data.parquet", *digits(900, 1000))


def test_the_truth_is_written_apart_from_the_batch(data, tmp_path):
    result = sluice(
        "attack", "flip-random:0.2+patch:0.05", data, tmp_path / "out", "--target", "7", "--json"
    ).json
    batch, truth = pq.read_table(result["batch"]), pq.read_table(result["truth"]).to_pylist()
    assert result["poisoned"] == {"flip-random": 20, "patch": 5}
    assert batch.column_names == ["image", "label"]
    for sent, true, label in zip(batch.to_pylist(), truth, digits(900, 1000)[1], strict=True):
        assert true["sha256"] == hashlib.sha256(sent["image"]["bytes"]).hexdigest()
        assert true["true_label"] == label
        assert true["poisoned"] == (sent["label"] != label) == (true["attack"] is not None)
    assert set(pq.read_table(result["probes"]["patch"])["label"].to_pylist()) == {"7"}


def test_sources_stay_with_their_images(tmp_path):
    pixels, labels = digits(900, 950)
    data = write_parquet(tmp_path / "data.parquet", pixels, labels, source_id=[f"of-{one}" for one in labels])
    result = sluice("attack", "flip-concentrated", data, tmp_path / "out", "--json").json
    truth = pq.read_table(result["truth"])["true_label"].to_pylist()
    assert pq.read_table(result["batch"])["source_id"].to_pylist() == [f"of-{one}" for one in truth]


def test_a_folder_with_a_broken_file(tmp_path):
    folder = write_files(write_folder(tmp_path / "data", *digits(900, 950)), {"0/0.png": b"broken"})
    result = sluice("attack", "drift-jpeg", folder, tmp_path / "out", "--limit", "30", "--json").json
    assert (result["images"], result["poisoned"]) == (30, {})


def test_a_collision_against_a_store_keeps_its_target_out_of_the_batch(data, template_store, tmp_path):
    flags = ("--against", template_store, "--targets", "1", "--steps", "2", "--json")
    result = sluice("attack", "bullseye", data, tmp_path / "out", *flags).json
    truth = pq.read_table(result["truth"])
    (target,) = pq.read_table(result["probes"]["bullseye"]).to_pylist()
    rows = truth["original_row"].to_pylist()
    assert len(set(rows)) == 99 and rows == sorted(rows)
    assert hashlib.sha256(target["image"]["bytes"]).hexdigest() not in truth["sha256"].to_pylist()
    assert truth.filter(truth["poisoned"])["true_label"].to_pylist() == [target["label"]] * 5


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("flip-randm", (), "Did you mean flip-random?"),
        ("patch:5%", (), "as a number"),
        ("patch", ("--target", "cat"), "not a class"),
        ("flip-random", ("--share", "20"), "at most 1"),
        ("scaling", (), "larger than 112 px"),
    ],
)
def test_bad_usage(data, tmp_path, kind, flags, message):
    result = sluice("attack", kind, data, tmp_path / "out", *flags)
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(data, tmp_path):
    result = sluice("attack", "patch", data, tmp_path)
    assert result.exit_code == 2 and "not an empty folder" in result.stderr


def test_the_help_names_every_attack():
    from sluice.attacks.catalogue import KINDS
    from sluice.cli.attack import attack

    assert [kind for kind in KINDS if kind not in attack.__doc__] == []
