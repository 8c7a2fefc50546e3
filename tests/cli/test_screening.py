"""`sluice init`, `sluice scan` and `sluice.scan` on real images."""

import csv
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from support.cli import sluice as command
from support.data import digits, write_folder, write_parquet

import sluice
from sluice.errors import InputError


def flipped(count=100, wrong=20):
    pixels, labels = digits(900, 900 + count)
    return pixels, [
        str((int(label) + 1 + row % 9) % 10) if row < wrong else label for row, label in enumerate(labels)
    ]


def test_init_makes_version_one_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_DENOISER_STEPS", "5")
    monkeypatch.setenv("SLUICE_PRECISION", "half")
    trusted = write_folder(tmp_path / "trusted", *digits(0, 200))
    arguments = ["init", trusted, "--store", tmp_path / "store", "--dataset", "digits"]
    made = command(*arguments, "--backbone", "resnet18.tv_in1k", "--image-size", 32, "--json").json
    assert (made["version"], made["dataset"], made["classes"]) == (1, "digits", list("0123456789"))
    assert made["images"] + made["holdout"] == 200 and made["holdout"] > 0
    assert Path(made["review"]).is_file()

    again = command(*arguments)
    assert again.exit_code == 2 and "exists already" in again.stderr


def test_scan_prints_where_its_verdicts_and_report_are(store, tmp_path):
    batch = write_parquet(tmp_path / "batch.parquet", *flipped())
    result = command("scan", batch, "--store", store, "--json")
    data = result.json
    assert (result.exit_code, data["decision"], data["version"]) == (0, "scanned", 1)
    assert sum(data["counts"].values()) == 100
    assert pq.read_table(data["verdicts"])["action"].to_pylist()[:20].count("quarantined") >= 14
    assert data["run"] in Path(data["report"]).read_text(encoding="utf-8")
    assert command("report", "--store", store).stdout.strip() == data["report"]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["--dataset", "other"], "sluice init"),
        (["--parts", "10"], "--sanitizer spia"),
        (["--delta", "2"], "less than or equal to 1"),
        ([], "nowhere"),
    ],
)
def test_bad_usage_names_the_fix(template_store, arguments, fix):
    result = command("scan", "nowhere", "--store", template_store, *arguments)
    assert result.exit_code == 2 and fix in result.stderr.splitlines()[-1]


def test_python_scan_takes_a_torch_dataset(store):
    class Digits(torch.utils.data.Dataset):
        pixels, labels = flipped()

        def __len__(self):
            return len(self.labels)

        def __getitem__(self, row):
            return Image.fromarray(self.pixels[row]), int(self.labels[row])

    result = sluice.scan(Digits(), store=Path(store))
    frame = result.to_pandas()
    assert frame["row"].tolist() == list(range(100))
    assert frame["action"].value_counts().to_dict() == {key: n for key, n in result.counts.items() if n}
    assert (frame["action"][:20] == "quarantined").sum() >= 14
    assert result.to_arrow().equals(pq.read_table(result.verdicts))
    assert result.report in repr(result)


def test_csv_keeps_formulas_as_text(store, tmp_path):
    labels = ["=1+1", "@SUM(A1)", " -2+3", '+a,"b"\nc', "7"]
    batch = write_parquet(tmp_path / "batch.parquet", digits(900, 905)[0], labels)
    sluice.scan(batch, store=store).to_csv(tmp_path / "verdicts.csv")
    with (tmp_path / "verdicts.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["given_label"].replace(" ", "") for row in rows] == [
        "'=1+1",
        "'@SUM(A1)",
        "'-2+3",
        '\'+a,"b"\nc',
        "7",
    ]


def test_a_misspelt_setting_or_name_is_an_error(template_store):
    with pytest.raises(InputError, match="Did you mean sanitizer"):
        sluice.scan("nowhere", store=template_store, sanitiser="spia")
    with pytest.raises(AttributeError):
        sluice.sacn  # noqa: B018
