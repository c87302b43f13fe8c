"""The user's own pipeline, which `bench` and `locate` are given as module:name."""

import importlib
import os
import re
import sys
from typing import Any

from shardflow.errors import ShardflowError
from shardflow.loader import Loader
from shardflow.pipeline import Pipeline


def names_python(source: str) -> bool:
    return (
        bool(re.fullmatch(r"[\w.]+:[\w.]+", source)) and not source.startswith("pipe:") and not os.path.exists(source)
    )


def import_loader(source: str, options: dict[str, Any]) -> Loader:
    module, name = source.split(":")
    sys.path.insert(0, os.getcwd())
    try:
        found: Any = importlib.import_module(module.removesuffix(".py"))
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError) as error:
        raise ShardflowError(f"{source}: {error}") from None
    found = found() if callable(found) else found
    if isinstance(found, Pipeline):
        return Loader(found, **options)
    if not isinstance(found, Loader):
        raise ShardflowError(f"{source}: give a Pipeline, a Loader, or a function that makes one")
    if options:
        flags = " or ".join(f"--{name}" for name in options)
        raise ShardflowError(f"{source}: a Loader has its own settings, so give it without {flags}")
    return found
