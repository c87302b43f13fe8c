"""Sizes for images of like shape, so that a batch needs little cropping."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardflow.archive.grouping import find_field
from shardflow.fields.base import uniform
from shardflow.fields.crops import Background, CenterCrop, check_size
from shardflow.fields.images import ImageDecoder
from shardflow.fields.resampling import Box, Cut
from shardflow.limits import Limits, one_of

BUCKET = "__bucket__"  # a sample's field with the number of its size


class _Cover(CenterCrop):
    """Scales an image until it just covers the size, and then cuts off what is over."""

    def __init__(self, size: tuple[int, int], is_random: bool, flip: bool, **options: Any) -> None:
        super().__init__(size, **options)
        self.is_random = is_random
        self.flip = flip
        self.draws = is_random or flip

    def _choose(self, width: int, height: int, seed: int) -> tuple[Box, bool]:
        (left, top, right, bottom), _ = super()._choose(width, height, seed)
        draws = uniform(seed)
        flip = next(draws) < 0.5 and self.flip
        if not self.is_random:
            return (left, top, right, bottom), flip
        across = right - left
        down = bottom - top
        left = next(draws) * max(0, width - across)
        top = next(draws) * max(0, height - down)
        return (left, top, min(width, left + across), min(height, top + down)), flip


class AspectBuckets(ImageDecoder):
    """Batches of images of like shape, each at one of `sizes`, which are (height, width). It is a key and a decoder:

        pipe.bucket(key=buckets, size=32).decode(jpg=buckets)

    An image goes to the size with the nearest aspect ratio. That is read from the header of `field`, or else
    `dimensions(sample)` gives its width and height. It is scaled to cover the size, and `crop` keeps the "center" or
    a "random" part. The other options are those of `RandomResizedCrop`.
    """

    def __init__(
        self,
        sizes: Sequence[Sequence[int]],
        *,
        field: str = "jpg;jpeg;png;webp",
        dimensions: Callable[[Any], Sequence[float]] | None = None,
        crop: str = "center",
        flip: bool = False,
        interpolation: str = "bilinear",
        background: Background = None,
        exif: bool = False,
    ) -> None:
        super().__init__("RGB", background, exif)
        self.sizes = list(map(check_size, sizes))
        if len({width / height for height, width in self.sizes}) < max(1, len(self.sizes)):
            raise ValueError(f"sizes needs at least one (height, width), and no two of one aspect ratio; got {sizes}")
        is_random = one_of(crop, "crop", ("center", "random")) == "random"
        options = {"interpolation": interpolation, "background": background, "exif": exif}
        self.crops = [_Cover(size, is_random, one_of(flip, "flip", (False, True)), **options) for size in self.sizes]
        self.field = field
        self.dimensions = dimensions
        self.draws = is_random or flip

    def _nearest(self, width: float, height: float) -> int:
        if not (width > 0 and height > 0):
            raise ValueError(f"an image's width and height must be above 0, not {width} and {height}")
        ratios = [width * down / (height * across) for down, across in self.sizes]
        return min(range(len(ratios)), key=lambda number: max(ratios[number], 1 / ratios[number]))

    def is_shaped_like(self, other: "AspectBuckets") -> bool:
        return [self._nearest(width, height) for height, width in other.sizes] == list(range(len(self.sizes)))

    def number_for(self, sample: Mapping[str, Any], limits: Limits) -> int:
        """A sample with no sound header gets the first size, and is found to be bad when it is decoded."""
        if self.dimensions:
            return self._nearest(*map(float, self.dimensions(sample)))
        field = find_field(self.field, sample)
        if field is None:
            raise ValueError(f'it has no field "{self.field}"; name its image with AspectBuckets(field=...)')
        if not isinstance(sample[field], bytes):
            raise TypeError(f'the field "{field}" is decoded already; put decode after bucket')
        with contextlib.suppress(Exception):
            return self._nearest(*self.measure(sample[field], limits))
        return 0

    def cuts(self, width: int, height: int, seed: int) -> list[Cut]:
        return self.crops[self._nearest(width, height)].cuts(width, height, seed)

    def one(self, data: bytes, seed: int, limits: Limits) -> Any:
        """Where `bucket` has chosen no size, the header does."""
        return self.crops[self._nearest(*self.measure(data, limits))].one(data, seed, limits)
