"""What a loader has done, measured from outside its stages, and the table that shows it."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from shardflow.graph.memory import Ledger
from shardflow.limits import format_size


class Meter:
    """The counts and times of one loader, over all its passes."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.stages: dict[str, list[float]] = defaultdict(lambda: [0, 0.0])  # items and seconds
        self.seconds: dict[str, float] = defaultdict(float)
        self.warnings: set[str] = set()  # those that are given only once
        # The loop's own, and so the cheapest to count.
        self.batches = 0
        self.waited = 0.0
        self._ledger: Ledger | None = None
        self._earlier_peak = 0
        self._since: float | None = None

    def add_stage(self, name: str, items: int, seconds: float) -> None:
        record = self.stages[name]
        record[0] += items
        record[1] += seconds

    def watch(self, ledger: Ledger | None) -> None:
        """Report the memory of this run from now on, or of none."""
        self._earlier_peak = self._peak_memory()
        self._ledger = ledger

    def _peak_memory(self) -> int:
        return max(self._earlier_peak, self._ledger.peak if self._ledger else 0)

    def start(self) -> None:
        """The clock runs during passes only, so that validation in between does not dilute the figures."""
        self.stop()
        self._since = time.perf_counter()

    def stop(self) -> None:
        self.seconds["elapsed"] = self.elapsed()
        self._since = None

    def elapsed(self) -> float:
        return self.seconds["elapsed"] + (time.perf_counter() - self._since if self._since else 0)

    def values(self) -> dict[str, float]:
        counts = self.counts.copy()
        elapsed = self.elapsed()
        values: dict[str, float] = {
            "batches": self.batches,
            "seconds": elapsed,
            "batches_per_s": self.batches / elapsed if elapsed else 0.0,
            "wait_share": self.waited / elapsed if elapsed else 0.0,
            "storage_wait_seconds": self.seconds["storage"],
            "worker_wait_seconds": self.seconds["workers"],
            "queue_fill": counts["queued"] / max(1, counts["queue_slots"]),
            "memory_bytes": self._ledger.total if self._ledger else 0,
            "peak_memory_bytes": self._peak_memory(),
        }
        values |= {name: counts[name] for name in _COUNTS}
        if counts["pack_slots"]:
            values["pack_fill"] = counts["pack_tokens"] / counts["pack_slots"]
        if counts["too_long_documents"]:
            values |= {name: counts[name] for name in ("too_long_documents", "too_long_tokens")}
        for name, (items, seconds) in self.stages.copy().items():
            rate = items / seconds if seconds else 0.0
            values |= {
                f"stage/{name}/items": items,
                f"stage/{name}/seconds": seconds,
                f"stage/{name}/items_per_s": rate,
            }
        return values


_COUNTS = (
    "samples_read",
    "bytes_read",
    "requests",
    "retries",
    "hedges",
    "hedges_won",
    "throttled",
    "cache_hits",
    "cache_misses",
    "bad_samples",
    "padded_batches",
    "dropped_samples",
)


class Stats(Mapping[str, float]):
    """A flat mapping of numbers: `dict(stats)` suits TensorBoard or W&B, and `print(stats)` shows a table."""

    def __init__(self, values: dict[str, float]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def stages(self) -> list[str]:
        return [name[6:-6] for name in self if name.startswith("stage/") and name.endswith("/items")]

    def __repr__(self) -> str:
        stages = self.stages()
        general = [name for name in self if not name.startswith("stage/")]
        width = max(map(len, general + stages))
        lines = [f"{'stage':<{width}} {'items':>12} {'seconds':>9} {'items/s':>12}"]
        for stage in stages:
            items, seconds, rate = (self[f"stage/{stage}/{part}"] for part in ("items", "seconds", "items_per_s"))
            lines.append(f"{stage:<{width}} {items:>12,.0f} {seconds:>9.2f} {rate:>12,.0f}")
        return "\n".join([*lines, "", *(f"{name:<{width}} {_show(name, self[name]):>12}" for name in general)])


def _show(name: str, value: float) -> str:
    if name.endswith(("share", "fill")):
        return f"{value:.1%}"
    if name in ("bytes_read", "memory_bytes", "peak_memory_bytes"):
        return format_size(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
