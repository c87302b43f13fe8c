"""What a file's name says of it."""

import functools
import re

from shardflow.catalog import manifest, patterns
from shardflow.fields import base

TABLES = ("parquet", "csv", "tsv", "jsonl")
JSON = "json"  # the kind of a file that may hold rows, or one document
FOREIGN = "foreign"  # the kind of a file that holds many samples, in a format that has no reader here

_FORMATS = {
    **{name: name for name in (*TABLES, "lmdb", "hdf5")},
    "ndjson": "jsonl",
    "pq": "parquet",
    "h5": "hdf5",
    "hdf": "hdf5",
    "mdb": "lmdb",
    "tab": "tsv",
}
_FOREIGN = {"zip", "7z", "rar", "arrow", "feather", "avro", "orc", "tfrecord", "tfrecords", "rec", "mds", "beton"}
_FOREIGN |= {"sqlite", "sqlite3", "duckdb", "xlsx", "xls", "warc", "wet", "lance"}
_COMPRESSION = re.compile(r"\.(gz|bz2|xz|zstd?)$")
_PIECE = re.compile(r"(-\d+-of-\d+|(?<=\.tar)\.\w+|(?<=\.tar\.gz)\.\w+)$")  # as in "a.tfrecord-00000-of-00004"

_SYSTEM = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "__pycache__", "$recycle.bin", "#recycle", "@recycle"}
_SYSTEM |= {"system volume information", "lost+found", "@recently-snapshot", "#snapshot"}
_PAPERWORK = re.compile(
    r"(read_?me|licen[cs]e|copying|citation|changelog|notice|authors|datasheet|(md5|sha\d+|check)sums?)([._-].*)?"
    r"|(dataset_(infos?|dict)|dataset-metadata|croissant|state)\.json|.*\.(md5|sha\d+|crc|bib|cff)"
)
_NUMBERED = re.compile(r"^[a-z_-]+\d+\.(?!\d|md5|sha|crc)")  # "notice_7.txt", but not "license-2.0.txt"
SIDECARS = {"log", "out", "err", "idx", "index"}  # a job or a reader leaves one for each file
_TOOLING = {"md", "rst", "html", "pdf", "yaml", "yml", "toml", "ini", "py", "sh", "ipynb", *SIDECARS}
_MEDIA = {
    **dict.fromkeys((*base.IMAGE, "heic", "heif", "exr", "dng", "jxl", "dcm"), "image"),
    **dict.fromkeys((*base.AUDIO, "m4a", "aac", "aif", "aiff", "au", "sph", "wma", "mid", "midi"), "audio"),
    **dict.fromkeys(("mp4", "avi", "mkv", "mov", "webm", "mpg", "mpeg", "flv"), "video"),
    **dict.fromkeys(("npy", "npz", "pt", "pth", "nii", "ply", "pcd", "flo", "pfm"), "array"),
}


def extension_of(name: str) -> str:
    """Of a file or a field, without that of a compression."""
    return _COMPRESSION.sub("", name.lower()).rpartition(".")[2]


def format_by_name(name: str) -> str | None:
    if patterns.is_tar_name(name) or name == manifest.NAME:
        return "tar"
    return _FORMATS.get(extension_of(name)) if "." in name else None


def container_kind(name: str) -> str | None:
    """The format, JSON or FOREIGN, for a file that may hold many samples."""
    if "." not in name:
        return None
    if kind := format_by_name(name):
        return kind
    if extension_of(name) == "json":
        return JSON
    return FOREIGN if extension_of(_PIECE.sub("", name)) in (*_FOREIGN, "tar") else None


@functools.lru_cache(maxsize=4096)
def media_kind(field: str) -> str | None:
    """Image, audio, video or array."""
    return _MEDIA.get(extension_of(field))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM


def is_paperwork(name: str) -> bool:
    """Whether the file is about a data set, as a README is."""
    name = name.lower()
    if not _PAPERWORK.fullmatch(name) or media_kind(name) or _NUMBERED.search(name):
        return False
    return not format_by_name(name) or "sums." in name


def is_tooling(name: str) -> bool:
    """Whether the file is of a kind that is shipped with data, though a corpus may also consist of it."""
    return extension_of(name) in _TOOLING


def stem_and_field(name: str) -> tuple[str, str]:
    stem, _, field = name.rpartition(".")
    field = field.lower()
    if field in base.COMPRESSED and "." in stem:
        stem, _, inner = stem.rpartition(".")
        return stem, f"{inner.lower()}.{field}"
    return stem, "jpg" if field == "jpeg" else field


def shape(text: str) -> str:
    """The same for texts that differ only in their numbers."""
    return re.sub(r"\d+", "0", text)


def some(names: list[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")
