"""`max_side`: shrinking a sample's images. Pictures are blended, masks keep their values, and the rest is refused."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from shardflow.errors import SampleError, ShardflowError
from shardflow.fields import base, headers, masks, pillow, saving
from shardflow.fields.compressed import compress, decompress, inner_field
from shardflow.fields.decode import decoder_for
from shardflow.fields.encode import encode
from shardflow.limits import Limits

Size = tuple[int, int]  # width and height

_FIX = "shrink it yourself in fn, or write without --max-side (max_side)"


@dataclass(frozen=True)
class _Origin:
    """The kind of file that an image came in, whatever its field is named."""

    format: str
    is_lossless: bool

    @staticmethod
    def of(source: Any, data: bytes) -> "_Origin":
        image_format = "JPEG" if source.format == "MPO" else source.format
        if image_format == "WEBP":
            return _Origin(image_format, headers.is_lossless_webp(data))
        return _Origin(image_format, image_format not in saving.LOSSY and not saving.is_jpeg_tiff(source))


@dataclass
class Shrinker:
    """Brings the images of a sample down to `max_side`, and with them the arrays that are their masks."""

    max_side: int
    quality: int
    limits: Limits

    def shrink_sample(self, sample: dict[str, Any]) -> None:
        """Replaces the sample's images with their bytes. One that is small enough keeps the bytes it has."""
        extensions = {field: base.inner_extension(field) for field in sample if isinstance(field, str)}
        large_sizes = set()
        images = [field for field, extension in extensions.items() if extension in base.IMAGE]
        for field in images:
            with _naming(sample, field):
                sample[field], size = self._image_field(field, encode(field, sample[field]), len(images) == 1)
            if max(size) > self.max_side:
                large_sizes.add(size)
        for field in (field for field, extension in extensions.items() if extension == "npy" and large_sizes):
            with _naming(sample, field):
                sample[field] = self._array_field(field, encode(field, sample[field]), large_sizes)

    def _smaller(self, size: Size) -> Size:
        width, height = (max(1, round(side * self.max_side / max(size))) for side in size)
        return width, height

    def _image_field(self, field: str, data: bytes, is_alone: bool) -> tuple[bytes, Size]:
        """The bytes to store, and the size that the image had."""
        if base.extension(field) in base.COMPRESSED:
            shrunk, size = self._image_field(inner_field(field), decompress(field, data, self.limits), is_alone)
            return (compress(field, shrunk) if max(size) > self.max_side else data), size
        source = pillow.open_image(data, self.limits)
        if max(source.size) <= self.max_side:
            source.load()
            return data, source.size
        # Opened anew, since the look may move through the pages or load the pixels.
        if part := headers.unread_part(pillow.open_image(data, self.limits), data):
            raise ValueError(f"it has {part}, which shrinking would lose; {_FIX}")
        options = _metadata(source)
        image = pillow.orient(source, exif=False)
        size = image.size
        origin = _Origin.of(source, data)
        return self._shrunk(field, image, origin, options, _is_mask(field, image, origin, is_alone)), size

    def _shrunk(self, field: str, image: Any, origin: _Origin, options: dict[str, Any], is_mask: bool) -> bytes:
        size = self._smaller(image.size)
        field_format = base.IMAGE[base.extension(field)]
        if is_mask:
            small = _picked(image, size)
            may_blur = False
        else:
            may_blur = _may_blur(image, origin, field_format)
            small = _blended(image, size, for_jpeg=may_blur and field_format == "JPEG")
        if image.mode == "CMYK":
            options.pop("icc_profile", None)
        quality = {"quality": self.quality} if field_format in saving.LOSSY else {}
        if may_blur and (data := saving.save(small, field_format, options | quality)):
            return data
        # Readers go by an image's content, so another format stands in where the field's own would lose something.
        for image_format in dict.fromkeys((field_format, origin.format, "PNG", "TIFF")):
            if image_format in ("JPEG", "AVIF"):
                continue
            # A flat WebP may survive lossy coding by chance, and should still come out as the lossless kind.
            lossless = saving.EXACT_OPTIONS["WEBP"] if image_format == "WEBP" else {}
            if data := saving.save_exactly(small, image_format, options | lossless, is_mask):
                return data
        raise ValueError(f"no format holds a smaller image of mode {image.mode} exactly; {_FIX}")

    def _array_field(self, field: str, data: bytes, large_sizes: set[Size]) -> bytes:
        """An array with a value for each pixel of a shrunk image would no longer line up with it."""
        decoder = decoder_for(field)
        assert decoder
        try:
            array = decoder.one(data, 0, self.limits)
        except Exception:  # no plain array, and so no mask; its bytes are the reader's to judge
            return data
        for axis in range(array.ndim - 1):
            height, width = array.shape[axis : axis + 2]
            if (width, height) not in large_sizes:
                continue
            if not masks.names_a_mask(field):
                raise ValueError(
                    "the array has the size of an image that is shrunk, and would no longer fit it; "
                    f'name it as a mask, such as "mask.npy", or {_FIX}'
                )
            new_width, new_height = self._smaller((width, height))
            rows = array.take(_nearest(height, new_height), axis)
            return encode(field, rows.take(_nearest(width, new_width), axis + 1))
        return data


@contextlib.contextmanager
def _naming(sample: dict[str, Any], field: str) -> Iterator[None]:
    """Makes a bad sample of whatever goes wrong with this field."""
    try:
        yield
    except ShardflowError:
        raise
    except Exception as error:
        cause = str(error)
        if not isinstance(error, (ValueError, TypeError)):
            cause = (
                f"the image is damaged, or of a kind that cannot be read, as with over 4 bands; replace it, or {_FIX}"
            )
        raise SampleError(f'sample "{sample["__key__"]}", field "{field}": {cause}') from None


def _metadata(source: Any) -> dict[str, Any]:
    """The options that save an image's EXIF and colour profile, so that it reads the same way."""
    options = {name: source.info[name] for name in ("exif", "icc_profile") if source.info.get(name)}
    if source.format == "TIFF" and pillow.is_rotated(source):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = source.getexif()[ExifTags.Base.Orientation]
        options["exif"] = exif.tobytes()
    return options


def _is_mask(field: str, image: Any, origin: _Origin, is_alone: bool) -> bool:
    """Whether the smaller image may have only values that this one has."""
    if masks.names_a_mask(field) or image.mode in ("I", "F"):
        return True
    if not origin.is_lossless:
        return False
    has_colour_key = "transparency" in image.info and image.mode != "P"
    if has_colour_key and (pillow.is_deep(image) or saving.is_transparent(image)):
        return True  # one value stands for "transparent", and a blend with it would show
    if pillow.is_deep(image) and not masks.is_continuous(image):
        return True
    if is_alone and image.mode in ("RGB", "RGBA") and masks.has_many_colours(image):
        return False  # a drawing or a screenshot, with no other image to be the mask of
    return masks.looks_like_labels(image)


def _may_blur(image: Any, origin: _Origin, field_format: str) -> bool:
    """Whether a picture can be stored in the field's format with no other loss than `quality` allows."""
    if field_format == "TIFF":
        return saving.is_jpeg_tiff(image)
    if field_format not in saving.LOSSY or pillow.is_deep(image):
        return False
    if field_format == "JPEG":
        return not saving.is_transparent(image)
    return not (field_format == origin.format == "WEBP" and origin.is_lossless)


def _blended(image: Any, size: Size, for_jpeg: bool) -> Any:
    if pillow.is_deep(image):
        floats = image.convert("F").resize(size, Image.Resampling.BILINEAR)  # which cannot overshoot
        return Image.fromarray(np.asarray(floats).astype(np.uint16))
    image.draft(None, (2 * size[0], 2 * size[1]))
    if for_jpeg and image.mode != "L":
        image = pillow.to_8_bits(image, "RGB")
    return image.resize(size, Image.Resampling.LANCZOS)  # Pillow keeps a palette's values by itself


def _picked(image: Any, size: Size) -> Any:
    if not image.mode.startswith("I;16"):
        return image.resize(size, Image.Resampling.NEAREST)
    # In 16 bits Pillow breaks a tie between two pixels differently, and the masks of a sample must agree.
    pixels = np.asarray(image)[np.ix_(_nearest(image.height, size[1]), _nearest(image.width, size[0]))]
    small = Image.fromarray(pixels.astype(np.uint16))
    small.info.update(image.info)
    return small


def _nearest(length: int, new_length: int) -> np.ndarray:
    """The places along one side that Pillow takes for a mask, so that arrays and images agree."""
    places = Image.fromarray(np.arange(length, dtype=np.int32)[None])
    return np.asarray(places.resize((new_length, 1), Image.Resampling.NEAREST))[0]
