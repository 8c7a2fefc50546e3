"""Input past a limit is refused in a process that has neither the memory nor the time to take it in."""

import gzip
import os
import struct
import subprocess
import sys
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.batches import listing, picture, png, raw_png, read, saved, write_archive
from support.data import write_files, write_parquet

from sluice.errors import InputError

CAPPED = """
import resource, sys
import psutil
from sluice.errors import InputError
from sluice.images.sources import read_images

resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**26,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20,) * 2)
for path in sys.argv[1:]:
    try:
        print([item.error for item in read_images(path)][:2])
    except InputError as error:
        print(error)
"""
ZEROS = bytes(2**24)


def huge_images(folder):
    jpeg = saved(picture(), "JPEG")
    size = jpeg.index(b"\xff\xc0") + 5
    jpeg = jpeg[:size] + struct.pack(">HH", 60_000, 60_000) + jpeg[size + 4 :]
    return write_files(folder / "pixels", {"a/1.png": raw_png(10**5, 10**5, ZEROS), "a/2.jpg": jpeg})


def huge_file(folder):
    with (write_files(folder / "bytes", {"a/1.png": png()}) / "a/1.png").open("r+b") as file:
        file.truncate(2**33)
    return folder / "bytes"


def huge_zip(folder):
    with zipfile.ZipFile(folder / "b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/0.png", ZEROS)
        archive.filelist *= 2000  # Every entry shares the one compressed stream.
    return folder / "b.zip"


def crowded_zip(folder):
    path = write_archive(folder / "many.zip", {"a/1.png": png()})
    body, end = path.read_bytes()[:-22], path.read_bytes()[-22:]
    trailer = struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, 45, 45, 0, 0, 10**8, 10**8, 0, 0)
    path.write_bytes(body + trailer + struct.pack("<4sIQI", b"PK\6\7", 0, len(body), 1) + end)
    return path


def huge_tar(folder, kind):
    info = tarfile.TarInfo("a/1.png")
    info.type, info.size = kind, 2**32
    path = folder / f"b{kind.decode()}.tar.gz"
    path.write_bytes(gzip.compress(info.tobuf()) + gzip.compress(ZEROS) * 256)
    return path


def long_table(folder):
    return write_files(folder / "rows", {"t.csv": "file,label\n" + "a,b\n" * 5_000_000})


def repetitive_parquet(folder):
    images = pa.DictionaryArray.from_arrays([0] * 500, [ZEROS])
    pq.write_table(
        pa.table({"image": images, "label": ["a"] * 500}), folder / "b.parquet", store_schema=False
    )
    return folder / "b.parquet"


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_the_default_limits_hold_under_a_cap_on_memory_and_time(tmp_path):
    cases = {
        huge_images(tmp_path): "(max_pixels)', 'the image has more than",
        huge_file(tmp_path): "max_file_bytes",
        huge_zip(tmp_path): "max_archive_ratio",
        crowded_zip(tmp_path): "max_entries",
        huge_tar(tmp_path, tarfile.REGTYPE): "max_archive_ratio",
        huge_tar(tmp_path, tarfile.XHDTYPE): "impossible size",
        long_table(tmp_path): "max_entries",
        repetitive_parquet(tmp_path): "max_archive_ratio",
    }
    # Arrow's default allocator reserves a gigabyte that it never touches, which the cap would count.
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"}
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, *cases], env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for expected, line in zip(cases.values(), result.stdout.splitlines(), strict=True):
        assert expected in line


@pytest.mark.parametrize("form", ["b", "b.zip", "b.tar", "b.parquet"])
def test_each_limit_is_a_setting(tmp_path, form):
    files = {"a/1.png": png(), "a/2.bmp": saved(picture(size=(99, 99)), "BMP"), "a/3.png": png()}
    if form == "b.parquet":
        path = write_parquet(tmp_path / form, files.values(), "aaa")
    else:
        path = (write_files if form == "b" else write_archive)(tmp_path / form, files)
    assert [label for _, label in listing(path, max_entries=3)] == ["a"] * 3
    assert "(max_pixels)" in listing(path, max_pixels=1000)[1][1]
    assert "(max_file_bytes)" in listing(path, max_file_bytes=5000)[1][1]
    with pytest.raises(InputError, match="more than 2 entries"):
        read(path, max_entries=2)
    if form != "b":
        with pytest.raises(InputError, match="max_archive_bytes"):
            read(path, max_archive_bytes=5000)
