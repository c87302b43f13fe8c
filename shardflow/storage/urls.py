"""Naming things in storage. A "URL" here is an absolute local path, a real URL or a `pipe:` command."""

import os
import re
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# Before the "@" of an Azure URL stands its container, and no login.
_LOGIN = re.compile(r"(?<=://)(?<!\baz://)(?<!\babfs://)(?<!\babfss://)[^/\s]*@")
_UNESCAPED_LOGIN = re.compile(r"(?<=://)[^/:@\[]*:(?!\d+(?:[/?#]|$))[^@]*@")  # with a / ? or # in its password
_SECRETS_IN_TEXT = [
    (_LOGIN, ""),
    (re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*"), r"\1"),
    (re.compile(r"(?i)\b(bearer|basic) +[^\s'\"]+"), r"\1 ***"),
    (re.compile(r"(?i)((?:token|secret|password|api.?key|access.?key)[\w-]*(?:=|: ?| ))[^\s'\"]+"), r"\1***"),
    (re.compile(r"( (?:-u|--user)[ =]?)\S+:\S+"), r"\1***"),
]


def scheme(url: str) -> str:
    if url.startswith("pipe:"):
        return "pipe"
    match = _SCHEME.match(url)
    return match[1].lower() if match else "file"


def is_http(url: str) -> bool:
    return scheme(url) in ("http", "https")


def root(url: str) -> str:
    """The scheme and the host or bucket."""
    return "/".join(url.split("/", 3)[:3])


def normalize(source: str | os.PathLike[str]) -> str:
    url = os.fspath(source)
    if not url:
        raise ValueError("the path is empty")
    if scheme(url) == "file":
        return os.path.abspath(os.path.expanduser(re.sub(r"^file:(//|(?=/))", "", url)))
    return url


def split_query(url: str) -> tuple[str, str]:
    """Only HTTP has queries; elsewhere "?" is part of a name or a glob."""
    path, mark, query = url.partition("?") if "?" in url and is_http(url) else (url, "", "")
    return path, mark + query


def scrub(text: str) -> str:
    """Free text (a command, a library's message) without the secrets that can be recognized in it."""
    for pattern, replacement in _SECRETS_IN_TEXT:
        text = pattern.sub(replacement, text)
    return text


def redact(url: str) -> str:
    """The form of a URL that may be shown or kept."""
    if url.startswith("pipe:"):
        return scrub(url)
    if "@" not in url:
        return split_query(url)[0]
    if is_http(url):
        url = _UNESCAPED_LOGIN.sub("", url)
    return _LOGIN.sub("", split_query(url)[0])


def same_folder(a: str, b: str) -> bool:
    return os.path.realpath(a) == os.path.realpath(b) if scheme(a) == "file" else a.rstrip("/") == b.rstrip("/")


def split(url: str) -> tuple[str, str]:
    """The folder and the name. The folder keeps the query, which may be a token for all that is in it."""
    path, query = split_query(url)
    folder, _, name = path.rpartition("/")
    return (folder or "/") + query, unquote(name) if is_http(url) else name


def join(folder: str, name: str) -> str:
    path, query = split_query(folder)
    return f"{path.rstrip('/')}/{quote(name) if is_http(folder) else name}{query}"
