"""The part of a write that workers do: from a source's items to packed samples."""

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from shardflow.archive.pack import Packed
from shardflow.errors import SampleError, annotate
from shardflow.fields import base, pillow
from shardflow.fields.encode import encode
from shardflow.limits import Limits
from shardflow.pools.threads import Report
from shardflow.writer.encoding import pack_sample
from shardflow.writer.sources.base import Item, Skip


@dataclass
class Prepare:
    load: Callable[[Any], Any] | None
    fn: Callable[[Any], Any] | None
    max_side: int | None
    quality: int
    skip_errors: bool
    limits: Limits

    def __call__(self, items: list[Item], report: Report) -> list[list[Packed | Skip]]:
        return [self._outputs(*item) for item in items]

    def _outputs(self, number: int, payload: Any) -> list[Packed | Skip]:
        if isinstance(payload, Skip):
            return [payload]
        name = f"item {number}"
        try:
            value = self.load(payload) if self.load else payload
            key = value.get("__key__") if isinstance(value, Mapping) else None
            name, key = (name, f"{number:09d}") if key is None else (str(key), key)
            samples = self._apply(value, name)
            keys = [key] if len(samples) == 1 else [f"{key}_{i}" for i in range(len(samples))]
            packed: list[Packed | Skip] = [self._pack(sample, key) for sample, key in zip(samples, keys)]
            return packed or [Skip(name, "fn returned nothing")]
        except SampleError as error:
            if not self.skip_errors:
                raise SampleError(
                    f'{error}. With --errors skip (errors="skip") such samples are listed and left out'
                ) from None
            return [Skip(name, str(error))]

    def _apply(self, value: Any, name: str) -> list[Any]:
        if not self.fn:
            return [value]
        try:
            result = self.fn(value)
            return [] if result is None else list(result) if isinstance(result, (list, Iterator)) else [result]
        except Exception as error:
            annotate(error, f'in fn, for "{name}"')
            raise

    def _pack(self, sample: Any, key: Any) -> Packed:
        if not isinstance(sample, Mapping):
            raise TypeError(f"samples must be dicts of fields, not {type(sample).__name__}; pass an fn that makes one")
        sample = {"__key__": key, **sample}
        for field in sample if self.max_side else ():
            if isinstance(field, str) and base.extension(field) in base.IMAGE:
                try:
                    sample[field] = self._shrink(encode(field, sample[field]), base.IMAGE[base.extension(field)])
                except Exception as error:
                    raise SampleError(f'sample "{sample["__key__"]}", field "{field}": {base.cause(error)}') from None
        return pack_sample(sample)

    def _shrink(self, data: bytes, image_format: str) -> bytes:
        """An image that is small enough keeps its bytes. A larger one keeps its EXIF, so that it reads the same way."""
        assert self.max_side
        source = pillow.open_image(data, self.limits)
        if max(source.size) <= self.max_side:
            source.load()
            return data
        options = {name: source.info[name] for name in ("exif", "icc_profile") if source.info.get(name)}
        size = tuple(max(1, round(side * self.max_side / max(source.size))) for side in source.size)
        source.draft(None, (2 * size[0], 2 * size[1]))
        if source.mode.startswith("I;16") and image_format != "JPEG":
            image = Image.fromarray(
                np.asarray(source.convert("F").resize(size, Image.Resampling.BILINEAR)).astype(np.uint16)
            )
        else:
            image = source if image_format != "JPEG" or source.mode == "L" else pillow.to_8_bits(source, "RGB")
            image = image.resize(size, Image.Resampling.LANCZOS)  # Pillow keeps a palette's values by itself
        if source.mode == "CMYK":
            options.pop("icc_profile", None)
        buffer = io.BytesIO()
        image.save(buffer, image_format, **options, **({} if image_format == "TIFF" else {"quality": self.quality}))
        return buffer.getvalue()
