import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

import shardflow as sf
from shardflow import native
from shardflow.fields import images, resampling
from tests.support.data import jpeg, numbered, picture, saved

SIZE = (301, 203)
KINDS = {
    "jpeg": lambda: jpeg(0, SIZE),
    "444": lambda: jpeg(0, SIZE, subsampling=0),
    "422 with restarts": lambda: jpeg(0, SIZE, subsampling=1, restart_marker_blocks=5),
    "progressive": lambda: jpeg(0, SIZE, progressive=True),
    "large": lambda: jpeg(0, (1500, 1100)),
    "padded": lambda: jpeg(0, SIZE) + bytes(50),
    "tiny": lambda: jpeg(0, (1, 1)),
    "thin": lambda: jpeg(0, (3, 200)),
    "grey": lambda: saved(picture(0, SIZE, "L")),
    "cmyk": lambda: saved(picture(0, SIZE, "CMYK")),
    "png": lambda: saved(picture(0, SIZE), "PNG"),
    "palette": lambda: saved(picture(0, SIZE, "P"), "PNG", transparency=3),
    "alpha": lambda: saved(picture(0, SIZE, "RGBA"), "PNG"),
    "one bit": lambda: saved(picture(0, SIZE, "1"), "PNG"),
    "webp": lambda: saved(picture(0, SIZE), "WEBP"),
}


@pytest.fixture(params=["extension", "pillow"])
def either(request, monkeypatch):
    if request.param == "extension":
        request.getfixturevalue("extension")
    else:
        monkeypatch.setattr(native, "extension", None)
        monkeypatch.setattr(images, "_tell_of_slow_path", lambda: None)


def chw(image):
    return np.asarray(image).transpose(2, 0, 1).astype(int)


def rgb(data):
    return Image.open(io.BytesIO(data)).convert("RGBA").convert("RGB")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_close_to_pillow(either, kind):
    data = KINDS[kind]()
    image = rgb(data)
    assert np.array_equal(sf.image.Decode()(data), chw(image))
    # As torchvision does it: scale the whole image, then cut.
    width, height = (side * 64 // min(image.size) for side in image.size)
    left, top = round((width - 56) / 2), round((height - 56) / 2)
    expected = image.resize((width, height), Image.Resampling.BILINEAR).crop((left, top, left + 56, top + 56))
    crop = sf.image.CenterCrop(56, resize=64)(data)
    assert crop.dtype == torch.uint8 and np.abs(crop.numpy() - chw(expected)).mean() < 1.5


@given(st.data())
def test_any_box_equals_the_plain_kernel_and_is_close_to_pillow(extension, data):
    width, height, out_width, out_height = (data.draw(st.integers(1, most)) for most in (150, 150, 70, 70))
    left, top = data.draw(st.integers(0, width - 1)), data.draw(st.integers(0, height - 1))
    box = left, top, data.draw(st.integers(left + 1, width)), data.draw(st.integers(top + 1, height))
    flip, noise = data.draw(st.booleans()), np.random.RandomState(0).randint(0, 256, (height, width, 3), np.uint8)
    options = {"subsampling": data.draw(st.integers(0, 2)), "progressive": data.draw(st.booleans())}
    file, outs = saved(Image.fromarray(noise), **options), np.empty((2, 3, out_height, out_width), np.uint8)
    number, interpolation = data.draw(st.sampled_from(list(enumerate(resampling.FILTERS.values()))))
    for simd, out in enumerate(outs):
        assert extension.decode(((file, ((box, flip, out_width, out_height, number, out.ctypes.data),)),), simd) == [""]
    assert np.array_equal(*outs)
    if box[2] - left < 2 * out_width or box[3] - top < 2 * out_height:  # so that it was decoded at full scale
        expected = chw(rgb(file).resize((out_width, out_height), interpolation, box))
        errors = np.abs(outs[0] - (expected[..., ::-1] if flip else expected))
        # Pillow filters across and then down, so a bicubic overshoot is clipped in the other pass.
        assert errors.mean() <= 1 + 30 / errors.size if interpolation == Image.Resampling.BICUBIC else errors.max() <= 2


def test_random_crops_are_drawn_as_torchvision_draws_them():
    draws = [sf.image.RandomResizedCrop(8, flip=True)._choose(500, 375, seed) for seed in range(4000)]
    boxes = np.array([box for box, _ in draws])
    sides = boxes[:, 2:] - boxes[:, :2]
    assert (boxes >= 0).all() and (boxes[:, 2:] <= (500, 375)).all()
    # torchvision 0.29's means over 200,000 draws on this size.
    assert np.mean(sides.prod(1) / 187_500) == pytest.approx(0.432, abs=0.01)
    assert np.mean(np.log(sides[:, 0] / sides[:, 1])) == pytest.approx(0.030, abs=0.01)
    assert np.mean([flip for _, flip in draws]) == pytest.approx(0.5, abs=0.03)
    assert sf.image.RandomResizedCrop(8, scale=(1, 1))._choose(1000, 30, 0)[0] == (480, 0, 520, 30)


def test_crops_differ_by_sample_and_epoch(tmp_path):
    loader = sf.Loader(
        sf.shards(numbered(tmp_path, 4, jpg=lambda i: jpeg())).decode(jpg=sf.image.RandomResizedCrop((8, 12)))
    )
    crops = [sample["jpg"] for _ in range(2) for sample in loader]
    assert len({crop.numpy().tobytes() for crop in crops}) == 8 and crops[0].shape == (3, 8, 12)


def deep_png(pixels):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bits_are_kept_by_decode_and_scaled_by_crops(channels):
    pixels = np.random.RandomState(0).randint(0, 65536, (4, 4, channels)).astype(np.uint16)
    expected = pixels[..., [0, 1, 2] if channels > 2 else [0, 0, 0]].transpose(2, 0, 1)
    whole = sf.image.Decode()(deep_png(pixels))
    assert whole.dtype == torch.uint16 and np.array_equal(whole, expected)
    assert np.array_equal(sf.image.CenterCrop(4)(deep_png(pixels)), expected >> 8)


@pytest.mark.parametrize("mode", ["P", "L"])
def test_a_mask_keeps_its_values(mode):
    mask = picture(mode=mode)
    assert np.array_equal(sf.image.Decode(None)(saved(mask, "PNG")), np.asarray(mask)[None])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
def test_exif_rotation_is_ignored_unless_asked_for(either, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data, stored = saved(picture(), format, exif=exif), rgb(saved(picture(), format))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    for apply, expected in ((False, stored), (True, upright)):
        assert np.array_equal(sf.image.Decode(exif=apply)(data), chw(expected))
        assert np.array_equal(sf.image.CenterCrop(expected.size[::-1], exif=apply)(data), chw(expected))


def giant():
    data = bytearray(jpeg())
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = struct.pack(">HH", 28_300, 28_300)
    return bytes(data)


BAD = {
    "cut": jpeg(0, SIZE)[:-40],
    "cut, with an end": jpeg(0, SIZE)[:1000] + b"\xff\xd9",
    "empty": b"",
    "eps": b"%!PS-Adobe-3.0",
}


@pytest.mark.parametrize("case", [*BAD, "giant"])
def test_bad_images_are_bad_samples(extension, tmp_path, case):
    settings = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    folder = numbered(tmp_path, 1, jpg=lambda i: BAD.get(case, giant()))
    for decoder in (sf.image.Decode(), sf.image.CenterCrop(8, resize=64)):
        with pytest.raises(sf.ShardflowError, match='field "jpg"' + (r".*Limits\(pixels" if case == "giant" else "")):
            list(sf.shards(folder).decode(jpg=decoder))
    assert settings == (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES)


def test_without_the_extension_the_user_is_told_once(monkeypatch):
    monkeypatch.setattr(native, "extension", None)
    images._tell_of_slow_path.cache_clear()
    with pytest.warns(UserWarning, match="libjpeg") as told:
        sf.image.CenterCrop(8), sf.image.RandomResizedCrop(8)
    assert len(told) == 1
