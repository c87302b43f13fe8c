"""HTTP(S), through fsspec's session. fsspec's own reads take an outage for a missing file, and trust ranges."""

import threading
from typing import Any

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from shardflow.errors import Denied, NotFound, StorageError
from shardflow.storage.backend import AsyncBody, Backend, Body, Empty, Transient, describe, place, range_header, run


class Web(Backend):
    def __init__(self, options: dict[str, Any], stall: float) -> None:
        client = {
            "timeout": aiohttp.ClientTimeout(total=None, sock_connect=stall, sock_read=stall),
            "auto_decompress": False,  # offsets count the stored bytes
            **options.get("client_kwargs", {}),
        }
        self._fs = HTTPFileSystem(**{**options, "client_kwargs": client, "skip_instance_cache": True})

    async def _get(self, url: str, span: str) -> aiohttp.ClientResponse:
        session = await self._fs.set_session()
        headers = {**self._fs.kwargs.get("headers", {}), "Range": span, "Accept-Encoding": "identity"}
        # A signature covers the URL as typed, so only what HTTP cannot carry is quoted.
        target = yarl.URL(url, encoded=url.isascii() and url.isprintable() and " " not in url)
        return await session.get(target, **{**self._fs.kwargs, "headers": headers})

    def open(self, url: str, start: int, end: int | None, version: str | None, stop: threading.Event) -> Body:
        try:
            response = run(self._fs.loop, self._get(url, range_header(start, end)), stop)
        except aiohttp.TooManyRedirects:
            raise StorageError("too many redirects") from None
        except (ValueError, TypeError) as error:  # a bad URL, option or certificate
            raise StorageError(describe(error)) from None
        except (aiohttp.ClientError, OSError, aiohttp.ServerTimeoutError) as error:
            raise Transient(describe(error)) from None
        body = AsyncBody(self._fs.loop, response)
        status, content_range = response.status, response.headers.get("Content-Range", "")
        if status == 200 or (status == 206 and content_range):
            place(body, content_range if status == 206 else None, response.content_length)
            body.version = response.headers.get("ETag") or response.headers.get("Last-Modified")
            return body
        body.close()
        if status == 416:
            total = content_range.rpartition("/")[2]
            return Empty(int(total) if total.isdigit() else start)
        if status in (401, 403):
            raise Denied(
                f'access denied (HTTP {status}); renew the signed URL, or pass storage_options={{"headers": ...}}'
            )
        if status in (404, 410):
            raise NotFound(f"not found (HTTP {status}); check the URL")
        raise (Transient if status >= 500 or status in (408, 425, 429) else StorageError)(f"HTTP {status}")
