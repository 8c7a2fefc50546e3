import io
import stat
import tarfile
import zipfile

import pytest
from support.batches import listing, png, read, write_archive
from support.data import write_files, write_parquet
from support.s3 import upload

from sluice.errors import InputError

FILES = {"cat/1.png": png(1), "dog/1.png": png(2)}
EXPECTED = [("cat/1.png", "cat"), ("dog/1.png", "dog")]


@pytest.mark.parametrize("name", ["b.zip", "B.ZIP", "b.tar", "b.tgz", "b.tar.gz", "b.tar.bz2", "b.tar.xz"])
def test_every_kind_of_archive(tmp_path, name):
    assert (
        listing(write_archive(tmp_path / name, {f"./{path}": data for path, data in FILES.items()}))
        == EXPECTED
    )


@pytest.mark.parametrize("name", ["b.zip", "b.tar.gz"])
def test_an_archive_on_s3_or_alone_in_a_folder(tmp_path, s3_url, name):
    write_archive(write_files(tmp_path, {"_SUCCESS": b""}) / name, FILES)
    upload(tmp_path, f"{s3_url}/in")
    assert listing(tmp_path) == listing(f"{s3_url}/in") == listing(f"{s3_url}/in/{name}") == EXPECTED


def test_two_archives_are_two_batches(tmp_path):
    for name in ("a.zip", "b.zip"):
        write_archive(tmp_path / name, FILES)
    with pytest.raises(InputError, match="one at a time"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["b.zip", "b.tar.gz"])
def test_tables_inside_an_archive(tmp_path, name):
    parquet = write_parquet(tmp_path / "p.parquet", [png(1)], ["cat"]).read_bytes()
    assert listing(write_archive(tmp_path / name, {"w/part.parquet": parquet})) == [("0.png", "cat")]
    files = {"w/labels.csv": "file,label\nimages/1.png,cat\n", "w/images/1.png": png()}
    assert listing(write_archive(tmp_path / name, files)) == [("images/1.png", "cat")]


def test_zip_names_from_windows_and_macos(tmp_path):
    path = write_archive(tmp_path / "b.zip", {"cat\\1.png": png(), "XX/1.png": png()})
    path.write_bytes(path.read_bytes().replace(b"XX/", "é/".encode()))  # UTF-8, without the flag
    assert [label for _, label in listing(path)] == ["cat", "é"]


@pytest.mark.parametrize("name", ["b.zip", "b.tar"])
def test_paths_that_leave_the_archive_are_rejected(tmp_path, name):
    escapes = ["../out.png", "w/cat/../../../out.png", f"{tmp_path}/out.png", "C:/out.png"]
    files = {f"w/{path}": data for path, data in FILES.items()} | dict.fromkeys(escapes, png())
    found = listing(write_archive(tmp_path / "in" / name, files))
    assert sorted(found) == sorted(
        [*EXPECTED, *((path, "the path leads outside the batch") for path in escapes)]
    )
    assert [path.name for path in tmp_path.rglob("*")] == ["in", name]


def test_links_in_a_tar_stay_inside_it(tmp_path):
    secret = write_files(tmp_path, {"secret.png": png(9)}) / "secret.png"
    path = write_archive(tmp_path / "b.tar", FILES)
    links = [
        (tarfile.LNKTYPE, "cat/1.png"),
        (tarfile.SYMTYPE, "../cat/1.png"),
        (tarfile.SYMTYPE, str(secret)),
        (tarfile.LNKTYPE, "../secret.png"),
        (tarfile.FIFOTYPE, ""),
    ]
    with tarfile.open(path, "a") as archive:
        for number, (kind, target) in enumerate(links, 2):
            info = tarfile.TarInfo(f"dog/{number}.png")
            info.type, info.linkname = kind, target
            archive.addfile(info)
    assert [item.data for item in read(path)[2:]] == [png(1), png(1), b"", b"", b""]


def test_a_link_in_a_zip_stays_inside_it(tmp_path):
    path = write_archive(tmp_path / "b.zip", FILES)
    with zipfile.ZipFile(path, "a") as archive:
        info = zipfile.ZipInfo("dog/2.png")
        info.external_attr = stat.S_IFLNK << 16
        archive.writestr(info, str(write_files(tmp_path, {"secret.png": png(9)}) / "secret.png"))
    assert "outside the batch" in read(path)[2].error


def test_a_name_used_twice_hides_neither_file(tmp_path):
    path = write_archive(tmp_path / "b.tar", [("cat/1.png", png(1)), ("cat/1.png", png(2))])
    assert [item.data for item in read(path)] == [png(1), png(2)]


@pytest.mark.parametrize("name", ["b.zip", "b.tar", "b.tar.gz"])
def test_an_archive_cut_short_is_never_a_smaller_batch(tmp_path, name):
    path = write_archive(tmp_path / name, FILES)
    data = path.read_bytes()
    end = len(data.rstrip(b"\0")) if name == "b.tar" else len(data)
    for length in [*range(0, end, 64), end - 3]:
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="cannot be read as a zip or tar"):
            read(path)


def test_one_damaged_file_in_a_zip_spares_the_rest(tmp_path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in FILES.items():
            archive.writestr(name, data)
    (tmp_path / "b.zip").write_bytes(buffer.getvalue().replace(b"IDAT", b"XXXX", 1))
    assert listing(tmp_path / "b.zip") == [
        ("cat/1.png", "the file is damaged inside the archive"),
        EXPECTED[1],
    ]


def test_an_encrypted_zip_is_named(tmp_path):
    path = write_archive(tmp_path / "b.zip", FILES)
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\x01\x02") + 8] |= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="without a password"):
        read(path)
