"""Cells that hold files: bytes, or the Hub's {"bytes": ..., "path": ...}, alone or in a list."""

import contextlib
import re
from typing import Any

from shardflow.fields import pillow
from shardflow.limits import DEFAULT_LIMITS
from shardflow.writer.recognition import names

_SOUNDS = {rb"RIFF....WAVE": "wav", rb"fLaC": "flac", rb"OggS": "ogg", rb"ID3": "mp3"}
_IMAGES = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}


def is_file(cell: Any) -> bool:
    if isinstance(cell, dict):
        return isinstance(cell.get("bytes"), bytes) or (cell.keys() == {"bytes", "path"} and bool(cell["path"]))
    return isinstance(cell, bytes)


def files_in(cell: Any) -> list[Any]:
    """Empty unless the cell is a file or a list of files."""
    items = cell if isinstance(cell, list) else [cell]
    return items if items and all(item is None or is_file(item) for item in items) and any(items) else []


def beside_files(cell: Any) -> Any:
    """What the cell holds apart from its files and their paths, such as an image's caption."""
    if isinstance(cell, list):
        rest = list(map(beside_files, cell))
        return rest if any(rest) else None
    return (
        {name: item for name, item in cell.items() if name not in ("bytes", "path")} if isinstance(cell, dict) else None
    )


def path_in(file: Any) -> str | None:
    """Of a file that is only named."""
    return file["path"] if isinstance(file, dict) and file["bytes"] is None else None


def _extension(file: Any) -> str:
    data = (file["bytes"] if isinstance(file, dict) else file) or b""
    with contextlib.suppress(Exception):  # whatever Pillow makes of bytes that are no image
        image_format = pillow.open_image(data, DEFAULT_LIMITS).format
        return _IMAGES.get(image_format, image_format.lower())
    for magic, extension in _SOUNDS.items():
        if re.match(magic, data, re.DOTALL):
            return extension
    stem, field = names.stem_and_field((isinstance(file, dict) and file.get("path")) or "")
    return field if stem and "/" not in field else "bin"


def field_part(column: str) -> str:
    return re.sub(r"[/\0.]", "_", column.lower())


def fields_for(examples: dict[str, Any]) -> dict[str, str]:
    """A field for each column, from one of its files. The only image is "jpg", and one of several "mask.png"."""
    extensions = {column: _extension(file) for column, file in examples.items()}
    known = [column for column, extension in extensions.items() if extension != "bin"]
    return {
        extension if known == [column] else f"{field_part(column)}.{extension}": column
        for column, extension in extensions.items()
    }


def numbered(field: str, number: int) -> str:
    """For an item of a list: "0.jpg", or "page.0.jpg"."""
    stem, dot, extension = field.rpartition(".")
    return f"{stem}{dot}{number}.{extension}"
