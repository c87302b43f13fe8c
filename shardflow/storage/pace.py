"""How fast one server answers, and whether it wants to be left alone. All of a process's reads from it share this."""

import time
from collections import deque

from shardflow.limits import KiB, MiB

_PEERS = 128  # the latest reads, with which a slow one is compared
_FEWEST_PEERS = 8
_SLOWER = 2.5  # times as slow as nine reads in ten is overdue
_LEAST_FOR_ANSWER = 0.1  # seconds
_LEAST_FOR_BYTES = 0.25
_WITHOUT_PEERS = 2.0  # seconds, and for bytes one more for each 256 KiB
_WITHOUT_PEERS_A_BYTE = 1 / (256 * KiB)
_TIMED_BYTES = 64 * KiB  # fewer come with the answer, and say nothing of the rate

# Hedges are paid for from a budget, which ordinary reads fill.
_EARNED_BY_REQUEST = 0.05
_EARNED_BY_STREAMED_BYTE = _EARNED_BY_REQUEST / (8 * MiB)
_EARNED_A_SECOND = 0.2  # or a loader that waits for one read would never earn its hedge
_FIRST_BUDGET = 8.0
_LARGEST_BUDGET = 16.0
_RESERVE = 3.0  # for reads that are very late, so that a burst of slightly late ones does not leave them stuck
_CALM_SECONDS = 10.0  # without hedges, after the server has throttled


def _slow(values: deque[float]) -> float | None:
    """What is overdue among these."""
    ordered = sorted(values.copy())
    return _SLOWER * ordered[len(ordered) * 9 // 10] if len(ordered) >= _FEWEST_PEERS else None


class Pace:
    """Threads use it without a lock: a lost update costs at most one hedge more or less."""

    def __init__(self) -> None:
        self._answers: deque[float] = deque(maxlen=_PEERS)  # seconds until the headers came
        self._byte_times: deque[float] = deque(maxlen=_PEERS)  # seconds for one byte
        self._budget = _FIRST_BUDGET
        self._earned_until = time.monotonic()
        self._paused_until = 0.0
        self._calm_until = 0.0

    def note_answer(self, seconds: float) -> None:
        self._answers.append(seconds)
        self._earn(_EARNED_BY_REQUEST)

    def note_bytes(self, count: int, seconds: float, streamed: bool) -> None:
        if count >= _TIMED_BYTES:
            self._byte_times.append(seconds / count)
        if streamed:
            self._earn(count * _EARNED_BY_STREAMED_BYTE)

    def answer_patience(self) -> float:
        """The seconds after which an answer is overdue."""
        slow = _slow(self._answers)
        return _WITHOUT_PEERS if slow is None else max(_LEAST_FOR_ANSWER, slow)

    def bytes_patience(self, count: int) -> float:
        slow = _slow(self._byte_times)
        if slow is None:
            return _WITHOUT_PEERS + count * _WITHOUT_PEERS_A_BYTE
        return max(_LEAST_FOR_BYTES, self.answer_patience() + count * slow)

    def _earn(self, amount: float) -> None:
        self._budget = min(_LARGEST_BUDGET, self._budget + amount)

    def take_hedge(self, very_late: bool) -> bool:
        """Whether an overdue read may be asked for again, which is then paid for."""
        now = time.monotonic()
        self._earn((now - self._earned_until) * _EARNED_A_SECOND)
        self._earned_until = now
        if now < self._calm_until or self._budget < 1 + (0 if very_late else _RESERVE):
            return False
        self._budget -= 1
        return True

    def note_throttling(self, pause: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + pause)
        self._calm_until = self._paused_until + _CALM_SECONDS

    def pause_left(self) -> float:
        """The seconds for which the server has asked to get no request."""
        return max(0.0, self._paused_until - time.monotonic())
