"""Which backend serves a URL. Sources that would make the same one share it, with its connections and its pace."""

import os
import threading
import weakref
from typing import Any

import fsspec

from shardflow.errors import StorageError
from shardflow.storage import urls
from shardflow.storage.backend import Backend, describe
from shardflow.storage.services.local import Local
from shardflow.storage.services.pipe import Pipe

# Schemes that name the same service.
_FAMILIES = [("file",), ("pipe",), ("s3", "s3a"), ("http", "https"), ("gs", "gcs"), ("az", "abfs", "abfss"), ("hf",)]
_FAMILY_OF = {scheme: family for family in _FAMILIES for scheme in family}
_EXTRAS = {"gs": "gcs", "az": "azure", "hf": "hub"}
_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}


def options_for(options: dict[str, Any], url: str) -> dict[str, Any]:
    """As in fsspec, options under a scheme's name, such as {"s3": {...}}, are for that scheme alone."""
    scheme = urls.scheme(url)
    common = {name: value for name, value in options.items() if name != scheme and name not in _FAMILY_OF}
    names = (scheme, *_FAMILY_OF.get(scheme, ()))
    return common | next((options[name] for name in names if name in options), {})


def service(url: str) -> str:
    """The part of a URL that decides its backend. Other file systems may take options from the host."""
    family = _FAMILY_OF.get(urls.scheme(url), ("",))[0]
    return family if family and family != "az" else urls.root(url)


def _copy(value: Any) -> Any:
    """Of the dicts and lists alone, so that a later change to them is seen."""
    if isinstance(value, dict):
        return {name: _copy(each) for name, each in value.items()}
    return list(map(_copy, value)) if isinstance(value, list) else value


def _stamp(path: str) -> int | None:
    try:
        return os.stat(os.path.expanduser(path)).st_mtime_ns
    except OSError:
        return None


def _surroundings() -> list[Any]:
    """What a client reads when it is made, beside its options."""
    stamps = [_stamp(os.environ.get(variable, default)) for variable, default in _AWS_FILES.items()]
    return [dict(os.environ), _copy(fsspec.config.conf), stamps]


class _Table:
    """One process's backends, for as long as a source uses them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.recipes: weakref.WeakKeyDictionary[Backend, list[Any]] = weakref.WeakKeyDictionary()


_tables: dict[int, _Table] = {}


def backend_for(url: str, options: dict[str, Any], stall: float) -> Backend:
    scheme = urls.scheme(url)
    if scheme in ("file", "pipe"):
        return Local() if scheme == "file" else Pipe()
    recipe = [service(url), _copy(options), stall, *_surroundings()]
    table = _tables.setdefault(os.getpid(), _Table())
    with table.lock:
        backend = next((each for each, made_by in list(table.recipes.items()) if made_by == recipe), None)
        if not backend:
            backend = _connect(url, options, stall)
            table.recipes[backend] = recipe
    return backend


def _packages_behind(scheme: str) -> set[str]:
    """Those of the file system that fsspec has for it, which the user may have replaced."""
    try:
        return {each.__module__.partition(".")[0] for each in fsspec.get_filesystem_class(scheme).__mro__}
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(_FAMILY_OF.get(scheme, ("",))[0])
        advice = f"; install shardflow with its [{extra}] extra" if extra else ""
        raise StorageError(describe(error) + advice) from None


def _connect(url: str, options: dict[str, Any], stall: float) -> Backend:
    """The clients are slow to import, and local work needs none of them."""
    if service(url) == "s3":
        from shardflow.storage.services.s3 import S3

        return S3(options, stall)
    if service(url) == "http":
        from shardflow.storage.services import web

        return web.connect(options, stall)
    packages = _packages_behind(urls.scheme(url))
    if "gcsfs" in packages:
        from shardflow.storage.services.gcs import Gcs

        return Gcs(url, options, stall)
    if "adlfs" in packages:
        from shardflow.storage.services.azure import Azure

        return Azure(url, options, stall)
    if "huggingface_hub" in packages:
        from shardflow.storage.services.hub import Hub

        return Hub(url, options, stall)
    from shardflow.storage.services.generic import Generic

    return Generic(url, options)
