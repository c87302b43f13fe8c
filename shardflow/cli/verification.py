"""What `shardflow verify` checks."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardflow.archive.block import Block, from_samples
from shardflow.catalog.dataset import ShardSet
from shardflow.catalog.fetcher import Fetcher
from shardflow.cli import token_sets
from shardflow.cli.wording import plural
from shardflow.errors import Failure, NotFound, ShardError, printable
from shardflow.fields import base
from shardflow.fields.base import Simple
from shardflow.fields.containers import refuse_cut
from shardflow.fields.decode import NeedsPickle, decoder_for
from shardflow.pools.threads import Report
from shardflow.progress import progress
from shardflow.storage import urls
from shardflow.writer.parallel import in_order


@dataclass
class _Check:
    """Checks one shard at each call. Through a view and side sets it checks what a loader would read."""

    shards: ShardSet
    decode: bool

    def __call__(self, number: int, report: Report) -> tuple[int, list[Failure], list[str]]:
        """One shard's sample count, its bad samples, and what is wrong with it as a whole."""
        samples = 0
        failures: list[Failure] = []
        damage = []
        try:
            tokens = token_sets.Check(self.shards, number) if self.shards.table.shards[number].tokens else None
            for block in self._blocks(number):
                if tokens and not self.shards.view:
                    tokens.add(block)
                samples += len(block)
                failures += block.failures.values()
                if self.decode:
                    failures += self._undecodable(block)
            if tokens and not self.shards.view and not failures:
                tokens.finish()
        except (ShardError, NotFound) as error:
            damage.append(str(error))
        return samples, failures, damage

    def _blocks(self, number: int) -> Iterator[Block]:
        fetcher = Fetcher(self.shards)
        reader = fetcher.readers[0]
        shard = self.shards.table.shards[number]
        if shard.samples is None:
            yield from (from_samples(urls.redact(shard.url), [sample], None) for sample in reader.stream(number))
            return
        yield from fetcher.blocks(number, diagnose=False)
        if self.shards.view:
            return
        # Checksums cover each sample with its headers, which leaves what follows the last.
        index = reader.index(number)
        end = int(index.extents(len(index) - 1, len(index)).ends[0]) if len(index) else 0
        for sample in reader.stream(number, end + 511 & ~511):
            if not index.faults:
                raise ShardError(f'{urls.redact(shard.url)}: sample "{sample.key}" is not in the index')

    def _undecodable(self, block: Block) -> Iterator[Failure]:
        for field in block.columns:
            # A video has no default decoder, and decoding all its frames would take too long.
            decoder = Simple(refuse_cut) if base.extension(field) in base.VIDEO else decoder_for(field)
            for i, data in enumerate(block.column(field)):
                if decoder and data is not None and i not in block.failures:
                    try:
                        decoder.one(data, 0, self.shards.limits)
                    except NeedsPickle:
                        break
                    except Exception as error:
                        yield block.failure(i, field, base.cause(error))


def verify(shards: ShardSet, decode: bool, workers: int, as_json: bool) -> bool:
    every = shards.table.shards
    found: dict[str, Any] = {"shards": len(every), "samples": 0, "bad_samples": [], "bad_shards": []}
    heavy = len(every) > 1 and shards.table.sizes.sum() > (1 << 22 if decode else 1 << 28)
    results = in_order(_Check(shards, decode), range(len(every)), min(workers, len(every)), heavy, None)
    with contextlib.closing(results), progress("Verifying", len(every)) as advance:
        for shard, (samples, failures, damage) in zip(every, results):
            found["samples"] += samples
            found["bad_samples"] += (failure._asdict() for failure in failures)
            found["bad_shards"] += ({"shard": urls.redact(shard.url), "cause": cause} for cause in damage)
            if not as_json:
                for line in [*failures, *damage]:
                    print(printable(str(line)))
            advance(1)
    unindexed = sum(shard.samples is None for shard in every)
    found["shards_without_checksums"] = unindexed
    found["ok"] = not found["bad_samples"] and not found["bad_shards"]
    verdict = (
        "all sound"
        if found["ok"]
        else f"{plural(len(found['bad_samples']), 'bad sample')}, {plural(len(found['bad_shards']), 'bad shard')}"
    )
    checked = plural(found["samples"], "sample")
    if not shards.view and found["ok"] and every and all(shards.table.tokens):
        found["tokens"] = sum(notes["count"] for notes in shards.table.tokens if notes)
        checked = plural(sum(notes["documents"] for notes in shards.table.tokens if notes), "document")
        verdict += f", with {plural(found['tokens'], 'token')}"
    if unindexed:
        verdict += f" ({plural(unindexed, 'shard')} had no index, and so no checksums)"
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print(f"{checked} in {plural(len(every), 'shard')}: {verdict}")
    return found["ok"]
