"""Following redirects, and remembering where they led, so that a shard's address is asked for once."""

import contextlib
import http.cookiejar
import string
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast
from urllib.parse import quote, urljoin

from shardflow.errors import StorageError
from shardflow.storage.backend import Transient, describe
from shardflow.storage.recent import Addresses
from shardflow.storage.transport.addresses import Origin, parse
from shardflow.storage.transport.answers import Answer, range_header, read_refusal
from shardflow.storage.transport.connections import Connections
from shardflow.storage.waiting import TICK, Watch

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_MOST_BORROWED = 2  # addresses that other reads were given, before one asks for its own
_PRIVATE_HEADERS = ("authorization", "cookie", "host")  # for the first server alone
_RESOLVER = "/resolve/"  # in the Hub's addresses. It signs a link for just the range that it was asked for
_LONGEST_TURN = 2.0  # seconds to wait for another thread that asks for the same address

Headers = Mapping[str, str]


class _Request(NamedTuple):
    """A step on the way to an object."""

    url: str
    headers: Headers
    hops: tuple[Any, ...] = ()  # the headers of the redirects that led here


class Redirects:
    """For one source: another must not be led to what an address stood for earlier."""

    def __init__(self, connections: Connections, expected: bool = False) -> None:
        """With `expected`, even the first addresses are asked for by one thread at a time."""
        self._connections = connections
        self._expected = expected
        self._known: Addresses[_Request] = Addresses()
        self._asking: dict[str, threading.Event] = {}
        self._cookies = http.cookiejar.CookieJar()
        self._has_cookies = False

    def forget(self, name: str) -> None:
        self._known.forget(name)

    def get(
        self, name: str, first: Callable[[], tuple[str, Headers]], span: str, watch: Watch
    ) -> tuple[Answer, tuple[Any, ...]]:
        """The final answer, and the headers of the redirects before it. `first` gives the URL and headers to ask."""
        tried = None
        for _ in range(_MOST_BORROWED):
            known = self._known.get(name)
            if not known or known is tried:
                with self._turn(name, watch) as end_turn:
                    known = self._known.get(name)
                    if not known or known is tried:
                        self.forget(name)
                        return self._follow(name, _Request(*first()), span, watch, end_turn)
            if answer := self._ask_again(name, known, span, watch):
                return answer, known.hops
            tried = known
        return self._follow(name, _Request(*first()), span, watch, lambda: None)

    def _ask_again(self, name: str, known: _Request, span: str, watch: Watch) -> Answer | None:
        """None where the address has expired. If its server is in trouble, the next try may be led to another."""
        try:
            answer = self._ask(known, span, watch)
        except Transient:
            self.forget(name)
            raise
        if answer.status >= 500:
            self.forget(name)
        if answer.status in (206, 416, 429) or answer.status >= 500:
            return answer
        answer.close()  # even with 200, since an expired link may lead to a page that says so
        watch.counts["requests"] += 1
        return None

    @contextlib.contextmanager
    def _turn(self, name: str, watch: Watch) -> Iterator[Callable[[], None]]:
        """Threads that need the same address wait for the first of them."""
        mine = threading.Event()
        theirs = self._asking.setdefault(name, mine) if self._expected else mine
        deadline = time.monotonic() + _LONGEST_TURN
        while theirs is not mine and not theirs.wait(TICK) and time.monotonic() < deadline:
            watch.check()

        def end_turn() -> None:
            if self._asking.get(name) is mine:
                del self._asking[name]
            mine.set()

        try:
            yield end_turn
        finally:
            end_turn()

    def _follow(
        self, name: str, request: _Request, span: str, watch: Watch, end_turn: Callable[[], None]
    ) -> tuple[Answer, tuple[Any, ...]]:
        for _ in range(_MOST_REDIRECTS):
            resolves = _RESOLVER in request.url.partition("?")[0]
            answer = self._ask(request, None if resolves else span, watch)
            if resolves and answer.status == 200 and span != range_header(0, None):  # it has the file itself
                answer.close()
                watch.counts["requests"] += 1
                self._known.put(name, request)
                end_turn()
                answer = self._ask(request, span, watch)
            if answer.status not in _REDIRECTS or not answer.headers.get("location"):
                return answer, request.hops
            read_refusal(answer, watch)
            request = _next_request(request, answer.headers)
            watch.counts["requests"] += 1
            self._expected = True
            if _RESOLVER not in request.url.partition("?")[0]:
                self._known.put(name, request)
                end_turn()
        self.forget(name)
        raise StorageError("too many redirects")

    def _ask(self, request: _Request, span: str | None, watch: Watch) -> Answer:
        headers = {**request.headers, **({"Range": span} if span else {})}
        if self._has_cookies:
            carrier = urllib.request.Request(request.url, headers=headers)
            self._cookies.add_cookie_header(carrier)
            headers = dict(carrier.header_items())
        answer = self._connections.get(request.url, headers, watch)
        if answer.headers.get("set-cookie"):
            self._cookies.extract_cookies(cast(Any, _Info(answer.headers)), urllib.request.Request(request.url))
            self._has_cookies = True
        return answer


class _Info(NamedTuple):
    """A response, as far as a cookie jar looks at it."""

    headers: Any

    def info(self) -> Any:
        return self.headers


def _is_same_server(before: Origin, after: Origin) -> bool:
    upgraded = (before.scheme, before.port, after.scheme, after.port) == ("http", 80, "https", 443)
    return before == after or (upgraded and before.host == after.host)


def _next_request(request: _Request, redirect: Any) -> _Request:
    location = quote(redirect["location"], safe=string.punctuation, encoding="latin-1")  # the bytes that were sent
    try:
        url = urljoin(request.url, location)
        before = parse(request.url)
        stays = _is_same_server(before.origin, parse(url).origin)
    except ValueError as error:
        raise StorageError(f"the server redirects to a bad address ({describe(error)})") from None
    headers = {name: value for name, value in request.headers.items() if stays or name.lower() not in _PRIVATE_HEADERS}
    if stays and before.login:
        headers = {"Authorization": before.login, **headers}
    return _Request(url, headers, (*request.hops, redirect))
