"""The video decoder for `Pipeline.decode`."""

from shardflow.fields.video import Clip

__all__ = ["Clip"]
