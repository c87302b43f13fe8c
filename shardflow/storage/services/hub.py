"""The Hugging Face Hub. huggingface_hub gives the endpoint and the token, lists and writes; reads are direct."""

import contextlib
import copy
import hashlib
import re
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from shardflow.errors import NotFound, StorageError
from shardflow.storage import urls
from shardflow.storage.backend import Backend, Body, File, Retry, describe
from shardflow.storage.services.generic import Generic, refusal_behind
from shardflow.storage.transport.addresses import Proxies
from shardflow.storage.transport.answers import Answer, Refusal, open_range, sort_refusal
from shardflow.storage.transport.connections import Connections, Untrusted
from shardflow.storage.transport.redirects import Redirects
from shardflow.storage.waiting import Watch

_GATED = "accept the repository's terms on its page, and then set HF_TOKEN or run `hf auth login`"


def _pointer_id(sha256: str, size: int) -> str:
    """Git's name for the pointer to a large file. It is a file's version, as it is for small ones."""
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n"
    return hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode(), usedforsecurity=False).hexdigest()


def _version(answers: list[Any], size: int | None) -> str | None:
    """From the Hub's own headers. The ETag of the server that it redirects to is no name that a listing knows."""
    tags = [each.get("x-linked-etag") for each in answers]
    tags += [each.get("etag") for each in answers[-1:] if each.get("x-repo-commit")]
    tag = next(filter(None, tags), "").removeprefix("W/").strip('"')
    if re.fullmatch(r"[0-9a-f]{64}", tag):
        return None if size is None else _pointer_id(tag, size)
    return tag if re.fullmatch(r"[0-9a-f]{40}", tag) else None


def _file(info: dict[str, Any]) -> File:
    large = info.get("lfs")
    return File(info["size"], _pointer_id(large["sha256"], info["size"]) if large else info.get("blob_id"))


class Hub(Generic):
    """The Hub allows only so many requests, so it is asked once where a file is, and its CDN for the ranges."""

    access = "if the repository's name is right, it is private: set HF_TOKEN or run `hf auth login`"
    commits_at_once = True

    def __init__(self, url: str, options: dict[str, Any], stall: float) -> None:
        super().__init__(url, {**options, "skip_instance_cache": True})
        self._connections = Connections(stall, Proxies(for_all=True))
        self._direct = self._connections.proxies.are_plain
        self._redirects = Redirects(self._connections, expected=True)
        self._shared = self  # the backend of which each source has a copy

    def for_source(self) -> Backend:
        own = copy.copy(self)
        own._redirects = Redirects(self._connections, expected=True)
        return own

    def _sort(self, refusal: Refusal) -> Exception:
        code = (refusal.headers.get("x-error-code") or "")[:80]
        detail = urls.scrub(refusal.headers.get("x-error-message") or code)[:300]
        return sort_refusal(refusal, _GATED if code == "GatedRepo" else self.access, detail)

    def _sort_error(self, error: Exception) -> Exception:
        if refusal := refusal_behind(error):
            return self._sort(refusal)
        if type(error).__name__ in ("OfflineModeIsEnabled", "LocalTokenNotFoundError"):
            return StorageError(describe(error))
        return super()._sort_error(error)

    def _resolve(self, url: str, watch: Watch) -> Any:
        """The repository, the revision and the path. Only the first call for a repository makes a request."""
        try:
            return self._call(lambda: self._fs.resolve_path(url), watch)
        except StorageError:
            # The file system remembers a refusal for good, and the user may log in or make the repository.
            self._connect()
            self._shared._fs = self._fs
            raise

    def _first_request(self, url: str, watch: Watch) -> tuple[str, dict[str, str]]:
        if constants.HF_HUB_OFFLINE:
            raise StorageError("HF_HUB_OFFLINE is set; unset it to read from the Hub")
        found = self._resolve(url, watch)
        endpoint = self._fs.endpoint
        path = found.path if hasattr(found, "bucket_id") else found.path_in_repo
        if not path:
            raise NotFound("this names a repository, not a file")
        if hasattr(found, "bucket_id"):
            address = f"{endpoint}/buckets/{found.bucket_id}/resolve/{quote(path)}"
        else:
            address = hf_hub_url(
                found.repo_id, path, repo_type=found.repo_type, revision=found.revision, endpoint=endpoint
            )
        with self._translated():
            return address, {**build_hf_headers(token=self._fs.token), "Accept-Encoding": "identity"}

    def open(self, url: str, start: int, end: int | None, version: str | None, watch: Watch) -> Body:
        if self._direct:
            with contextlib.suppress(Untrusted):  # the library has certificates of its own, which users can change
                return self._open_directly(url, start, end, watch)
        self._direct = False
        return super().open(url, start, end, version, watch)

    def _open_directly(self, url: str, start: int, end: int | None, watch: Watch) -> Body:
        headers: list[Any] = []

        def ask(span: str) -> Answer:
            answer, hops = self._redirects.get(url, lambda: self._first_request(url, watch), span, watch)
            headers[:] = *hops, answer.headers
            return answer

        body = open_range(ask, start, end, self._sort, watch)
        body.version = _version(headers, body.size)
        return body

    def list(self, folder: str, prefix: str, deep: bool, watch: Watch) -> dict[str, File]:
        root = self._resolve(folder, watch).unresolve() + "/"
        fs = self._fs
        options = {"detail": True, "refresh": True, "expand_info": False}
        listed = []
        with contextlib.suppress(NotFound):
            listed = self._call(lambda: fs.find(root, **options).values() if deep else fs.ls(root, **options), watch)
        files = [info for info in listed if info["type"] == "file" and info["name"].startswith(root + prefix)]
        return {info["name"][len(root) :]: _file(info) for info in files}

    def put(self, path: str, url: str, watch: Watch, retry: Retry) -> None:
        super().put(path, url, watch, retry)
        self._redirects.forget(url)

    def delete(self, url: str, watch: Watch) -> None:
        super().delete(url, watch)
        self._redirects.forget(url)
