"""What an HTTP answer means: a range of an object, or one of the kinds of failure."""

import contextlib
import email.utils
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shardflow.errors import Denied, NotFound, StorageError
from shardflow.limits import KiB
from shardflow.storage.backend import Body, Changed, EmptyBody, Throttled, Transient
from shardflow.storage.waiting import Stopwatch, Watch

_CONTENT_RANGE = re.compile(r"(?:bytes[ =]*)?(?:(\d{1,20})-(-1|\d{1,20})|\*)(?:/(?:(\d{1,20})|\*))?", re.IGNORECASE)
_RATE_LIMIT_RESET = re.compile(r";\s*r=0\s*;\s*t=(\d{1,10})")  # the RateLimit header, which the Hub sends
_LONGEST_REFUSAL = 64 * KiB
_LEAST_RATE = KiB  # bytes a second


class Answer(Body):
    """A response whose headers have come. `headers.get` takes a name in lower case."""

    def __init__(self, status: int, headers: Any) -> None:
        self.status = status
        self.headers = headers


class Refusal(NamedTuple):
    """An answer that holds none of the object."""

    status: int
    headers: Any
    text: str = ""


class Flow:
    """Tells when an answer has all but stopped: a connection that drips is as good as dead."""

    def __init__(self, stall: float) -> None:
        self._stall = stall
        self.least = int(stall * _LEAST_RATE)  # the bytes that must come in every `stall` seconds of waiting
        self.waited = Stopwatch()
        self._count = 0

    def note(self, count: int) -> None:
        """After each wait, with the bytes that it brought."""
        self._count += count
        if self._count >= self.least:
            self._count = 0
            self.waited.seconds = 0.0
        elif self.waited.tick() > self._stall:
            raise Stalled(f"the server sent only {self._count:,} bytes in {self._stall:g} s")


class Stalled(Transient):
    """The answer has all but stopped."""


def read_refusal(answer: Answer, watch: Watch) -> Refusal:
    """Closes the answer. One that was read to its end leaves its connection fit for another."""
    text = b""
    with contextlib.closing(answer), contextlib.suppress(Transient):
        while len(text) < _LONGEST_REFUSAL and (part := answer.read(_LONGEST_REFUSAL, watch)):
            text += part
    return Refusal(answer.status, answer.headers, text.decode(errors="replace"))


def _asked_pause(headers: Any) -> float | None:
    if reset := _RATE_LIMIT_RESET.search(headers.get("ratelimit") or ""):
        return float(reset[1])
    value = (headers.get("retry-after") or "").strip()
    if re.fullmatch(r"\d{1,10}(\.\d*)?", value):
        return float(value)
    until = _time_of(value)
    now = _time_of(headers.get("date") or "") or time.time()  # the server's clock may not be ours
    return None if until is None else max(0.0, until - now)


def _time_of(date: str) -> float | None:
    try:
        return email.utils.parsedate_to_datetime(date).timestamp()
    except (ValueError, OverflowError):
        return None


def sort_refusal(refusal: Refusal, access: str, detail: str = "", throttled: bool = False) -> Exception:
    """By the status alone. `access` says how to get it, and `detail` is the service's own word for the cause."""
    status = refusal.status
    cause = f"{detail} (HTTP {status})" if detail else f"HTTP {status}"
    if status >= 500 or status in (408, 425, 429) or throttled:
        pause = _asked_pause(refusal.headers)
        return Throttled(cause, pause or 0.0) if throttled or status == 429 or pause is not None else Transient(cause)
    if status in (401, 403):
        return Denied(f"access denied, {cause}; {access}")
    if status in (404, 410):
        return NotFound(f"not found, {cause}; check the URL")
    if status == 407:
        return StorageError(f"the proxy wants a login, {cause}; put it in the proxy's URL")
    return Changed() if status == 412 else StorageError(cause)


def range_header(start: int, end: int | None) -> str:
    return f"bytes={start}-{'' if end is None else end - 1}"


def open_range(
    ask: Callable[[str], Answer], start: int, end: int | None, sort: Callable[[Refusal], Exception], watch: Watch
) -> Body:
    """`ask` makes the request, given its Range header, and sets the answer's version."""
    answer = ask(range_header(start, end))
    answer.encoding = answer.headers.get("content-encoding")
    if answer.status == 200 and not _is_partial(answer):
        length = answer.headers.get("content-length") or ""
        answer.size = int(length) if length.isdecimal() else None
        answer.ranged = False
        return answer
    if answer.status not in (200, 206, 416):
        raise sort(read_refusal(answer, watch))
    stated = (answer.headers.get("content-range") or "").strip()
    found = _CONTENT_RANGE.fullmatch(stated)
    first, last, size = (None if part is None else int(part) for part in (found.groups() if found else [None] * 3))
    if answer.status != 416 and first is not None and last is not None and first <= last:
        answer.offset = first
        answer.end = last + 1
        answer.size = size
        return answer
    answer.close()
    if size is not None and (size <= start or answer.status == 416):
        return EmptyBody(size, answer.version)
    if answer.status != 416:
        raise StorageError(f"the server sent a part without saying which (Content-Range: {stated[:80]!r})")
    if not start:
        return EmptyBody(0, answer.version)
    with contextlib.closing(open_range(ask, 0, 1, sort, watch)) as head:  # to learn where the object does end
        return EmptyBody(start if head.size is None else head.size, head.version)


def _is_partial(answer: Answer) -> bool:
    """Some servers send a part with the status of the whole."""
    found = _CONTENT_RANGE.fullmatch((answer.headers.get("content-range") or "").strip())
    return bool(found and found[1] and answer.headers.get("content-length") == str(int(found[2]) + 1 - int(found[1])))
