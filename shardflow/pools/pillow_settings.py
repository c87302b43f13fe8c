"""Carrying Pillow's process-wide settings to a worker process, so that it decodes what a thread would."""

import importlib
import logging
import sys
from typing import Any

from shardflow.pools.channel import dumps

log = logging.getLogger("shardflow")

_SWITCHES = {
    "PIL.Image": ("MAX_IMAGE_PIXELS",),
    "PIL.ImageFile": ("LOAD_TRUNCATED_IMAGES",),
    "PIL.PngImagePlugin": ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
    "PIL.GifImagePlugin": ("LOADING_STRATEGY",),
    "PIL.BmpImagePlugin": ("USE_RAW_ALPHA",),
    "PIL.TiffImagePlugin": ("READ_LIBTIFF", "WRITE_LIBTIFF"),
}
_CODE_REGISTRIES = ("OPEN", "SAVE", "SAVE_ALL", "DECODERS", "ENCODERS")
_NAME_REGISTRIES = ("EXTENSION", "MIME")


def _is_foreign(entry: Any) -> bool:
    """Whether a registry's entry, which is a callable or a tuple of them, is not Pillow's own."""
    parts = entry if isinstance(entry, tuple) else (entry,)
    return any(part and not str(getattr(part, "__module__", "")).startswith("PIL.") for part in parts)


def _sendable(registry: dict[str, Any]) -> dict[str, Any]:
    """A plugin that cannot be pickled must not stop workers, which may never need it."""
    entries = {}
    for name, entry in registry.items():
        try:
            dumps(entry)
        except Exception as error:  # whatever the plugin's own pickling raises
            log.warning("Pillow's plugin for %s cannot be sent to worker processes (%s), so they lack it", name, error)
        else:
            entries[name] = entry
    return entries


class PillowSettings:
    """The switches and registered plugins of the process that makes it. `apply` sets them in another."""

    def __init__(self) -> None:
        self._switches = [
            (module, name, getattr(sys.modules[module], name))
            for module, names in _SWITCHES.items()
            for name in names
            if hasattr(sys.modules.get(module), name)
        ]
        self._registries: dict[str, dict[str, Any]] = {}
        self._formats: list[str] = []
        image = sys.modules.get("PIL.Image")
        if image and any(_is_foreign(entry) for name in _CODE_REGISTRIES for entry in getattr(image, name).values()):
            # Pillow's own entries go too. Unpickling imports their modules, which then cannot replace a plugin later.
            self._registries = {name: _sendable(getattr(image, name)) for name in _CODE_REGISTRIES + _NAME_REGISTRIES}
            self._formats = [name for name in image.ID if name in self._registries["OPEN"]]

    def apply(self) -> None:
        for module, name, value in self._switches:
            setattr(importlib.import_module(module), name, value)
        if self._registries:
            from PIL import Image

            for name, entries in self._registries.items():
                getattr(Image, name).update(entries)
            Image.ID[:] = dict.fromkeys(self._formats + Image.ID)  # the order in which formats are tried
