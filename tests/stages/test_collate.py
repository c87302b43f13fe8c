"""A value that fits no batch is reported with its sample's key."""

from decimal import Decimal

import numpy as np
import pytest

import shardflow as sf
from tests.support.data import numbered


@pytest.mark.parametrize("collate", [None, sf.pad_collate()])
@pytest.mark.parametrize("values", [(1, 2**70), (1, 2**63), (0.5, -(2**70)), (1, Decimal(2)), ([1], [2**70])])
def test_a_number_that_fits_no_tensor(tmp_path, values, collate):
    pipe = sf.shards(numbered(tmp_path, 2)).map(lambda sample: {"n": values[int(sample["cls"])]})
    with pytest.raises(sf.ShardflowError, match=r"""sample "000001".*sample\['n'\]"""):
        list(pipe.batch(2, collate=collate))


def test_images_of_8_and_16_bits(tmp_path):
    numbered(tmp_path, 2, png=lambda i: np.zeros((4, 4), (np.uint8, np.uint16)[i]))
    with pytest.raises(sf.ShardflowError, match=r'"000000" and "000001".*uint8 and torch\.uint16.*png'):
        list(sf.shards(tmp_path).decode().batch(2))


def test_a_sample_that_is_nested_too_deeply(tmp_path):
    numbered(tmp_path, 2, json=lambda i: b"[" * 900 + b"]" * 900)
    with pytest.raises(sf.ShardflowError, match=r'"000000" is nested too deeply'):
        list(sf.shards(tmp_path).decode().map(lambda sample: sample["json"][0]).batch(2))
