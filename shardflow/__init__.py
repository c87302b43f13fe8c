"""Feed PyTorch training from plain WebDataset TAR shards."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    import shardflow.audio as audio
    import shardflow.compat as compat
    import shardflow.hf as hf  # noqa: F401
    import shardflow.image as image
    import shardflow.video as video
    from shardflow.annotating.annotate import annotate
    from shardflow.constructors import from_dataset, mix, shards, tokens
    from shardflow.derived.attach import attach
    from shardflow.derived.select import select
    from shardflow.errors import ShardflowError
    from shardflow.limits import Limits
    from shardflow.loader import Loader
    from shardflow.pipeline import Pipeline
    from shardflow.samples import Samples
    from shardflow.stages.collate import pad_collate
    from shardflow.stages.packed_collate import packed_collate
    from shardflow.writer.convert import write
    from shardflow.writer.shard_writer import ShardWriter
    from shardflow.writer.tokens.tokenize import tokenize

__all__ = [
    "Limits",
    "Loader",
    "Pipeline",
    "Samples",
    "ShardWriter",
    "ShardflowError",
    "annotate",
    "attach",
    "audio",
    "compat",
    "from_dataset",
    "image",
    "mix",
    "packed_collate",
    "pad_collate",
    "select",
    "shards",
    "tokenize",
    "tokens",
    "video",
    "write",
]

# Loaded on first use, so that the CLI and the writer start without torch.
_HOMES = {
    "Limits": "limits",
    "Loader": "loader",
    "Pipeline": "pipeline",
    "Samples": "samples",
    "ShardWriter": "writer.shard_writer",
    "ShardflowError": "errors",
    "annotate": "annotating.annotate",
    "attach": "derived.attach",
    "from_dataset": "constructors",
    "mix": "constructors",
    "packed_collate": "stages.packed_collate",
    "pad_collate": "stages.collate",
    "select": "derived.select",
    "shards": "constructors",
    "tokenize": "writer.tokens.tokenize",
    "tokens": "constructors",
    "write": "writer.convert",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"shardflow.{_HOMES[name]}"), name)
    if name in __all__ or name == "hf":  # it needs an extra, and so is not part of `import *`
        return importlib.import_module(f"shardflow.{name}")
    raise AttributeError(f"module 'shardflow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
