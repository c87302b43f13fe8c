"""Training with Hugging Face's transformers."""

from shardflow.fields.base import extra

extra("transformers", "hf", "shardflow.hf")
extra("accelerate", "hf", "shardflow.hf")

from shardflow.hf.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
