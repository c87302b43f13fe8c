"""Which tensors of an item `Normalize` takes for images."""

import pytest
import torch

import shardflow as sf


def pixels(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def normalized(item, tensors, collated, **options):
    function = sf.image.Normalize(**options)._for_item(item, collated)
    return [function(tensor).is_floating_point() for tensor in tensors]


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("collated", [True, None])
def test_a_batch_of_masks_is_left_at_any_size(size, collated):
    batch = {"jpg": pixels(size, 3, 5, 5), "mask": pixels(size, 5, 5)}
    assert normalized(batch, batch.values(), collated) == [True, False]


def test_a_collated_batch_of_three_masks_is_left_with_no_warning(caplog):
    masks = pixels(3, 5, 5)
    assert normalized(masks, [masks], True) == [False]
    assert normalized((pixels(3, 3, 5, 5), masks), [masks], True) == [False]
    assert not caplog.text


@pytest.mark.parametrize(
    ("shapes", "collated"),
    [([(3, 5, 5)], False), ([(3, 3, 5, 5)], False), ([(3, 2, 3, 5, 5)], True), ([(3, 5, 5), (3, 6, 6)], None)],
)
def test_single_images_views_and_lists_are_normalized(shapes, collated, caplog):
    images = [pixels(*shape) for shape in shapes]
    assert all(normalized({"images": images, "cls": 1}, images, collated))
    assert not caplog.text


@pytest.mark.parametrize("batch", [(), (4,)])
def test_a_stack_of_three_masks_is_warned_of_until_the_images_are_named(batch, caplog):
    image, masks = pixels(*batch, 3, 5, 5), pixels(*batch, 3, 5, 5)
    for item, only in (({"jpg": image, "masks": masks}, "jpg"), ((masks, image), 1), ([(image, masks)], [0])):
        assert normalized(item, [image, masks], bool(batch), only=only) == [True, False]
    assert not caplog.text
    assert normalized({"jpg": image, "masks": masks}, [image], bool(batch)) == [True]
    assert "item['masks']" in caplog.text and "only=" in caplog.text


def test_a_name_that_matches_nothing_is_warned_of(caplog):
    image = pixels(3, 5, 5)
    assert normalized({"jpg": image}, [image], False, only="png") == [False]
    assert "no uint8 image" in caplog.text
