"""An answer that a library receives on fsspec's event loop. It costs about three times the CPU of a plain one."""

import asyncio
import contextlib
from typing import Any

from shardflow.storage.backend import Transient, describe
from shardflow.storage.transport.answers import Answer, Flow, Stalled
from shardflow.storage.waiting import Watch


class AsyncAnswer(Answer):
    """It owns an aiohttp response."""

    def __init__(self, response: Any, loop: asyncio.AbstractEventLoop, stall: float) -> None:
        super().__init__(response.status, response.headers)
        self._response = response
        self._loop = loop
        self._flow = Flow(stall)
        self._error: str | None = None

    async def _gather(self, count: int) -> list[bytes]:
        """The bytes before a fault are good. The fault is raised once there are none."""
        parts = []
        try:
            while count and not self._error:
                started = self._loop.time()
                part = await self._response.content.read(count)
                if not part:
                    break
                parts.append(part)
                count -= len(part)
                self._flow.waited.seconds += self._loop.time() - started
                self._flow.waited.resume()
                self._flow.note(len(part))
        except Stalled as error:
            self._error = str(error)
            if sum(map(len, parts)) < self._flow.least:
                parts = []
        except Exception as error:
            self._error = describe(error)
            # aiohttp raises a broken connection ahead of the bytes that it holds, and has no public way to them.
            # Without them, a link that always breaks early would never get anywhere.
            with contextlib.suppress(Exception):
                parts.append(self._response.content._read_nowait(count))
        if self._error and not any(parts):
            raise Transient(self._error)
        return parts

    def read(self, count: int, watch: Watch) -> bytes:
        return b"".join(watch.on_loop(self._loop, self._gather(count)))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._response.release)
