"""Filters, views, stored values, and what follows an image's crop."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import shardflow as sf
from shardflow.fields import pixels, resampling
from tests.fields.test_images import chw, deep_png, either, rgb  # noqa: F401
from tests.support.data import jpeg, numbered, picture, plain, saved
from tests.support.media import sampled_jpeg

LIMITS = sf.Limits()
CROP = sf.image.RandomResizedCrop((40, 48), scale=(0.2, 1), flip=True, interpolation="nearest")


def by_pillow(data, cut):
    expected = chw(rgb(data).resize(cut.size[::-1], resampling.FILTERS[cut.interpolation], cut.box))
    return expected[..., ::-1] if cut.flip else expected


def textured(size):
    noise = np.random.RandomState(0).randint(0, 256, (size[1] // 3, size[0] // 3, 3), np.uint8)
    return saved(Image.blend(picture(0, size), Image.fromarray(noise).resize(size), 0.4))


@pytest.mark.usefixtures("either")
@pytest.mark.parametrize("interpolation", ["bicubic", "nearest"])
@pytest.mark.parametrize("size", [(90, 70), (500, 375), (1500, 1100)])
def test_filters_are_within_a_grey_level_of_pillow(interpolation, size):
    data = textured(size)
    crop = sf.image.RandomResizedCrop(96, flip=True, interpolation=interpolation)
    for seed in range(8):
        assert np.abs(crop.one(data, seed, LIMITS) - by_pillow(data, *crop.cuts(*size, seed))).mean() < 1


@pytest.mark.parametrize("sampling", [(4, 2), (2, 4), (4, 1), (2, 2)])
def test_rare_samplings_are_cropped_as_if_decoded_whole(extension, sampling):
    data = sampled_jpeg(*sampling)
    crop = sf.image.RandomResizedCrop(24)
    for seed in range(40):
        (cut,) = crop.cuts(331, 277, seed)
        image = Image.open(io.BytesIO(data))
        expected = resampling.cut_picture(image, *resampling.drafted(image, [cut]))
        assert np.abs(crop.one(data, seed, LIMITS).astype(int) - expected).mean() < 2


@pytest.mark.usefixtures("either")
def test_views_are_independent_crops(tmp_path):
    data = textured((300, 200))
    small = sf.image.RandomResizedCrop(16, scale=(0.05, 0.4), interpolation="bicubic")
    views = sf.image.Views([CROP, CROP, small, small])
    cuts = views.cuts(300, 200, 7)
    assert len(set(cuts)) == 4
    assert all(np.abs(view - by_pillow(data, cut)).mean() < 1 for view, cut in zip(views.one(data, 7, LIMITS), cuts))
    (batch,) = sf.shards(numbered(tmp_path, 3, jpg=lambda i: data)).decode(jpg=views).batch(3)
    assert [view.shape for view in batch["jpg"]] == [(3, 3, 40, 48)] * 2 + [(3, 3, 16, 16)] * 2
    with pytest.raises(ValueError, match="one mode"):
        sf.image.Views([CROP, sf.image.CenterCrop(8, mode="L")])


def test_copies_of_one_image_differ_and_other_fields_share_a_crop(tmp_path, caplog):
    source = sf.shards(numbered(tmp_path, 1, jpg=lambda i: jpeg(), jpeg=lambda i: jpeg()))
    (sample,) = source.rename(a="jpg", b="jpg").decode(a=CROP, b=CROP, jpeg=CROP)
    assert sample["a"].equal(sample["jpeg"]) and not sample["a"].equal(sample["b"])
    renamed = sf.mix({"one": source.rename(x="jpg", y="jpg")}).rename({"0.jpg": "x", "1.jpg": "y"})
    sample = next(iter(renamed.decode({"*.jpg": CROP})))
    assert not sample["0.jpg"].equal(sample["1.jpg"]) and "0.jpg and 1.jpg are copies" in caplog.text


def test_your_code_gets_a_crop_as_torchvision_takes_it(tmp_path):
    def looks(image):
        return [type(image) is torch.Tensor, image.dtype == torch.uint8, image.shape[0] == 3, image.is_contiguous()]

    pipe = sf.shards(numbered(tmp_path, 3, jpg=jpeg)).decode(jpg=CROP).map_dict(jpg=looks)
    assert all(all(sample["jpg"]) for sample in pipe)


def places(width=120, height=90):
    """An image whose red and green are each pixel's place."""
    down, across = np.mgrid[:height, :width].astype(np.uint8)
    return np.stack([across, down, across * 0], axis=2)


MASKS = {
    "png": (lambda values: saved(Image.fromarray(values[..., 0]).convert("P"), "PNG"), 1, torch.uint8),
    "depth.png": (lambda values: saved(Image.fromarray(values[..., 0] * np.uint16(300)), "PNG"), 300, torch.uint16),
    "tiff": (lambda values: saved(Image.fromarray(values[..., 0] / np.float32(4)), "TIFF"), 0.25, torch.float32),
    "npy": (lambda values: values[..., 0] * np.int64(-1), -1, torch.int64),
}


@pytest.mark.parametrize("field", MASKS)
def test_a_mask_follows_its_image_with_its_values(tmp_path, field):
    make, factor, dtype = MASKS[field]
    sf.write([{field: make(places()), "ppm": places()}] * 12, tmp_path)
    decoders = [sf.image.Mask("ppm")]
    if field != "npy":
        decoders.append(sf.image.RandomResizedCrop((40, 48), (0.2, 1), flip=True, interpolation="nearest", mode=None))
    for decoder in decoders:
        (batch,) = sf.Loader(sf.shards(tmp_path).decode({"ppm": CROP, field: decoder}).batch(12))
        assert batch[field].dtype == dtype
        assert batch[field].double().equal(batch["ppm"][:, :1].double() * factor)


def test_a_mask_may_have_another_resolution_but_not_another_shape(tmp_path):
    sf.write([{"ppm": places(), "png": places()[::2, ::2, 0]}, {"ppm": places(), "png": places()[..., 0].T}], tmp_path)
    pipe = sf.shards(tmp_path, errors="skip", max_errors=1)
    with sf.Loader(pipe.decode(ppm=sf.image.Views([CROP, CROP]), png=sf.image.Mask("ppm"))) as loader:
        (sample,) = loader
        assert "another shape" in loader.failures[0].cause
    assert all((view[0].int() - mask[0]).abs().max() <= 1 for view, mask in zip(sample["ppm"], sample["png"]))


def test_a_follower_needs_its_image(tmp_path):
    source = sf.shards(numbered(tmp_path, 1, jpg=lambda i: jpeg()[:300], npy=lambda i: np.zeros((4, 4))))
    with pytest.raises(ValueError, match='follows the field "jpg"'):
        source.decode(npy=sf.image.Mask("jpg"))
    with pytest.raises(sf.ShardflowError, match='field "jpg"'):
        list(source.decode(npy=sf.image.Mask("jpg"), jpg=CROP))


def test_depth_is_blended_at_its_depth_and_labels_never():
    depth = saved(Image.fromarray(np.array([[1000, 3000]] * 2, np.uint16)), "PNG")
    assert sf.image.CenterCrop(1, mode=None)(depth).tolist() == [[[2000]]]
    with pytest.raises(ValueError, match='interpolation="nearest"'):
        sf.image.CenterCrop(1, mode=None)(saved(picture(mode="P"), "PNG"))
    assert sf.image.CenterCrop(8, mode="L")(jpeg()).shape == (1, 8, 8)


@pytest.mark.parametrize("format", ["xyxy", "xywh"])
def test_boxes_follow_their_image(tmp_path, format):
    corners = [[5, 10, 40, 35], [70, 50, 118, 88]]
    image = np.zeros((90, 120, 3), np.uint8)
    for channel, (left, top, right, bottom) in enumerate(corners):
        image[top:bottom, left:right, channel] = 255
    boxes = corners if format == "xyxy" else [[x, y, right - x, bottom - y] for x, y, right, bottom in corners]
    objects = [{"bbox": box, "category": number} for number, box in enumerate(boxes)]
    sf.write([{"png": image, "json": objects}] * 40 + [{"png": image * 0, "json": []}], tmp_path)
    pipe = sf.shards(tmp_path).decode(png=CROP, json=sf.image.Boxes("png", "bbox", format)).map(lambda sample: sample)
    (batch,) = pipe.batch(41)
    assert batch["json"].pop()["bbox"].shape == (0, 4)
    for crop, target in zip(batch["png"], batch["json"]):
        assert target["category"] == [0, 1]
        for plane, box, visible in zip(crop, target["bbox"], target["visible"]):
            down, across = plane.nonzero().T
            box = box + torch.tensor([0, 0, *box[:2]]) * (format == "xywh")
            if len(down):
                drawn = torch.tensor([across.min(), down.min(), across.max() + 1, down.max() + 1])
                assert visible and (box - drawn).abs().max() <= 0.51
            else:
                assert (box[2:] - box[:2]).min() < 1
    assert {bool(flag) for target in batch["json"] for flag in target["visible"]} == {False, True}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([[0.1, 0.2, 0.5, 0.5]], "shares"),
        ([[30, 30, 5, 5]], "format is not"),
        ({"a": 1}, "key="),
        ([[1, 2]], "4 finite"),
    ],
)
def test_boxes_that_are_misread_are_bad(tmp_path, value, cause):
    with pytest.raises(sf.ShardflowError, match=cause):
        list(
            sf.shards(numbered(tmp_path, 1, jpg=jpeg, json=lambda i: value)).decode(
                jpg=CROP, json=sf.image.Boxes("jpg")
            )
        )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_is_laid_on_a_background(mode, caplog):
    drawing = Image.new("RGBA", (4, 4))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    data = saved(drawing.convert(mode), "PNG")
    pixels._tell_of_transparency.cache_clear()
    for decoder in (sf.image.Decode(background=(255, 9, 0)), sf.image.CenterCrop(4, background=(255, 9, 0))):
        assert decoder(data)[:, 0, :2].T.tolist() == [[0, 0, 0], [255, 9, 0]]
    assert not caplog.text
    assert not sf.image.CenterCrop(4)(data).any() and not sf.image.Decode()(data).any()
    assert caplog.text.count("background=255") == 1


def test_a_format_that_a_plugin_adds_is_read(monkeypatch):
    data = b"\0\0\0\x18ftypheic" + jpeg()
    with pytest.raises(ValueError, match="pillow-heif"):
        sf.image.Decode()(data)
    opener = (lambda file, name: Image.open(io.BytesIO(file.read()[12:])), lambda start: start[8:12] == b"heic")
    monkeypatch.setitem(Image.OPEN, "HEIF", opener)
    assert sf.image.Decode()(data).equal(sf.image.Decode()(jpeg()))


def test_scientific_tiffs_keep_their_values_or_are_refused():
    import tifffile

    def tiff(values, **options):
        tifffile.imwrite(file := io.BytesIO(), values, **options)
        return file.getvalue()

    counts = np.arange(8 * 8 * 6, dtype=np.float32).reshape(8, 8, 6)
    floats = tiff(counts[..., 0] / np.float32(400))
    assert plain(sf.image.CenterCrop(8, mode=None)(floats)) == plain([counts[..., 0] / np.float32(400)])
    with pytest.raises(ValueError, match="mode=None"):
        sf.image.CenterCrop(8)(floats)
    for mode, data in [
        ("RGB", tiff(counts[..., :3].astype(np.uint16), photometric="rgb")),
        (None, tiff(counts[..., :4].astype(np.uint8), photometric="rgb", extrasamples=["unspecified"])),
        (None, tiff(counts[..., 0], byteorder=">", compression="zlib")),
        (None, tiff(counts.astype(np.uint16), photometric="minisblack", planarconfig="contig")),
        ("RGB", tiff(counts.T.astype(np.uint8), photometric="minisblack")),
    ]:
        with pytest.raises(ValueError, match="tifffile"):
            sf.image.Decode(mode)(data)
    planes = tiff(counts.T[:3].astype(np.uint16), photometric="rgb", planarconfig="separate")
    for data in (planes, tiff(counts[..., 0].astype(np.int8)), tiff(counts[..., 0].astype(np.int32))):
        with pytest.raises(ValueError, match=r"tifffile|mode=None"):
            sf.image.CenterCrop(4)(data)


def test_bicubic_holds_on_small_print():
    page = Image.new("RGB", (1400, 1400), "white")
    for line in range(0, 1400, 14):
        ImageDraw.Draw(page).text((0, line), "small print " * 30, (200, 0, 90))
    crop = sf.image.CenterCrop(224, interpolation="bicubic")
    assert np.abs(crop(saved(page)).numpy() - by_pillow(saved(page), *crop.cuts(1400, 1400, 0))).mean() < 1


def test_labels_of_four_bits_keep_their_values():
    png = deep_png(np.zeros((1, 1, 1)))
    header = b"IHDR" + struct.pack(">IIBBBBB", 2, 1, 4, 0, 0, 0, 0)
    rows = b"IDAT" + zlib.compress(b"\0\x3f")
    chunks = [struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in (header, rows)]
    assert sf.image.Decode(None)(png[:8] + b"".join(chunks) + png[-12:]).tolist() == [[[3, 15]]]
