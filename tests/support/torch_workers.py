"""Errors that come from the workers of torch's DataLoader."""

import traceback

import pytest

import shardflow as sf


def check_first_batch_fails(loader, message):
    _check_fails(lambda: next(iter(loader)), message)


def check_pass_fails(loader, message):
    _check_fails(lambda: list(loader), message)


def _check_fails(read, message):
    """The traceback holds the workers in a cycle. If the garbage collector ends them, torch waits 5 s for each."""
    with pytest.raises(sf.ShardflowError, match=message) as caught:
        read()
    traceback.clear_frames(caught.tb)
    del caught
