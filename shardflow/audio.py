"""The audio decoder for `Pipeline.decode`."""

from shardflow.fields.audio import Decode

__all__ = ["Decode"]
