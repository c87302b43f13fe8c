"""Writing a source as a token set."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple

from shardflow.catalog.manifest import Entry
from shardflow.catalog.tokens.format import Notes, TokenizerName, refuse_other_tokenizers
from shardflow.errors import ShardflowError
from shardflow.limits import DEFAULT_LIMITS, Limits, check_int, one_of
from shardflow.storage import urls
from shardflow.storage.store import Storage
from shardflow.writer.destination import Destination, Part, check_part
from shardflow.writer.fingerprint import Fingerprint
from shardflow.writer.function_fingerprint import add_function
from shardflow.writer.job import Product, Run, carry_out
from shardflow.writer.parallel import in_order
from shardflow.writer.sink import Sink, shard_limits
from shardflow.writer.sources.base import Context, Item
from shardflow.writer.sources.formats import open_source
from shardflow.writer.sources.tables import Table
from shardflow.writer.tokens import identity, tokenizers
from shardflow.writer.tokens.documents import DEFAULT_TEXT, Tokenize
from shardflow.writer.tokens.sink import TokenSink
from shardflow.writer.tokens.tokenizers import Eos

_STRINGS_LOOKED_AT = 3
_CALLING_THREADS = 2  # one reads and packs while the tokenizer's own threads work for the other


class Tokenized(NamedTuple):
    """What `tokenize` made.

    It has the `tokens` and `documents`, and `shards`, `bytes`, `skipped` and `already_done` as for `write`.
    """

    tokens: int
    documents: int
    shards: int
    bytes: int
    skipped: int
    already_done: bool = False


def count_tokens(shards: list[Entry], skipped: int = 0, already_done: bool = False) -> Tokenized:
    tokens = sum(entry["tokens"]["count"] for entry in shards)
    documents = sum(entry["tokens"]["documents"] for entry in shards)
    return Tokenized(tokens, documents, len(shards), sum(entry["size"] for entry in shards), skipped, already_done)


def tokenize(
    source: Any,
    dest: str | os.PathLike[str],
    tokenizer: Any,
    *,
    text: str = DEFAULT_TEXT,
    eos: Eos = None,
    format: str | None = None,
    max_bytes: int | str | None = None,
    max_samples: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    errors: str = "raise",
    workers: int = 0,
    executor: Executor | None = None,
    part: Part | None = None,
    append: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    storage_options: dict[str, Any] | None = None,
    limits: Limits = DEFAULT_LIMITS,
    **options: Any,
) -> Tokenized:
    """Write `source`, which is anything that `write` reads, to the folder `dest` as a token set.

    The options that are not listed here are those of `write`.

    Args:
        tokenizer: A Hugging Face name, a tokenizer.json, or a loaded tokenizer. Or a function from a sample to its ids,
            to a dict of equally long arrays that has `input_ids`, to a list of such dicts, or to None to leave it out.
        text: The column, the field, or the member of a JSON field that has the text.
        eos: The id or token that ends each document, or False for none. By default the tokenizer's own, if it names
            one.
        max_samples: The most documents in a shard.
    """
    sizes = shard_limits(max_bytes, max_samples)
    skip_errors = one_of(errors, "errors", ("raise", "skip")) == "skip"
    run = Run(
        Storage(storage_options), urls.normalize(dest), check_part(part), append, overwrite, shuffle, seed, dry_run
    )
    encoder = tokenizers.load(tokenizer)
    if unused := options.keys() & {"labels", "classes"}:
        raise ValueError(f"the option {min(unused)!r} does not apply to a token set")
    if not encoder and (text != DEFAULT_TEXT or isinstance(eos, str)):
        raise ValueError(
            "a function picks the text itself, and has no vocabulary; leave out text, and give eos as an id"
        )
    if encoder:
        eos_id = encoder.eos_id(eos)
    elif eos is None or eos is False:
        eos_id = None
    else:
        eos_id = check_int(eos, "eos", 0)
    context = Context(run.storage, limits, run.url, part, append, text_column=text if encoder else None)
    reader = open_source(_as_samples(source, text), format, context, options)
    appended = None if encoder and encoder.ends_with(eos_id) else eos_id
    field = "txt" if isinstance(reader, Table) and not options.keys() & {"fields", "files"} else text
    prepare = Tokenize(reader.load, encoder, None if encoder else tokenizer, field, appended, skip_errors, limits)
    if encoder and isinstance(reader, Table):
        prepare.column = reader.load.only_column("txt") if field in ("txt", DEFAULT_TEXT) else None

    job = Fingerprint()
    job.add(
        ("tokens", type(reader).__name__, sorted(options.items()), sizes, shuffle, seed, text, eos_id, part and part[1])
    )
    if encoder:
        encoder.describe(job)
    else:
        add_function(job, tokenizer, with_values=not part)
        job.add(held := identity.held_by(tokenizer))
    name = encoder.name if encoder else identity.of_function(tokenizer, held)
    return count_tokens(*carry_out(reader, _TokenSet(prepare, sizes, name, eos_id, workers, executor), job, run))


def _as_samples(source: Any, text: str) -> Any:
    """A list of strings is documents, if none of them could be a source."""
    if not isinstance(source, (list, tuple)) or not all(type(item) is str for item in source):
        return source
    if any(map(_may_be_source, source[:_STRINGS_LOOKED_AT])):
        return source
    return [{text: item} for item in source]


def _may_be_source(text: str) -> bool:
    return bool(re.fullmatch(r"pipe:.*|\S*(/|\.[a-z]\w)\S*", text)) or (len(text) > 1 and os.path.exists(text))


class _TokenSet(Product):
    """Documents of tokens."""

    def __init__(
        self,
        prepare: Tokenize,
        sizes: tuple[int | None, int | None],
        tokenizer: TokenizerName,
        eos: int | None,
        workers: int,
        executor: Executor | None,
    ) -> None:
        self.prepare = prepare
        self.has_function = bool(prepare.function)
        self._sizes = sizes
        self._tokenizer = tokenizer
        self._eos = eos
        self._workers = workers
        self._executor = executor

    def unasked_preview(self) -> Any:
        """A function may keep count, or drop what it has seen, so it is called only once for an item."""
        return None if self.has_function else self.prepare

    def check(self, entries: list[Entry], name: str) -> None:
        if not all("tokens" in entry for entry in entries):
            raise ShardflowError(f"{name}: it holds samples that are not tokens; choose another folder")
        notes = [Notes.read(entry["tokens"], entry["samples"], name) for entry in entries]
        theirs = [(name, each.tokenizer_name) for each in notes]
        refuse_other_tokenizers([*theirs, ("this job", self._tokenizer)], "Write to another folder")
        if ends := {each.eos for each in notes} - {self._eos}:
            raise ShardflowError(f"{name}: its documents end with eos={ends.pop()}, and this job's with {self._eos}")

    def sink(self, destination: Destination) -> Sink:
        return TokenSink(destination, *self._sizes, self._tokenizer, self._eos)

    def results(self, chunks: Iterator[list[Item]]) -> Any:
        prepare = self.prepare
        if self._executor or self._workers or not prepare.encoder:
            prepare = replace(prepare, has_own_process=bool(self._workers) and not self._executor)
            yield from in_order(prepare, chunks, self._workers, True, self._executor)
            return
        yield from in_order(prepare, chunks, _CALLING_THREADS, False, None)
