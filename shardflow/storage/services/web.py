"""HTTP(S). fsspec's own reads take an outage for a missing file, and trust ranges."""

import copy
import logging
from typing import Any

import fsspec

from shardflow import __version__
from shardflow.errors import StorageError
from shardflow.storage.backend import Backend, Body, Remote, Transient, describe
from shardflow.storage.transport import addresses
from shardflow.storage.transport.answers import Answer, Refusal, open_range, sort_refusal
from shardflow.storage.transport.asynchronous import AsyncAnswer
from shardflow.storage.transport.connections import Connections
from shardflow.storage.transport.redirects import Redirects
from shardflow.storage.waiting import Watch

log = logging.getLogger("shardflow")

_ACCESS = 'renew the signed URL, or pass storage_options={"headers": ...}'
_STORED_BYTES = {"Accept-Encoding": "identity"}  # offsets count those


def connect(options: dict[str, Any], stall: float) -> Backend:
    """Options other than headers are aiohttp's, and so are left to it."""
    options = {**fsspec.config.conf.get("https", {}), **fsspec.config.conf.get("http", {}), **options}
    client = options.get("client_kwargs") or {}
    connections = Connections(stall)
    if connections.proxies.kinds - {"http", "https"}:
        log.warning("a SOCKS proxy cannot be used for http(s):// shards, so they are read without it")
    if (
        options.keys() - {"headers", "client_kwargs"}
        or client.keys() - {"headers"}
        or "https" in connections.proxies.kinds
    ):
        return _ThroughAiohttp(options, stall, connections.proxies)
    return _Direct(dict(client.get("headers") or {}) | dict(options.get("headers") or {}), connections)


def _sort(refusal: Refusal) -> Exception:
    return sort_refusal(refusal, _ACCESS)


class _Web(Remote):
    """A web server's ETag may come from a file's time or inode, which differ between its replicas."""

    has_replicas = True

    def _get(self, url: str, span: str, watch: Watch) -> Answer:
        raise NotImplementedError

    def open(self, url: str, start: int, end: int | None, version: str | None, watch: Watch) -> Body:
        def ask(span: str) -> Answer:
            answer = self._get(url, span, watch)
            answer.version = answer.headers.get("etag") or answer.headers.get("last-modified")
            return answer

        return open_range(ask, start, end, _sort, watch)


class _Direct(_Web):
    """On plain connections."""

    def __init__(self, headers: dict[str, str], connections: Connections) -> None:
        super().__init__()
        self._headers = {"User-Agent": f"shardflow/{__version__}", "Accept": "*/*", **headers, **_STORED_BYTES}
        self._connections = connections
        self._redirects = Redirects(connections)

    def for_source(self) -> Backend:
        own = copy.copy(self)
        own._redirects = Redirects(self._connections)
        return own

    def _get(self, url: str, span: str, watch: Watch) -> Answer:
        return self._redirects.get(url, lambda: (url, self._headers), span, watch)[0]


class _ThroughAiohttp(_Web):
    """On fsspec's session, which follows the redirects of each request anew."""

    def __init__(self, options: dict[str, Any], stall: float, proxies: addresses.Proxies) -> None:
        import aiohttp  # slow to import
        from fsspec.implementations.http import HTTPFileSystem

        super().__init__()
        given = options.get("client_kwargs") or {}
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=stall, sock_read=stall)
        client = {"timeout": timeout, "auto_decompress": False, **given}
        self._fs = HTTPFileSystem(**{**options, "client_kwargs": client, "skip_instance_cache": True})
        self._stall = getattr(client["timeout"], "sock_read", None) or stall
        self._proxies = addresses.Proxies({}) if given.keys() & {"trust_env", "proxy"} else proxies

    async def _request(self, url: str, span: str) -> Any:
        import yarl

        session = await self._fs.set_session()
        headers = {**self._fs.kwargs.get("headers", {}), "Range": span, **_STORED_BYTES}
        # A signature covers the URL as typed, so only what HTTP cannot carry is quoted.
        target = yarl.URL(url, encoded=url.isascii() and url.isprintable() and " " not in url)
        proxy = self._proxies.url_for(addresses.parse(url).origin)
        return await session.get(target, **{"proxy": proxy, **self._fs.kwargs, "headers": headers})

    def _get(self, url: str, span: str, watch: Watch) -> Answer:
        import aiohttp

        loop = self._fs.loop
        try:
            response = watch.on_loop(loop, self._request(url, span))
        except aiohttp.TooManyRedirects:
            raise StorageError("too many redirects") from None
        except (ValueError, TypeError) as error:  # a bad URL, option or certificate
            raise StorageError(describe(error)) from None
        except (aiohttp.ClientError, OSError, aiohttp.ServerTimeoutError) as error:
            raise Transient(describe(error)) from None
        return AsyncAnswer(response, loop, self._stall)
