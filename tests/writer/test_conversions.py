"""`max_side` keeps what an image holds, or refuses the sample."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import shardflow as sf
from shardflow.fields.compressed import decompress
from shardflow.fields.encode import encode
from shardflow.limits import DEFAULT_LIMITS
from tests.support.data import picture, saved

SIZE = (120, 90)
SMALL = (50, 38)
Y, X = np.mgrid[:90, :120]
REGIONS = (X + Y // 3) // 13 + 12 * (Y // 11)  # about a hundred, with slanted edges
LABELS = np.array([0, 7, 255], np.uint8)[REGIONS % 5 % 3]
COLOURS = np.random.RandomState(0).randint(0, 256, (256, 3), np.uint8)
NOISE = np.random.RandomState(0).randint(0, 150, (90, 120), np.uint8)
PHOTO = picture(0, SIZE)
FRAMES = {"save_all": True, "append_images": [picture(1, SIZE)]}


def file(pixels, format="PNG", **options):
    return saved(Image.fromarray(pixels), format, **options)


def opened(data):
    return Image.open(io.BytesIO(data))


def with_palette(pixels):
    image = Image.fromarray(pixels)
    image.putpalette(COLOURS.tobytes())
    return image


def orientation(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


@pytest.fixture
def shrink(tmp_path):
    def run(fields, max_side=50):
        sf.write([{"__key__": "a", **fields}], tmp_path, max_side=max_side)
        return next(iter(sf.shards(tmp_path)))

    return run


MASKS = {
    "named": ("seg.png", file(NOISE)),
    "named, in a JPEG": ("mask.jpg", file(LABELS, "JPEG")),
    "few labels": ("png", file(LABELS)),
    "0 and 1": ("png", file((X % 7 == 0).astype(np.uint8))),
    "many labels": ("png", file(REGIONS.astype(np.uint8))),
    "panoptic": ("png", file(COLOURS[REGIONS])),
    "a PNG named jpg": ("jpg", file(LABELS)),
    "a palette named jpg": ("jpg", saved(with_palette(REGIONS.astype(np.uint8)), "PNG")),
    "a palette in a GIF": ("gif", saved(with_palette(LABELS), "GIF", optimize=False)),
    "1 bit named jpg": ("jpg", file(LABELS > 0)),
    "lossless WebP": ("webp", file(COLOURS[LABELS], "WEBP", lossless=True)),
    "16-bit ids": ("png", file((REGIONS * 300).astype(np.uint16))),
    "16-bit depth with holes": ("png", file(np.where(NOISE < 9, 0, 900 + 400 * X + Y).astype(np.uint16))),
    "16-bit PGM": ("pgm", file((REGIONS * 300).astype(np.uint16), "PPM")),
    "big-endian TIFF": ("tiff", file((REGIONS * 300).astype(">u2"), "TIFF")),
    "int32": ("tiff", file((REGIONS * 100_000 - 5).astype(np.int32), "TIFF")),
    "float with NaN": ("tiff", file(np.where(NOISE < 9, np.nan, X / 7).astype(np.float32), "TIFF")),
    "float named png": ("png", file((X / 7).astype(np.float32), "TIFF")),
    "a transparent colour": ("png", saved(PHOTO, "PNG", transparency=PHOTO.getpixel((0, 0)))),
}


@pytest.mark.parametrize(("field", "data"), MASKS.values(), ids=MASKS)
def test_a_mask_keeps_its_values_and_its_place(shrink, field, data):
    sample = shrink({"photo.jpg": saved(PHOTO), field: data})
    source = opened(data)
    mask = opened(sample[field])
    rows, columns = (np.asarray(Image.fromarray(axis.astype(np.int32)).resize(SMALL, 0)) for axis in (Y, X))
    assert mask.size == opened(sample["photo.jpg"]).size
    np.testing.assert_array_equal(mask, np.asarray(source)[rows, columns])
    assert mask.info.get("transparency") == source.info.get("transparency")


PICTURES = {
    "photo": PHOTO,
    "grey photo": PHOTO.convert("L"),
    "one colour": Image.new("RGB", SIZE, (9, 99, 200)),
    "gradient": Image.fromarray(np.dstack([2 * X, Y, 0 * X]).astype(np.uint8)),
    "faint gradient": Image.fromarray(np.dstack([X // 10] * 3).astype(np.uint8)),
}


@pytest.mark.parametrize("image", PICTURES.values(), ids=PICTURES)
def test_a_picture_is_blended(shrink, image):
    sample = shrink(dict.fromkeys(("png", "masked.png", "jpg"), saved(image, "PNG")))
    blended = image.resize(SMALL, Image.Resampling.LANCZOS)
    assert sample["png"] == sample["masked.png"] == saved(blended, "PNG")
    assert sample["jpg"] == saved(blended, quality=90)


def test_a_drawing_that_is_alone_is_blended(shrink):
    drawing = Image.fromarray(np.dstack([X // 4 * 9, Y // 4 * 9, 0 * X]).astype(np.uint8))
    assert shrink({"png": saved(drawing, "PNG")})["png"] == saved(
        drawing.resize(SMALL, Image.Resampling.LANCZOS), "PNG"
    )


def test_a_colour_mask_that_is_alone_keeps_its_values(shrink):
    small = opened(shrink({"png": file(COLOURS[REGIONS % 65])})["png"])
    assert len(small.getcolors()) <= 65


def test_a_smooth_16_bit_picture_is_blended(shrink):
    pixels = (X * 300 + Y).astype(np.uint16)
    blended = Image.fromarray(pixels.astype(np.float32)).resize(SMALL, Image.Resampling.BILINEAR)
    assert shrink({"png": file(pixels)})["png"] == file(np.asarray(blended).astype(np.uint16))


def test_previews_are_not_frames(shrink):
    preview = picture(0, (12, 9))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    tiff = saved(PHOTO, "TIFF", save_all=True, append_images=[preview])
    sample = shrink({"jpg": saved(PHOTO, "MPO", **FRAMES), "plain.jpg": saved(PHOTO), "tiff": tiff})
    assert sample["jpg"] == sample["plain.jpg"]
    assert opened(sample["tiff"]).size == SMALL


def test_alpha_and_lossless_webp_are_kept(shrink):
    cutout = PHOTO.copy()
    cutout.putalpha(picture(1, SIZE, "L"))
    sample = shrink({"jpg": saved(cutout, "PNG"), "webp": saved(PHOTO, "WEBP", lossless=True)})
    np.testing.assert_array_equal(opened(sample["jpg"]), cutout.resize(SMALL, Image.Resampling.LANCZOS))
    np.testing.assert_array_equal(opened(sample["webp"]), PHOTO.resize(SMALL, Image.Resampling.LANCZOS))


@pytest.mark.parametrize("exif", [False, True])
def test_a_rotated_tiff_stays_aligned(shrink, exif):
    sample = shrink({kind: saved(PHOTO, kind, exif=orientation(6)) for kind in ("tiff", "png")})
    decode = sf.image.Decode(exif=exif)
    assert decode(sample["tiff"]).equal(decode(sample["png"]))


@pytest.mark.parametrize("field", ["png.gz", "png.zst"])
def test_a_compressed_image_is_shrunk(shrink, field):
    small = encode(field, picture(0, (20, 10)))
    sample = shrink({field: PHOTO, "png": PHOTO, f"small.{field}": small})
    assert decompress(field, sample[field], DEFAULT_LIMITS) == sample["png"]
    assert sample[f"small.{field}"] == small


def test_a_mask_in_an_array_follows_its_image(shrink):
    sample = shrink({"seg.png": NOISE, "masks.npy": np.stack([NOISE, NOISE]), "npy": np.ones((3, 4))})
    np.testing.assert_array_equal(np.load(io.BytesIO(sample["masks.npy"]))[1], opened(sample["seg.png"]))
    assert sample["npy"] == encode("npy", np.ones((3, 4)))


def colour_png_of_16_bits():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60, 1, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0" + b"\1\2" * 180)) + chunk(b"IEND", b"")


def tiff(bands, bits, more_tags=None):
    """One row of 60 pixels, with every bit set."""
    body = b"\xff" * (60 * bands * bits // 8)
    tags = {256: 60, 257: 1, 258: bits, 262: 2 if bands > 2 else 1, 273: 8, 277: bands, 279: len(body)}
    tags |= more_tags or {}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in sorted(tags.items()))
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)


def colour_jpeg_2000_of_16_bits():
    data = saved(PHOTO, "JPEG2000", no_jp2=True)
    return data[:42] + b"\x0f\1\1" * 3 + data[51:]


REFUSED = {
    "16-bit colour PNG": ("png", colour_png_of_16_bits(), "more than 8 bits"),
    "16-bit colour TIFF": ("tiff", tiff(3, 16), "more than 8 bits"),
    "16-bit colour PPM": ("ppm", b"P6 60 1 65535\n" + b"\1\2" * 180, "more than 8 bits"),
    "16-bit colour JPEG 2000": ("j2k", colour_jpeg_2000_of_16_bits(), "more than 8 bits"),
    "a fourth band": ("tiff", tiff(4, 8, {338: 0}), "4 bands"),
    "eight bands": ("tiff", tiff(8, 8), "4 bands"),
    "uint32": ("tiff", tiff(1, 32), "2**31"),
    "an array of the image's size": ("npy", NOISE, "mask.npy"),
    **{kind: (kind, saved(PHOTO, kind, **FRAMES), "2 frames") for kind in ("gif", "webp", "png", "tiff")},
}


@pytest.mark.parametrize(("field", "value", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_would_be_lost_is_refused_and_can_be_skipped(tmp_path, field, value, cause):
    samples = [{"__key__": "a", "jpg": PHOTO, field: value}, {"__key__": "b", "jpg": PHOTO}]
    sf.write(samples, tmp_path, max_side=50, errors="skip")
    assert [sample["__key__"] for sample in sf.shards(tmp_path)] == ["b"]
    (listing,) = tmp_path.glob("*.skipped.jsonl")
    reason = " ".join(json.loads(listing.read_text()).values())
    assert f'field "{field}"' in reason and cause in reason and "--max-side" in reason


def test_an_image_that_is_small_enough_keeps_its_bytes(shrink):
    fields = {"gif": saved(PHOTO, "GIF", **FRAMES), "png": colour_png_of_16_bits()}
    assert fields.items() <= shrink(fields, max_side=120).items()
