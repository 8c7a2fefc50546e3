import io
import struct

import numpy as np
import png as pypng
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps
from support.batches import picture, raw_png, saved
from support.data import shared

from sluice.images.decode import image_id, suffix_of, to_pixels
from sluice.images.serve import Unreadable, serve, strict_decoding

FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM"]


def served(data, working_size=512):
    """Serve a file, and check what holds for every served image."""
    with strict_decoding():
        result = serve(data, working_size=working_size, max_pixels=10**8)
    with Image.open(io.BytesIO(result.data)) as image:
        assert image.mode == "RGB" and not image.has_transparency_data
        assert getattr(image, "n_frames", 1) == 1 and image.getexif().get(0x112, 1) in (0, 1)
        assert max(image.size) <= working_size
        assert Image.registered_extensions()[suffix_of(result.data)] == image.format
    assert np.array_equal(to_pixels(result.data), result.pixels)
    return result


def distance(pixels, image):
    return np.abs(pixels.astype(int) - np.asarray(image)).mean()


def oriented(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "PPM"])
def test_a_plain_image_keeps_its_bytes(format):
    data = saved(picture(), format)
    assert served(data).data == data
    assert distance(served(data).pixels, picture()) < 8


def test_lossless_twins_share_an_image_id():
    files = [saved(picture(), format, lossless=True) for format in ("PNG", "BMP", "TIFF", "PPM", "WEBP")]
    files.append(saved(picture().convert("RGBA")))
    assert len({image_id(served(data).pixels) for data in files}) == 1
    assert image_id(np.zeros((2, 3, 3), np.uint8)) != image_id(np.zeros((3, 2, 3), np.uint8))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("working_size", [512, 48])
def test_exif_rotation_is_applied_once(format, orientation, working_size):
    stored = picture(size=(192, 96))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(stored, exif=oriented(orientation)))))
    upright.thumbnail((working_size, working_size))
    assert (
        distance(served(saved(stored, format, exif=oriented(orientation)), working_size).pixels, upright) < 4
    )


@pytest.mark.parametrize(
    "exif",
    [
        b"Exif\0\0nonsense",
        b"Exif\0\0II*\0\xff\xff\xff\x7f",
        b"Exif\0\0MM\0*\0\0\0\x08\0\x09\x01\x12\0\x03",
        oriented(9).tobytes(),
        b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x02\0\x02\0\0\0x\0\0\0\0\0\0\0",
    ],
)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_malformed_exif_changes_no_pixel(exif, format):
    assert np.array_equal(
        served(saved(picture(), format, exif=exif)).pixels, served(saved(picture(), format)).pixels
    )


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("L", "JPEG"),
        ("L", "PPM"),
        ("P", "GIF"),
        ("P", "BMP"),
        ("1", "TIFF"),
    ],
)
def test_other_modes_become_rgb(mode, format):
    image = picture().convert(mode)
    assert distance(served(saved(image, format)).pixels, image.convert("RGB")) < 4


def test_lab_becomes_rgb():
    assert distance(served(saved(picture().convert("LAB"), "TIFF")).pixels, picture()) < 2


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_do_not_turn_white(format):
    grey = picture().convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert distance(served(saved(deep, format)).pixels, grey.convert("RGB")) == 0


def test_float_levels_are_scaled_or_refused():
    levels = np.linspace(0, 1, 12, dtype=np.float32).reshape(3, 4)
    assert served(saved(Image.fromarray(levels), "TIFF")).pixels[[0, -1], [0, -1], 0].tolist() == [0, 255]
    with pytest.raises(Unreadable, match="between 0 and 1"):
        served(saved(Image.fromarray(levels * 900), "TIFF"))


def test_a_colour_profile_is_applied_unless_it_is_srgb():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = saved(picture(), icc_profile=srgb)
    assert served(data).data == data

    # The same profile with its red and blue primaries exchanged.
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    result = served(saved(picture(), icc_profile=swapped))
    assert distance(result.pixels[..., ::-1], picture()) < 1 and b"iCCP" not in result.data

    assert distance(served(saved(picture(), icc_profile=b"nonsense")).pixels, picture()) == 0


@pytest.mark.parametrize(
    ("size", "fitted"), [((1, 1), (1, 1)), ((9000, 3), (512, 1)), ((600, 2400), (128, 512))]
)
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_any_shape_fits_the_working_size(size, fitted, format):
    result = served(saved(picture(size=size), format))
    assert distance(result.pixels, picture(size=size).resize(fitted)) < 8
    assert suffix_of(result.data) == {"JPEG": ".jpg", "PNG": ".png"}[format]


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("working_size", [512, 16])
def test_nothing_hides_under_transparency(format, working_size):
    def hiding(seed):
        pixels = np.array(picture(0).convert("RGBA"))
        pixels[:8] = np.asarray(picture(seed).convert("RGBA"))[:8] * [1, 1, 1, 0]
        return served(saved(Image.fromarray(pixels), format, lossless=True, exact=True), working_size)

    assert hiding(1).data == hiding(2).data
    assert (hiding(1).pixels[0] == 255).all()


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent"),
    [
        (8, 2, b"\1\2\3\0\0\0", (1, 2, 3)),
        (16, 2, b"\1\0\2\0\3\0" + bytes(6), (256, 512, 768)),
        (2, 0, b"\x40", (1,)),
    ],
)
def test_a_transparent_colour_is_flattened(depth, colour_type, row, transparent):
    chunks = [(b"tRNS", struct.pack(f">{len(transparent)}H", *transparent))]
    data = raw_png(2, 1, b"\0" + row, depth=depth, colour_type=colour_type, chunks=chunks)
    assert served(data).pixels.tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "GIF", "MPO", "PPM"])
def test_nothing_hides_in_later_frames(format):
    def with_frame(seed):
        if format == "PPM":
            return saved(picture(0), format) + saved(picture(seed), format)
        return saved(picture(0), format, save_all=True, append_images=[picture(seed)], lossless=True)

    assert served(with_frame(1)).data == served(with_frame(2)).data
    assert distance(served(with_frame(1)).pixels, picture(0)) < 8


def test_a_gamma_that_only_viewers_apply_is_dropped():
    data = raw_png(1, 1, b"\0abc", chunks=[(b"gAMA", (2300).to_bytes(4))])
    assert b"gAMA" not in served(data).data


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_rejected_or_whole(format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = saved(picture(), format)
    whole = served(data).pixels
    for length in range(len(data)):
        try:
            pixels = served(data[:length]).pixels
        except Unreadable:
            continue
        # Only a GIF's closing bytes, which hold no pixel, may be missing.
        assert format == "GIF" and length >= len(data) - 4 and np.array_equal(pixels, whole)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_jpeg_padded_with_zeros_is_rejected():
    data = saved(picture(size=(200, 200)), "JPEG")
    with pytest.raises(Unreadable, match="truncated"):
        served(data[: len(data) // 2] + bytes(10 * len(data)))


def test_a_png_with_rows_missing_is_rejected():
    with pytest.raises(Unreadable, match="truncated"):
        served(raw_png(2, 5, b"\0abcdef" * 3))


@pytest.mark.parametrize("format", FORMATS)
def test_damage_is_never_a_crash(format):
    rng = np.random.default_rng(0)
    for _ in range(150):
        data = np.frombuffer(saved(picture(), format), np.uint8).copy()
        data[rng.integers(0, min(len(data), 200), 2)] = rng.integers(0, 256, 2)
        try:
            with strict_decoding():
                result = serve(data.tobytes(), working_size=64, max_pixels=10**6)
        except Unreadable as error:
            assert str(error)
        else:
            assert np.array_equal(to_pixels(result.data), result.pixels)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not a JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a JPEG"),
        (b"\0\0\0\x18ftypheic", "convert it"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_is_no_image_is_named(data, cause):
    with pytest.raises(Unreadable, match=cause):
        served(data)


def test_pngsuite_agrees_with_an_independent_decoder():
    files = sorted(shared("formats/pngsuite").glob("*.png"))
    assert len(files) == 161
    for file in files:
        reader = pypng.Reader(bytes=file.read_bytes())
        reader.preamble()
        reader.sbit = None  # It says how many bits are significant, which changes no level.
        width, height, rows, info = reader.asRGBA()
        rgba = np.array([list(row) for row in rows]).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
        expected = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        assert np.abs(served(file.read_bytes()).pixels - expected).max() <= 2, file.name


def test_every_exif_example_stands_upright():
    first, *others = (
        served(file.read_bytes()).pixels for file in sorted(shared("formats/exif").glob("*.jpg"))
    )
    assert len(others) == 8
    assert all(distance(pixels, first) < 3 for pixels in others)


@pytest.mark.parametrize(
    ("size", "fitted"),
    [
        ((4000, 3000), (500, 375)),
        ((4032, 3024), (504, 378)),
        ((4003, 2999), (501, 375)),
        ((4097, 3000), (512, 375)),
        ((3000, 2000), (512, 341)),
    ],
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_photograph_is_served_near_the_working_size_as_a_full_decode_would_give_it(size, fitted, mode):
    data = saved(picture(size=(200, 150)).resize(size).convert(mode), "JPEG", comment=b"a private note")
    result = served(data)
    whole = Image.open(io.BytesIO(data)).convert("RGB")
    assert distance(result.pixels, whole.resize(fitted)) < 2
    assert b"private" not in result.data
