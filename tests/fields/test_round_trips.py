"""What the writer accepts, the default reader reads back."""

import collections
import fractions
import io

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import shardflow as sf
from shardflow.archive.zstandard import zstd
from shardflow.errors import SampleError
from shardflow.fields.decode import decoder_for
from shardflow.fields.encode import encode
from shardflow.limits import DEFAULT_LIMITS
from tests.support.data import numbered, picture, plain, saved

TONE = np.sin(np.arange(4000) / 10)
LABELS = np.random.RandomState(0).randint(0, 20, (9, 12))


def round_trip(field, value):
    return decoder_for(field).one(encode(field, value), 0, DEFAULT_LIMITS)


def round_trip_or_none(field, value):
    try:
        data = encode(field, value)
    except (TypeError, ValueError):
        return None
    return decoder_for(field).one(data, 0, DEFAULT_LIMITS)


@settings(max_examples=120)
@given(
    st.sampled_from(["png", "tiff", "pgm", "jp2", "bmp", "gif", "mask.webp"]),
    st.sampled_from(["u1", "i1", "u2", ">u2", "i2", "i4", "u4", "i8", "u8"]),
    st.sampled_from([(9, 12), (9, 12, 1), (9, 12, 3)]),
    st.sampled_from([19, -3, 255, 256, 65535, 65536, 2**31, 2**40]),
)
def test_an_integer_image_reads_back_or_is_refused(field, dtype, shape, extreme):
    pixels = np.resize(np.where(LABELS == 19, extreme, LABELS), shape).astype(dtype)
    image = round_trip_or_none(field, pixels)
    assert image is None or (image.transpose(1, 2, 0) == np.atleast_3d(pixels)).all()


KEPT_IMAGES = {
    "int64 labels": ("png", torch.from_numpy(LABELS), np.uint8),
    "int32 ids": ("png", (LABELS * 1000).astype(np.int32), np.uint16),
    "decoded 16-bit grey": ("png", torch.from_numpy(np.stack([LABELS * 1000] * 3).astype(np.uint16)), np.uint16),
    "negative labels": ("tiff", LABELS - 1, np.int32),
    "floats": ("tiff", (LABELS / 19).astype(np.float32), np.float32),
    "depth in metres": ("tiff", np.where(LABELS, LABELS * 1.5, np.nan), np.float32),
    "a mask in WebP": ("seg.webp", LABELS.astype(np.uint8), np.uint8),
}


@pytest.mark.parametrize(("field", "pixels", "dtype"), KEPT_IMAGES.values(), ids=KEPT_IMAGES)
def test_an_image_keeps_its_values(field, pixels, dtype):
    image = round_trip(field, pixels)
    assert image.dtype == dtype
    np.testing.assert_array_equal(image, np.broadcast_to(pixels, image.shape))


def test_an_opaque_alpha_channel_and_a_chosen_frame_are_no_loss():
    assert encode("jpg", picture(mode="RGBA")) == saved(picture(), quality=95)
    pages = Image.open(io.BytesIO(saved(picture(), "TIFF", save_all=True, append_images=[picture(1)])))
    with pytest.raises(ValueError, match="several frames"):
        encode("png", pages)
    pages.seek(1)
    assert encode("png", pages) == saved(picture(1), "PNG")


def test_a_colour_photo_in_a_field_with_a_masks_name_is_still_a_jpeg():
    assert encode("label.jpg", picture()) == saved(picture(), quality=95)


def steps_of(bits):
    return np.round(TONE * (2 ** (bits - 1) - 1))


KEPT_SOUNDS = {
    "loud": ("wav", (3 * TONE).astype(np.float32), "FLOAT"),
    "16 bits": ("flac", steps_of(16) / 2**15, "PCM_16"),
    "24 bits as floats": ("flac", (steps_of(24) / 2**23).astype(np.float32), "PCM_24"),
    "24 bits in a wav": ("wav", steps_of(24) / 2**23, "PCM_24"),
    "24 bits as int32": ("flac", steps_of(24).astype(np.int32) << 8, "PCM_24"),
    "32 bits": ("wav", steps_of(32).astype(np.int32), "PCM_32"),
    "big-endian": ("wav", steps_of(16).astype(">i2"), "PCM_16"),
}


@pytest.mark.parametrize(("field", "waveform", "subtype"), KEPT_SOUNDS.values(), ids=KEPT_SOUNDS)
def test_a_waveform_keeps_its_peaks_and_depth(field, waveform, subtype):
    data = encode(field, (waveform, 8000))
    assert soundfile.info(io.BytesIO(data)).subtype == subtype
    np.testing.assert_array_equal(soundfile.read(io.BytesIO(data), dtype=waveform.dtype.name)[0], waveform)


@pytest.mark.parametrize(
    "waveform",
    [TONE, np.full(99, 0.75 + 2**-23, np.float32), steps_of(16) / 2**16],
    ids=["tone", "constant", "mixed down"],
)
def test_computed_floats_get_16_bits(waveform):
    assert soundfile.info(io.BytesIO(encode("wav", (waveform, 8000)))).subtype == "PCM_16"


def test_a_float_wav_has_no_time_of_writing():
    peak_chunk = encode("wav", (3 * TONE, 8000)).partition(b"PEAK")[2]
    assert peak_chunk[8:12] == bytes(4)


@pytest.mark.parametrize("field", ["ogg", "mp3"])
def test_vorbis_and_mp3_keep_a_peak_past_1(field):
    assert round_trip(field, (3 * TONE, 16000))[0].max() > 2.9


texts = st.sampled_from(["", "1", "grün", "\0", "\udce9"])
keys = st.recursive(st.integers(-9, 9) | texts, lambda inner: st.tuples(inner, inner), max_leaves=3)
values = st.recursive(
    st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)


@given(st.sampled_from(["mp", "mp.zst", "cbor", "pth"]), st.dictionaries(keys, values, max_size=3))
def test_an_object_reads_back_or_is_refused(field, value):
    assert round_trip_or_none(field, value) in (None, value)


def test_tuple_keys_and_numpy_values_read_back():
    assert round_trip("mp", {(1, (2, 3)): [4]}) == {(1, (2, 3)): [4]}
    assert round_trip("cbor", {"a": np.arange(2)}) == {"a": [0, 1]}
    assert plain(round_trip("ten", np.arange(3, dtype=">i4"))) == [[0, 1, 2]]
    loaded = round_trip("pth", {"a": [np.arange(3)[::-1]], np.int64(1): collections.OrderedDict(b=np.float32(2))})
    assert loaded["a"][0].equal(torch.tensor([2, 1, 0]))
    assert loaded[1] == {"b": 2.0}


CUTOUT = np.dstack([LABELS] * 4).astype(np.uint8)
REFUSED = {
    "alpha in jpg": ("jpg", CUTOUT, "transparency"),
    "alpha in bmp": ("bmp", CUTOUT, "transparency"),
    "a photo in gif": ("gif", picture(), "colours"),
    "a mask in jpg": ("mask.jpg", LABELS.astype(np.uint8), "use a png"),
    "bool in jpg": ("jpg", LABELS > 9, "use a png"),
    "16 bits in webp": ("webp", Image.new("I;16", (4, 4), 1000), "the value 1000"),
    "floats in webp": ("webp", Image.new("F", (4, 4), 0.5), "32-bit"),
    "float colour in tiff": ("tiff", np.full((4, 4, 3), 0.123, np.float32), "one channel"),
    "float64 in tiff": ("tiff", LABELS / 19, "float32"),
    "16-bit colour": ("png", CUTOUT.astype(np.uint16), "16-bit colour"),
    "a CHW array": ("png", np.zeros((3, 8, 8), np.uint8), "transpose"),
    "loud flac": ("flac", (1.5 * TONE, 8000), "would clip"),
    "loud opus": ("opus", (2 * TONE, 16000), "would clip"),
    "NaN": ("wav", (TONE * np.nan, 8000), "NaN"),
    "frames first": ("wav", (np.zeros((500, 2)), 8000), "transpose"),
    "int64 sound": ("wav", ([1, 2, 3], 8000), "no known scale"),
    "32 bits in flac": ("flac", (steps_of(32).astype(np.int32), 8000), "24 bits"),
    "no sound": ("flac", (TONE[:0], 8000), "empty"),
    "a rate that opus lacks": ("opus", (TONE, 44100), "44,100 Hz"),
    "a path for a sound": ("wav", "a.wav", "waveform"),
    "a path for an array": ("npy", "a.npy", "not text"),
    "a masked array": ("npy", np.ma.masked_equal(LABELS, 0), "its mask"),
    "numbers among text": ("npy", [1, "a"], "would change"),
    "a rounded integer": ("npy", [2**63 + 1, -1], "would change"),
    "many columns": ("npy", np.zeros(1, [(f"c{i}", "u1") for i in range(900)]), "named columns"),
    "a name that NumPy takes": ("npz", {"allow_pickle": [1]}, "rename"),
    "a name that ZIP cuts": ("npz", {"a\0b": [1]}, "rename"),
    "a scalar in ten": ("ten", np.float32(1), "dimensions"),
    "keys that collide": ("json.gz", {"a": {1: "x", "1": "y"}}, 'both be "1"'),
    "an id with an underscore": ("id", "12_34", "expected an integer"),
    "a lone surrogate": ("txt", "caf\udce9", "lone surrogate"),
    "an object in pth": ("pth", {"a": fractions.Fraction(1, 3)}, "pkl field"),
}


@pytest.mark.parametrize(("field", "value", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_value_that_would_not_read_back_is_refused(tmp_path, field, value, cause):
    with pytest.raises(SampleError, match=f'field "{field}".*{cause}'), sf.ShardWriter(tmp_path) as out:
        out.write({"__key__": "a", field: value})


@pytest.mark.parametrize("first", ["plain", "long " * 200], ids=["short", "long"])
def test_a_caption_loses_its_byte_order_mark(tmp_path, first):
    texts = [first, "\ufeffmarked", "in\ufeffside", "\ufeff"]
    numbered(tmp_path, 4, txt=lambda i: texts[i].encode(), **{"txt.gz": lambda i: texts[i]})
    (batch,) = sf.shards(tmp_path).decode().batch(4)
    assert batch["txt"] == batch["txt.gz"] == [first, "marked", "in\ufeffside", ""]


def test_a_zst_field_is_unpacked_for_decoders_and_handlers(tmp_path):
    frames = zstd.compress(b"[1, ") + zstd.compress(b"2]")
    numbered(tmp_path, 2, **{"json.zst": lambda i: [[1, 2], frames][i]})
    source = sf.shards(tmp_path)
    assert [sample["json.zst"] for sample in source.decode()] == [[1, 2], [1, 2]]
    assert [sample["json.zst"] for sample in source.decode(lambda *seen: seen)][1] == (".json", b"[1, 2]")


def test_cut_or_damaged_zstd_data_is_a_bad_sample(tmp_path):
    whole = encode("txt.zst", "some text")
    datas = [*(whole[:size] for size in range(len(whole))), whole + whole[:9], whole.replace(b"some", b"same"), whole]
    source = sf.shards(numbered(tmp_path, len(datas), **{"txt.zst": lambda i: datas[i]}))
    assert decoder_for("txt.zst").column(datas, [0] * len(datas), DEFAULT_LIMITS)[1].keys() == {*range(len(datas) - 1)}
    with pytest.raises(SampleError, match="cut short"):
        list(source.decode())
