"""Sending a large file in parts, several at once."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeVar

from shardflow.limits import MiB
from shardflow.pools.threads import Threads
from shardflow.storage.waiting import Watch

T = TypeVar("T")

PART_BYTES = 16 * MiB


class Parts:
    """A local file, cut into no more parts than a service allows."""

    def __init__(self, path: str, most: int) -> None:
        self._path = path
        self.size = os.path.getsize(path)
        self.part_bytes = max(PART_BYTES, -(-self.size // most))

    def _read(self, start: int, count: int) -> bytes:
        with open(self._path, "rb") as file:
            file.seek(start)
            return file.read(count)

    def whole(self) -> bytes:
        return self._read(0, self.size)

    def send(self, send_one: Callable[[int, bytes], T], at_once: int, watch: Watch) -> list[T]:
        """`send_one` gets each part's number, from 0, and its bytes. Gives its results in that order."""

        def read_and_send(number: int) -> T:
            return send_one(number, self._read(number * self.part_bytes, self.part_bytes))

        count = -(-self.size // self.part_bytes)
        threads = Threads(min(count, at_once), lambda _, number, task: read_and_send(number), "upload")
        with contextlib.closing(threads):
            tasks = [threads.submit(number) for number in range(count)]
            return [watch.result(task) for task in tasks]
