"""Where a pipeline starts: shards, a token set, a map-style dataset, or a mix of other pipelines."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from shardflow.catalog.dataset import IndexOption, JoinOption, Location, ShardSet, listed, warn_of_other_classes
from shardflow.catalog.patterns import Source
from shardflow.catalog.tokens.format import TokenizerName, refuse_other_tokenizers
from shardflow.catalog.tokens.rows import SAME_TOKENIZER, RowLayout, RowSet
from shardflow.fields.aligned import Pad
from shardflow.graph.recipe import Options, Recipe
from shardflow.limits import DEFAULT_LIMITS, Limits, check_int, one_of, parse_size
from shardflow.pipeline import Pipeline
from shardflow.sources.dataset import DatasetSource
from shardflow.sources.indexed import IndexedSource
from shardflow.sources.mixes.base import without_last_repeats
from shardflow.sources.mixes.running import RunningMix
from shardflow.sources.mixes.weights import Weights
from shardflow.sources.shards import ShardSource
from shardflow.sources.streamed import StreamedSource
from shardflow.sources.tokens import TokenSource
from shardflow.stages.pack import check_overflow
from shardflow.stages.repeat import Repeat
from shardflow.stages.take import Take
from shardflow.storage.store import RETRY_DEADLINE
from shardflow.writer.sources.objects import is_map_style

log = logging.getLogger("shardflow")

_LONGEST_ROW = 1 << 26


def shards(
    source: Source,
    *,
    seed: int = 0,
    index: IndexOption = "auto",
    view: Location | None = None,
    join: JoinOption = None,
    growing: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    uneven: str = "pad",
    errors: str = "raise",
    max_errors: int | float = 0.05,
    fields: str | Iterable[str] | None = None,
    missing: str = "raise",
    verify: bool = True,
    block_size: int | str = "4MiB",
    window_size: int | str | None = None,
    storage_options: dict[str, Any] | None = None,
    retry_deadline: float = RETRY_DEADLINE,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Pipeline:
    """This rank's samples from WebDataset shards: dicts of `__key__`, `__url__` and one `bytes` for each field.

        pipe = sf.shards("s3://bucket/train").shuffle().decode().batch(64)

    Args:
        source: A folder, manifest, file, brace pattern, glob, "a::b", `pipe:` command, or a list of these.
        seed: Decides the shuffles and the random decoders' draws. Give every rank the same.
        index: "auto", True to insist on an index, False to stream, or the URL of an index that is kept elsewhere.
        view: A folder that `select` wrote. Only its samples are read.
        join: One or more side sets, from `attach` or `annotate`. A later one's field replaces an earlier one's.
        growing: Whether a state from before shards were appended may load. Its epoch ends on the old shards.
        rank: By default that of torch.distributed, or else the variable `RANK`.
        world_size: The number of ranks, which is found in the same way.
        uneven: How ranks get equal steps: "pad", "drop", "mask" (yields `(batch, valid)`), or "keep" to give that up.
        errors: Whether to "raise" for a bad sample, "skip" it or "replace" it.
        max_errors: How many may be skipped or replaced: a count, or a share of those read.
        fields: Keep only these. Large members of other fields stay unread.
        missing: "skip" goes on without shards that do not exist.
        verify: Whether to check each sample's checksum.
        block_size: The bytes in one read. It is part of the order.
        window_size: The bytes that are shuffled together, which are part of the order too. By default 256 MiB, divided
            among the sources of a mix that is not exact.
        storage_options: For the fsspec file system, such as `{"endpoint_url": ...}`.
        retry_deadline: The seconds for which a read is retried without progress.
        cache_dir: A folder for a disk cache, which the node's ranks can share.
        cache_size: The most that it holds, by default 32 GiB.
        limits: The sizes past which input is refused.
    """
    options = Options(seed, rank, world_size, uneven, errors, max_errors)
    block_bytes = parse_size(block_size, "block_size")
    window_bytes = None if window_size is None else parse_size(window_size, "window_size")
    found = ShardSet(
        source,
        index=index,
        view=view,
        join=join,
        fields=fields,
        missing=missing,
        verify=verify,
        storage_options=storage_options,
        retry_deadline=retry_deadline,
        cache_dir=cache_dir,
        cache_size=cache_size,
        limits=limits,
    )
    if one_of(growing, "growing", (False, True)):
        found.require_index("growing=True")
    opened: ShardSource
    if found.table.indexed:
        opened = IndexedSource(found, block_bytes, window_bytes, growing)
    else:
        opened = StreamedSource(found, block_bytes, window_bytes)
    arguments = [repr(found.name)]
    if found.view:
        arguments.append(f"view={found.view.name!r}")
    if found.sides:
        arguments.append(f"join={[side.name for side in found.sides]}")
    return Pipeline(Recipe(opened, options), f"shards({', '.join(arguments)})")


def tokens(
    source: Source,
    length: int,
    *,
    overflow: str = "split",
    too_long: str = "split",
    overlap: int = 0,
    fields: str | Iterable[str] | None = None,
    pad: Pad = 0,
    tokenizer: str | None = None,
    seed: int = 0,
    index: IndexOption = "auto",
    growing: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
    uneven: str = "pad",
    errors: str = "raise",
    max_errors: int | float = 0.05,
    missing: str = "raise",
    verify: bool = True,
    block_size: int | str = "4MiB",
    window_size: int | str | None = None,
    storage_options: dict[str, Any] | None = None,
    retry_deadline: float = RETRY_DEADLINE,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Pipeline:
    """This rank's rows of a token set: dicts of `input_ids`, the set's other fields, `position_ids` and `segment_ids`.

        pipe = sf.tokens("tokens/web", 2048).shuffle().batch(8, collate=sf.packed_collate())

    The options that are not listed here are those of `shards`.

    Args:
        source: What `tokenize` wrote.
        length: The tokens in a row.
        overflow: "split" cuts the documents anywhere, and "fit" keeps them whole.
        too_long: With "fit", whether to "split", "drop" or "truncate" a document that is longer than a row.
        overlap: How many tokens of a row's end the next row starts with.
        fields: Make only these. `labels` are the tokens themselves, if the set has none.
        pad: The token of padding, or a dict with a value for some fields. `labels` get -100, and others 0.
        tokenizer: A name for the set's tokenizer, so that it mixes with other sets of that name.
    """
    options = Options(seed, rank, world_size, uneven, errors, max_errors)
    layout = RowLayout(
        check_int(length, "length"), check_int(overlap, "overlap", 0), check_overflow(overflow, too_long), too_long
    )
    if length > _LONGEST_ROW:
        raise ValueError(f"length may be at most {_LONGEST_ROW:,}, not {length:,}")
    if overlap >= length or (overlap and layout.fit):
        raise ValueError('overlap must be less than length, and applies only with overflow="split"')
    names = None if fields is None else listed(fields)
    if names is not None and set(names) <= {"position_ids", "segment_ids"}:
        raise ValueError(f'fields must name one of the set\'s own, such as "input_ids", and not only {names}')
    if not isinstance(tokenizer, str | None):
        raise TypeError("tokenizer is only a name here, since a token set is tokenized already")
    block_bytes = parse_size(block_size, "block_size")
    window_bytes = None if window_size is None else parse_size(window_size, "window_size")
    rows = RowSet(
        source,
        layout,
        names,
        tokenizer,
        index=index,
        missing=missing,
        verify=verify,
        storage_options=storage_options,
        retry_deadline=retry_deadline,
        cache_dir=cache_dir,
        cache_size=cache_size,
        limits=limits,
    )
    opened = TokenSource(rows, pad, block_bytes, window_bytes, one_of(growing, "growing", (False, True)))
    return Pipeline(Recipe(opened, options), f"tokens({rows.name!r}, {length})")


def from_dataset(
    dataset: Any,
    *,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    uneven: str = "pad",
    errors: str = "raise",
    max_errors: int | float = 0.05,
    batched: bool = False,
) -> Pipeline:
    """This rank's items of a map-style dataset, with the same splitting, stages and resuming as shards have.

    The options that are not listed here are those of `shards`.

    Args:
        dataset: Any object with `__len__` and `__getitem__`. A saved state knows it by its length alone.
        errors: As for `shards`, and it covers what `__getitem__` raises.
        batched: Fetch many items at once with `__getitems__`. Which come together depends on timing, so each must be
            what `__getitem__` gives, and not be padded to the others' length, say. A worker process goes back to
            `__getitem__` once that has drawn a random number, since each item has its own seed.
    """
    if not is_map_style(dataset) or isinstance(dataset, (str, bytes)):
        raise TypeError(f"from_dataset needs an object with __len__ and __getitem__, not a {type(dataset).__name__}")
    if one_of(batched, "batched", (False, True)) and not hasattr(dataset, "__getitems__"):
        raise TypeError(f"batched=True needs __getitems__, which a {type(dataset).__name__} does not have")
    recipe = Recipe(DatasetSource(dataset, batched), Options(seed, rank, world_size, uneven, errors, max_errors))
    return Pipeline(recipe, f"from_dataset({type(dataset).__name__})")


def mix(
    sources: Mapping[str, Pipeline],
    weights: Mapping[str, float] | None = None,
    seed: int = 0,
    *,
    exact: bool = False,
    schedule: Mapping[int, Mapping[str, float]] | None = None,
    max_epochs: float | Mapping[str, float] | None = None,
) -> Pipeline:
    """A blend of pipelines. Each item comes from one of them, by weight, and each of them repeats.

        blend = sf.mix({"web": web, "code": code}, {"web": 3, "code": 1}, exact=True)

    Args:
        sources: The pipelines by name. States are kept by name, so at a restart sources may be added.
        weights: By name, and equal by default. They may change at a restart.
        seed: Decides which source comes when.
        exact: Keep each source within a few items of its share over all ranks, and keep a known length known.
        schedule: `{items: weights}` changes the weights at that many items, counted over all ranks. Implies `exact`.
        max_epochs: A source retires after that many, and the mix ends when all have. One number, or a dict by name.
            Implies `exact`.
    """
    if (
        not isinstance(sources, Mapping)
        or not sources
        or not all(isinstance(k, str) and isinstance(p, Pipeline) for k, p in sources.items())
    ):
        raise TypeError("mix takes a dict from names to pipelines")
    checked = Weights.checked(sources, weights, exact, schedule, max_epochs)
    every = [pipe._recipe.options for pipe in sources.values()]
    if len({(options.rank or 0, options.world_size, options.uneven == "mask") for options in every}) > 1:
        raise ValueError('the sources of a mix must have the same rank and world_size, and all or none uneven="mask"')
    agreed = every[0].errors if len({options.errors for options in every}) == 1 else "raise"
    recipes = {name: pipe._recipe for name, pipe in sources.items()}
    for name, recipe in recipes.items():
        _warn_of_idle_repeat(name, recipe)
    warn_of_other_classes({f'the source "{name}"': pipe.classes for name, pipe in sources.items()})
    refuse_other_tokenizers(_tokenizers(recipes), SAME_TOKENIZER)
    if checked.exact:
        recipes = {name: without_last_repeats(recipe) for name, recipe in recipes.items()}
    blend = RunningMix(recipes, checked)
    text = ", ".join(f"{name!r}: {pipe!r}" for name, pipe in sources.items())
    return Pipeline(Recipe(blend, replace(every[0], seed=seed, errors=agreed)), f"mix({{{text}}})")


def _tokenizers(recipes: Mapping[str, Recipe]) -> Iterator[tuple[str, TokenizerName]]:
    for name, recipe in recipes.items():
        yield from _tokenizers(recipe.source.recipes)
        if recipe.source.tokenizer:
            yield f'the source "{name}"', recipe.source.tokenizer


def _warn_of_idle_repeat(name: str, recipe: Recipe) -> None:
    ends = [operation for operation in recipe.operations if isinstance(operation, (Repeat, Take))]
    if ends and isinstance(ends[-1], Repeat) and ends[-1].times:
        log.warning(
            'repeat(%d) does not cap the source "%s": a mix repeats each source for ever. Its weight sets how often '
            "it is seen, and max_epochs= caps it",
            ends[-1].times,
            name,
        )
