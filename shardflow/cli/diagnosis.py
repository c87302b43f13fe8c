"""What `shardflow bench` runs, and its verdict on what limits the pipeline."""

import contextlib
import importlib.util
import json
import time
from typing import Any

from shardflow.catalog.tokens.format import is_token_set
from shardflow.constructors import shards, tokens
from shardflow.errors import printable
from shardflow.execute.tasks import TRIVIAL_SECONDS
from shardflow.fields import base
from shardflow.graph.segment import Segment
from shardflow.image import RandomResizedCrop
from shardflow.limits import format_size
from shardflow.loader import Loader
from shardflow.pipeline import Pipeline
from shardflow.pools.cores import cores_per_rank
from shardflow.sources.indexed import IndexedSource
from shardflow.stages.collate import Unalike
from shardflow.stages.decode import Decode
from shardflow.video import Clip

_ROW = 2048


def _samples(source: str, reading: dict[str, Any]) -> Pipeline:
    pipe = shards(source, rank=0, world_size=1, **reading)
    found = pipe._recipe.source
    if (
        isinstance(found, IndexedSource)
        and is_token_set(found.shards.table)
        and not (reading["view"] or reading["join"])
    ):
        access = {name: reading[name] for name in ("index", "storage_options", "limits")}
        return tokens(source, _ROW, rank=0, world_size=1, **access).shuffle()
    fields = {name for sample in pipe.take(32) for name in sample}
    images = ";".join(sorted(name for name in fields if base.extension(name) in base.IMAGE))
    decoders: dict[str, Any] = {name: None for name in fields if base.extension(name) in base.PICKLE}
    if images:
        decoders[images] = RandomResizedCrop(224, flip=True)
    videos = ";".join(sorted(name for name in fields if base.extension(name) in base.VIDEO))
    if videos and importlib.util.find_spec("av"):
        decoders[videos] = Clip(16, size=224)
    return pipe.shuffle().decode(decoders)


def _run(loader: Loader, seconds: float) -> tuple[float, dict[str, float]]:
    """The time to the first batch, and how each figure grew from then on."""
    started = time.perf_counter()
    first = None
    before: dict[str, float] = {}
    with loader:
        while True:
            with contextlib.closing(iter(loader)) as batches:  # type: ignore[type-var]
                for _ in batches:
                    if first is None:
                        first = time.perf_counter() - started
                        before = dict(loader.stats())
                    elif time.perf_counter() - started > first + seconds:
                        return first, {name: value - before.get(name, 0) for name, value in loader.stats().items()}


def _verdict(loader: Loader, grown: dict[str, float]) -> tuple[str, str]:
    workers = max(1, loader._settings.workers)
    cores = cores_per_rank()
    stages = {
        f"{member.name}{stage!r}": stage
        for member in loader._program.family()
        for step in member.steps
        if isinstance(step, Segment)
        for stage in step.stages
    }
    costs = {name: grown.get(f"stage/{name}/seconds", 0.0) for name in stages}
    slowest = max(costs, key=costs.__getitem__, default="")
    busy = sum(costs.values()) / grown["seconds"]
    starved = grown["storage_wait_seconds"] / grown["seconds"]
    if not slowest or starved > max(0.25, busy / workers):
        return "storage", (
            f"Storage is the limit: the stages waited for reads {starved:.0%} of the time. Raise io_threads= or "
            "block_size=, set cache_dir= to a local disk for later epochs, or store smaller samples (--max-side)."
        )
    more = (
        f"Raise workers= towards the {cores} cores" if workers < cores else "All cores are in use, so more would help"
    )
    share = f"{slowest} takes {costs[slowest] / (sum(costs.values()) or 1):.0%} of the stages' time"
    if stages[slowest].user:
        escape = ', and use mode="process" to escape the GIL' if loader._settings.mode == "thread" else ""
        return (
            "user code",
            f"Your own code is the limit: {share}. {more}{escape}; or run it once, with sf.write(fn=...).",
        )
    if sum(costs.values()) < TRIVIAL_SECONDS * grown["samples_read"]:
        return "decoding", (
            f"Making Python objects of small samples is the limit: {share}. That holds the GIL, so more workers "
            "would not help; leave out fields (fields=, decode(only=)), make larger batches, or store arrays."
        )
    if not isinstance(stages[slowest], Decode):
        return (
            "decoding",
            f"Assembling batches is the limit: {share}. Leave out fields (fields=), or make them smaller.",
        )
    return "decoding", (
        f"Decoding is the limit: {share}. {more}; or leave out fields (fields=, decode(only=)), crop while decoding "
        "(sf.image), or store smaller images (--max-side)."
    )


def report(loader: Loader, seconds: float, as_json: bool) -> None:
    first, grown = _run(loader, seconds)
    limit, advice = _verdict(loader, grown)
    rates = {
        f"{name}_per_s": grown[total] / grown["seconds"]
        for name, total in (("batches", "batches"), ("samples", "samples_read"), ("bytes", "bytes_read"))
    }
    if as_json:
        print(
            json.dumps(
                {"limit": limit, "advice": advice, "first_batch_s": first, **rates, "stats": dict(loader.stats())},
                indent=2,
            )
        )
        return
    print(f"{printable(repr(loader))}\n\n{loader.stats()}\n")
    print(
        f"{rates['samples_per_s']:,.0f} samples/s, {rates['batches_per_s']:,.1f} batches/s, "
        f"{format_size(rates['bytes_per_s'])}/s; the first batch took {first:.2f} s."
    )
    print(printable(advice))


def report_on_shards(
    source: str, batch_size: int, reading: dict[str, Any], options: dict[str, Any], seconds: float, as_json: bool
) -> None:
    samples = _samples(source, reading)
    try:
        report(Loader(samples.batch(batch_size), **options), seconds, as_json)
    except Unalike:  # lists take any samples, but cost several times as much where those are small
        report(Loader(samples.batch(batch_size, collate=list), **options), seconds, as_json)
