import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.batches import listing, png, read
from support.data import write_files, write_parquet
from support.s3 import upload

from sluice.errors import InputError
from sluice.images.config import InputConfig
from sluice.images.sources import open_source

IMAGES = {"images/a.png": png(1), "images/b é.png": png(2)}
EXPECTED = [("images/b é.png", "007"), ("images/a.png", "NA")]
CSV = "path,label\nimages/b é.png,007\nimages/a.png,NA\n"
FORMS = {
    "plain": CSV,
    "bom": "\ufeff" + CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "semicolons": CSV.replace(",", ";"),
    "excel hint": "sep=;\n" + CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "spaces after commas": CSV.replace(",", ", "),
    "blank rows": "\n" + CSV.replace("\n", "\n,\n\n"),
    "title": 'Label,\n"Delivery 4; March, 2026",\n\n' + CSV,
    "backslashes": CSV.replace("images/", ".\\images\\"),
    "decomposed accents": unicodedata.normalize("NFD", CSV),
    "other case": CSV.replace("images/", "Images/").replace(".png", ".PNG"),
    "bare names": CSV.replace("images/", ""),
    "ids": CSV.replace("images/", "").replace(".png", "").replace("path", "id"),
    "other headers": CSV.replace("path,label", " File Name ,Class"),
    "remarks": f"```csv\n{CSV}# 2 rows\n```\n",
    "header twice": CSV + "path,label\n",
    "trailing commas": CSV.replace("\n", ",,\n"),
    "no final newline": CSV.strip(),
}


def entries(location, **config):
    with open_source(location, InputConfig(**config)) as source:
        return list(source.entries), source.notes


@pytest.mark.parametrize("form", FORMS)
def test_a_csv_as_people_save_it(tmp_path, form):
    write_files(tmp_path, IMAGES | {"labels.csv": FORMS[form]})
    assert listing(tmp_path / "labels.csv") == listing(tmp_path) == EXPECTED
    assert {entry.extra for entry in entries(tmp_path)[0]} == {None}


@pytest.mark.parametrize("name", ["metadata.csv", "list.TSV", "metadata.jsonl", "metadata.parquet"])
def test_every_format_locally_and_on_s3(tmp_path, s3_url, name):
    rows = [{"file_name": path, "label": label} for path, label in EXPECTED]
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)) if "json" in name else CSV.replace(",", "\t")
    write_files(tmp_path, IMAGES | {name: text})
    if "parquet" in name:
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    url = upload(tmp_path, f"{s3_url}/in")
    for location in (tmp_path, tmp_path / name, url, f"{url}/{name}"):
        assert listing(location) == EXPECTED


def test_every_row_and_file_is_accounted_for(tmp_path):
    rows = ["a.png,None", "a.png,cat", "b.png,", "gone.png,cat", ",cat", "b.png,cat,dog"]
    files = {
        "a.png": png(1),
        "b.png": png(2),
        "c.png": png(3),
        "metadata.csv": "\n".join(["file,label", *rows]),
    }
    listed = [
        ("a.png", "None"),
        ("a.png", "cat"),
        ("b.png", None),
        ("gone.png", "the file is missing"),
        ("metadata.csv, line 6", "the row has neither an image nor a path"),
        ("metadata.csv, line 7", "the row has more cells than the header: quote text that holds ','"),
    ]
    assert listing(write_files(tmp_path, files)) == [*listed, ("c.png", None)]
    assert listing(tmp_path / "metadata.csv") == listed
    for location in (tmp_path, tmp_path / "metadata.csv"):
        (note,) = entries(location)[1]
        assert note.endswith(": c.png.")


def test_json_lines_of_any_shape(tmp_path):
    lines = ['{"image": "a.png", "label": 3}', "{oops", "[1]", '{"image": "a.png"},', '{"image": "\\ud800"}']
    assert listing(write_files(tmp_path, {"a.png": png(), "t.jsonl": "\n".join(lines)})) == [
        ("a.png", "3"),
        ("t.jsonl, line 2", "the line is not a JSON object"),
        ("t.jsonl, line 3", "the line is not a JSON object"),
        ("a.png", None),
        ("\\ud800", "the file is missing"),
    ]


def test_no_row_reads_outside_the_batch(tmp_path):
    write_files(tmp_path, {"secret.png": png(9), "batch-2/a.png": png(9), "batch/a.png": png(1)})
    batch = tmp_path / "batch"
    (batch / "link").symlink_to(tmp_path)
    (batch / "link.png").symlink_to(tmp_path / "secret.png")
    escapes = [
        "../secret.png",
        "..\\secret.png",
        "x/../../secret.png",
        "link/secret.png",
        "link.png",
        "C:\\a.png",
    ]
    escapes += [
        f"{tmp_path}/secret.png",
        f"{batch}/../secret.png",
        f"{batch}-2/a.png",
        f"file://{batch}/a.png",
    ]
    write_files(
        batch, {"t.csv": "path,label\n" + "".join(f"{path},cat\n" for path in [f"{batch}/a.png", *escapes])}
    )
    inside, *refused = read(batch / "t.csv")
    assert (inside.source, inside.data) == ("a.png", png(1))
    assert [item.data for item in refused] == [b""] * len(escapes)


def test_extra_columns_and_the_sender_are_kept(tmp_path):
    write_files(tmp_path, {"a.png": png(), "t.csv": "file,label,annotator,note,note\na.png,cat,07,=1+1,é\n"})
    (entry,), _ = entries(tmp_path)
    assert entry.source_id == "07"
    assert json.loads(entry.extra) == {"annotator": "07", "note": "=1+1", "column_5": "é"}


def test_columns_can_be_named(tmp_path):
    write_files(tmp_path, {"a.png": png(), "t.csv": "Titel\nBild;Art;label\na.png;cat;x\n"})
    assert listing(tmp_path, image_column="Bild", label_column="art") == [("a.png", "cat")]
    with pytest.raises(InputError, match="no column 'Sorte'"):
        read(tmp_path, image_column="Bild", label_column="Sorte")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("images/a.png,cat\n", "no image column.*header row"),
        ("file,colour\nimages/a.png,cat\n", "no label column.*'colour'.*--label-column"),
        (
            "file,class,category\nimages/a.png,cat,pet\n",
            "'class' or 'category'. Choose one with --label-column",
        ),
        ("file,label,label\nimages/a.png,cat,dog\n", "Rename one"),
        ('file,label\nimages/a.png,"cat\nimages/a.png,dog\n', "from line 2.*quotation marks"),
        (CSV.encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        (CSV.encode("utf-16"), "not UTF-8"),
        ("", "is empty"),
    ],
)
def test_an_unclear_table_is_named(tmp_path, text, message):
    write_files(tmp_path, IMAGES | {"t.csv": text})
    for location in (tmp_path, tmp_path / "t.csv"):
        with pytest.raises(InputError, match=message):
            read(location)


def test_a_table_in_a_folder_of_its_own(tmp_path):
    assert listing(write_files(tmp_path, IMAGES | {"annotations/labels.csv": CSV})) == EXPECTED


def test_a_table_whose_paths_are_all_wrong_is_named(tmp_path):
    write_files(tmp_path, IMAGES | {"labels.csv": CSV.replace("images/", "photos/")})
    with pytest.raises(InputError, match=r"No row of labels\.csv names a file.*photos/b"):
        read(tmp_path)


def test_two_tables_are_splits_or_ambiguous(tmp_path):
    write_files(
        tmp_path, IMAGES | {"train.csv": "file,label\na.png,cat\n", "val.csv": "file,label\nb é.png,dog\n"}
    )
    assert [json.loads(entry.extra) for entry in entries(tmp_path)[0]] == [
        {"split": "train"},
        {"split": "val"},
    ]
    (tmp_path / "val.csv").rename(tmp_path / "train_old.csv")
    with pytest.raises(InputError, match=r"Both train.* list images"):
        read(tmp_path)


def test_hugging_face_metadata_in_each_split(tmp_path):
    for split in ("test", "train"):
        write_files(
            tmp_path / split, {"1.png": png(), "metadata.csv": f"file_name,label\n1.png,{split}-cat\n"}
        )
    assert listing(tmp_path) == [("test/1.png", "test-cat"), ("train/1.png", "train-cat")]


def test_metadata_without_labels_adds_columns_to_class_folders(tmp_path):
    table = "file_name,caption\ncat/1.png,a cat\ndog/1.png,a dog\n"
    write_files(tmp_path, {"cat/1.png": png(), "dog/1.png": png(), "dog/2.png": png(), "metadata.csv": table})
    assert [(entry.label, entry.extra) for entry in entries(tmp_path)[0]] == [
        ("cat", '{"caption": "a cat"}'),
        ("dog", '{"caption": "a dog"}'),
        ("dog", None),
    ]


def test_parquet_shards_are_read_in_natural_order(tmp_path):
    for number in (10, 2):
        write_parquet(tmp_path / f"data/part-{number}.parquet", [png(number), b"x"], [number, None])
    write_files(tmp_path, {"README.md": "card", "_SUCCESS": b""})
    assert [(item.label, item.error is None) for item in read(tmp_path)] == [
        ("2", True),
        (None, False),
        ("10", True),
        (None, False),
    ]


def test_parquet_class_labels_get_their_names(tmp_path):
    features = {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}, "img": {"_type": "Image"}}
    table = pa.table({"img": [png(), png(), png(), None], "label": [1, 0, -1, 1]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, tmp_path / "t.parquet")
    assert [item.label for item in read(tmp_path)] == ["cat", "dog", None, "cat"]
    assert listing(tmp_path)[3] == ("t.parquet, row 3", "the row has neither an image nor a path")


def test_parquet_partitioned_by_label(tmp_path):
    pq.write_to_dataset(pa.table({"image": [png(1), png(2)], "label": ["a b/c", "dog"]}), tmp_path, ["label"])
    assert [item.label for item in read(tmp_path)] == ["a b/c", "dog"]


def test_a_damaged_shard_stops_the_batch(tmp_path):
    data = write_parquet(tmp_path / "1.parquet", [png()], ["cat"]).read_bytes()
    (tmp_path / "2.parquet").write_bytes(data[:-9])
    with pytest.raises(InputError, match=r"2\.parquet cannot be read as Parquet"):
        read(tmp_path)
