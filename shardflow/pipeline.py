"""The Pipeline and its stage methods."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch.utils.data

from shardflow import webdataset_names
from shardflow.catalog.dataset import listed
from shardflow.compiler import compile_recipe
from shardflow.execute import chain
from shardflow.fields.aligned import Pad, pad_values
from shardflow.fields.aspects import AspectBuckets
from shardflow.graph.recipe import POLICIES, Grouped, Operation, Recipe, Shuffle, group_layout
from shardflow.graph.segment import name_of
from shardflow.limits import check_int, one_of, parse_size
from shardflow.passes.caller import calling_lines
from shardflow.passes.iterator import PipelineIterator
from shardflow.passes.lengths import known_length
from shardflow.passes.shared_epoch import SharedEpoch
from shardflow.plan.split import Layout
from shardflow.recipes import all_operations, lacks_segments, warn_of_lost_length, with_cache
from shardflow.sources.mixes.base import MixSource, without_last_repeats
from shardflow.sources.mixes.weights import check_items
from shardflow.stages.aspect import ChooseSize, bucket_number
from shardflow.stages.batch import Batch
from shardflow.stages.bucket import Bucket
from shardflow.stages.collate import Collate, Unbatch
from shardflow.stages.decode import Decode
from shardflow.stages.fields import KeyRange, Rename, ToTuple
from shardflow.stages.functions import Expand, Filter, Map, MapDict
from shardflow.stages.pack import Pack, check_overflow
from shardflow.stages.pack_samples import PackSamples
from shardflow.stages.packed_collate import packed_collate
from shardflow.stages.repeat import Repeat
from shardflow.stages.synced_bucket import SyncedBucket
from shardflow.stages.take import Take


def _function(value: Any, stage: str) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"{stage} takes a function, not {value!r}")
    return value


def _policy(errors: str | None) -> str | None:
    return errors if errors is None else one_of(errors, "errors", POLICIES)


class Pipeline(torch.utils.data.IterableDataset[Any]):
    """A frozen description of a stream, and a torch `IterableDataset`. Each stage method returns a new pipeline.

    `shards`, `tokens`, `from_dataset` and `mix` make one, and a `Loader` runs it. Wherever a field is named, "jpg;png"
    means the first one present. Many stages take these two options:

    `errors` is "raise", "skip" or "replace". It overrides the source's, and also covers exceptions in your function.

    `rng=True` gives your function a second argument: a NumPy generator that is seeded for that item.
    """

    def __init__(self, recipe: Recipe, text: str, epochs: SharedEpoch | None = None) -> None:
        self._recipe = recipe
        self._text = text
        self._epochs = epochs or SharedEpoch()
        self._trainer: Layout | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_trainer": group_layout()}

    def __repr__(self) -> str:
        return self._text

    def __getattr__(self, name: str) -> Any:
        if name in webdataset_names.REPLACEMENTS:
            raise AttributeError(f"{name}() is webdataset's; in shardflow use {webdataset_names.REPLACEMENTS[name]}")
        raise AttributeError(f"'Pipeline' object has no attribute {name!r}", name=name, obj=self)

    def _layout(self) -> Layout:
        return self._recipe.options.layout(self._trainer if torch.utils.data.get_worker_info() else None)

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        # Workers that each took a run of a counted mix would go through its schedule all at once.
        program = compile_recipe(self._recipe, may_count=not worker or worker.num_workers == 1)
        if worker and not worker.id and not (program.counted[-1] or program.endless[-1]):
            warn_of_lost_length(self._recipe)
        return PipelineIterator(program, self._layout(), self._epochs)

    @property
    def _has_own_rank(self) -> bool:
        """Whether the caller gave rank= and world_size=, so that the launcher's do not count."""
        return self._recipe.options.world_size is not None

    def _count_own_epochs(self) -> None:
        """For the writer: a pipeline that is built in a loop moves on an epoch, but a rerun needs the same order."""
        self._epochs = self._epochs.without_inherited()

    def _unpadded(self, layout: Layout) -> Iterator[Any]:
        """For the writer: a pass as that rank would make it, with no sample repeated to even out the ranks."""
        options = self._recipe.options
        if options.uneven == "pad" and layout.world_size > 1:
            options = replace(options, uneven="keep")
        return PipelineIterator(compile_recipe(replace(self._recipe, options=options)), layout, self._epochs)

    def __len__(self) -> int:
        """Items in this rank's pass. TypeError where that depends on the data."""
        return known_length(compile_recipe(self._recipe), self._layout())

    def __bool__(self) -> bool:
        return True

    @property
    def _endless(self) -> bool:
        return compile_recipe(self._recipe).endless[-1]

    @property
    def classes(self) -> list[str] | None:
        """The class names in the manifest, if it has any."""
        return self._recipe.source.classes

    def epochs_after(self, items: int) -> dict[str, float | None]:
        """For a mix: how many epochs of each source its first `items` take, counted over all ranks. Nothing is read.

        None for a source whose length depends on the data. One with its own `take` is measured as on one rank.
        """
        source = self._recipe.source
        if not isinstance(source, MixSource):
            raise TypeError("epochs_after is for a pipeline that starts with sf.mix")
        sizes = {}
        for name, recipe in source.recipes.items():
            length = chain.length(compile_recipe(without_last_repeats(recipe)), Layout(0, 1))
            sizes[name] = length if isinstance(length, int) else None
        return source.weights.epochs_after(check_items(items, "items"), sizes)

    def set_epoch(self, epoch: int) -> None:
        """Set the next pass's epoch, when iterating directly or under torch's DataLoader. A Loader counts its own.

        It also holds for the pipelines that are built from this one afterwards.
        """
        self._epochs.set(check_int(epoch, "epoch", 0))

    def _then(self, operation: Operation, text: str | None = None) -> "Pipeline":
        return self._with((*self._recipe.operations, operation), text or repr(operation))

    def _with(self, operations: tuple[Operation, ...], text: str) -> "Pipeline":
        code = getattr(getattr(operations[-1], "function", None), "__code__", None)  # lambdas all print alike
        epochs = self._epochs.derived((text, code, calling_lines()))
        return Pipeline(replace(self._recipe, operations=operations), f"{self._text}.{text}", epochs)

    def shuffle(self, n: int | None = None) -> "Pipeline":
        """Shuffle anew each epoch. The first shuffle reorders the reads themselves, wherever it stands.

        `n` widens the window of mixed samples to at least n. After a stage that makes new items, such as `flat_map`,
        it is the size of a buffer.
        """
        return self._then(Shuffle(n if n is None else check_int(n, "shuffle's size")), f"shuffle({n or ''})")

    def decode(
        self,
        *handlers: Any,
        only: str | Iterable[str] | None = None,
        allow_pickle: bool = False,
        errors: str | None = None,
        **decoders: Any,
    ) -> "Pipeline":
        """Decode fields by their extension. Images become uint8 RGB tensors, CHW, and unknown fields stay bytes.

        After `batch`, `bucket` or `pack_samples`, it decodes the samples of each batch.

        Args:
            *handlers: Dicts of decoders by field, or webdataset's handlers and image specs. A pattern such as "*.jpg"
                names any number of fields.
            only: Of the fields that have no decoder of their own, decode only these.
            allow_pickle: Unpickle fields that need it. That can run code, so the data must be trusted.
            **decoders: A field's own decoder: one from `sf.image`, `sf.video` or `sf.audio`, a function of the bytes,
                an extension to decode it as, or None to leave it.
        """
        earlier = all_operations(self._recipe)
        renames = (operation.names for operation in earlier if isinstance(operation, Rename))
        stage = Decode.build(handlers, decoders, only, allow_pickle, _policy(errors)).after(renames)
        choosers = [operation for operation in earlier if isinstance(operation, ChooseSize)]
        if choosers:
            stage.check_buckets(choosers[-1].buckets)
        last = self._recipe.operations[-1] if self._recipe.operations else None
        if not isinstance(last, Grouped):
            return self._then(stage)
        hoisted = (stage, last) if isinstance(last.step, Batch) else (last._replace(before=(*last.before, stage)),)
        return self._with((*self._recipe.operations[:-1], *hoisted), repr(stage))

    def cache(self, size: int | str) -> "Pipeline":
        """Keep up to `size` bytes of the images, sound and video that the `decode` before it makes, for all workers.

        No batch changes: random decoders, your own functions and later stages all run anew each time.
        """
        operations = with_cache(self._recipe.operations, parse_size(size, "size"))
        return self._with(operations, f"cache({size!r})")

    def map(self, fn: Callable[..., Any], *, rng: bool = False, errors: str | None = None) -> "Pipeline":
        """Replace each item by `fn(item)`."""
        return self._then(Map(_function(fn, "map"), _policy(errors), rng))

    def map_dict(
        self, functions: Mapping[str, Any] | None = None, /, *, errors: str | None = None, **named: Any
    ) -> "Pipeline":
        """Replace each named field by its function of it: `map_dict(txt=tokenize)`.

        The dict `functions` serves for names such as "jpg;png".
        """
        every = {field: _function(fn, "map_dict") for field, fn in {**(functions or {}), **named}.items()}
        return self._then(MapDict(every, _policy(errors)))

    def filter(self, fn: Callable[..., Any], *, rng: bool = False, errors: str | None = None) -> "Pipeline":
        """Keep the items for which `fn(item)` is true. The pipeline's length is then unknown."""
        return self._then(Filter(_function(fn, "filter"), _policy(errors), rng))

    def flat_map(self, fn: Callable[..., Iterable[Any]], *, rng: bool = False, errors: str | None = None) -> "Pipeline":
        """Replace each item by all those of `fn(item)`, a list or generator. The pipeline's length is then unknown."""
        return self._then(Expand(_function(fn, "flat_map"), _policy(errors), rng))

    def rename(
        self, names: Mapping[str, str] | None = None, /, *, keep: bool = True, errors: str | None = None, **named: str
    ) -> "Pipeline":
        """Give fields new names, as `named` arguments or in the dict `names`: `rename(image="jpg;png")`.

        With `keep=False`, the other fields are left out.
        """
        every = {**(names or {}), **named}
        if not all(isinstance(old, str) for old in every.values()):
            raise TypeError(f'rename takes new="old" pairs of field names, not {every}')
        return self._then(Rename(every, keep, _policy(errors)))

    def to_tuple(self, *fields: str, errors: str | None = None) -> "Pipeline":
        """Replace each sample by a tuple of these fields. One string may name several, with spaces between."""
        if not fields or not all(isinstance(field, str) and field.strip() for field in fields):
            raise TypeError(f"to_tuple takes field names, not {fields}")
        return self._then(ToTuple(tuple(fields[0].split()) if len(fields) == 1 else fields, _policy(errors)))

    def batch(self, n: int, drop_last: bool = False, collate: Callable[[list[Any]], Any] | None = None) -> "Pipeline":
        """Collate `n` items at a time, as torch does, except that tuples stay tuples and decoded JSON stays a list.

        `drop_last` leaves out a shorter last batch. `collate` is a function that makes a batch from a list of items.
        """
        step = Batch(check_int(n, "the batch size"), one_of(drop_last, "drop_last", (False, True)))
        if isinstance(collate, packed_collate) and lacks_segments(self._recipe):
            raise ValueError('packed_collate needs "segment_ids", to tell documents from padding; add them to fields=')
        arguments = [str(n)]
        if drop_last:
            arguments.append("drop_last=True")
        if collate:
            arguments.append(f"collate={name_of(collate)}")
        text = f"batch({', '.join(arguments)})"
        return self._then(Grouped(step, Collate(collate and _function(collate, "collate"))), text)

    def unbatch(self) -> "Pipeline":
        """Take each batch apart into its items."""
        return self._then(Unbatch())

    def take(self, n: int) -> "Pipeline":
        """The first n items of each rank's pass."""
        return self._then(Take(check_int(n, "take's count")), f"take({n})")

    def repeat(self, times: int | None = None) -> "Pipeline":
        """Run through the data that many `times` in one pass, or for ever."""
        return self._then(Repeat(times if times is None else check_int(times, "times")), f"repeat({times or ''})")

    def split(self, *shares: float, salt: str = "") -> tuple["Pipeline", ...]:
        """Divide samples by a hash of their key, into these `shares`: `train, val = pipe.split(0.99, 0.01)`.

        A key stays in its part whatever the seed, the sharding or the other data. Another `salt` gives an independent
        split. Each part reads all shards and has an unknown length, so put this before `decode`.
        """
        if len(shares) < 2 or min(shares) <= 0 or not math.isclose(sum(shares), 1):
            raise ValueError(f"split takes two or more positive shares that add up to 1, not {shares}")
        edges = [0.0, *itertools.accumulate(shares[:-1]), 1.0]
        parts = tuple(self._then(KeyRange(low, high, salt)) for low, high in itertools.pairwise(edges))
        compile_recipe(parts[0]._recipe)  # refuses now what it cannot split
        return parts

    def pack(
        self,
        length: int,
        field: str | Sequence[str] | None = None,
        eos: int | None = None,
        overflow: str = "split",
        *,
        buffer: int | None = None,
        pad: Pad = 0,
        too_long: str = "split",
    ) -> "Pipeline":
        """Pack token sequences into dicts of int64 rows: `field`, `position_ids` and `segment_ids`.

        Args:
            length: The tokens in a row.
            field: One field, or several of one length, the tokens first. Without it, items are sequences or have one
                field.
            eos: A token that is appended to each document.
            overflow: "split" lays the documents end to end and cuts anywhere. "fit" fills each row with whole ones.
            buffer: With "fit", the documents to choose among, by default 256.
            pad: The token of padding, or a dict with a value for some fields. Padding has segment 0.
            too_long: With "fit", whether to "split", "drop" or "truncate" a document that is longer than a row.
        """
        fit = check_overflow(overflow, too_long)
        if buffer is not None and not fit:
            raise ValueError('buffer applies only with overflow="fit"')
        fields = tuple(listed(field)) if field else ()
        names = [name.split(";")[0] for name in fields]
        if len({*names, "position_ids", "segment_ids"}) < len(names) + 2:
            raise ValueError(f"pack takes each field once, and makes position_ids and segment_ids itself; got {names}")
        step = Pack(
            check_int(length, "length"),
            fields,
            eos if eos is None else check_int(eos, "eos", -(2**63)),
            fit,
            check_int(256 if buffer is None else buffer, "buffer"),
            tuple(pad_values(pad, names or ["tokens"])),
            too_long,
        )
        return self._then(step, step.signature())

    def pack_samples(
        self,
        cost: Callable[[Any], float],
        budget: float,
        *,
        buffer: int = 256,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> "Pipeline":
        """Make lists of whole samples whose `cost(sample)` adds up to at most `budget`, out of the next `buffer`.

        `collate` is called on each list. `cost` runs in the training process, so keep it cheap, and put `decode` after
        this stage. A sample that is over the budget by itself is an error.
        """
        if not isinstance(budget, numbers.Real) or not 0 < budget < math.inf:
            raise ValueError(f"budget must be a positive number, not {budget!r}")
        step = PackSamples(_function(cost, "pack_samples"), float(budget), check_int(buffer, "buffer"))
        grouped = Grouped(step, Collate(_function(collate or list, "collate")))
        return self._then(grouped, f"pack_samples({name_of(cost)}, {budget})")

    def bucket(
        self,
        cost: Callable[[Any], float] | None = None,
        budget: float | None = None,
        *,
        key: Callable[[Any], Any] | None = None,
        size: int | None = None,
        buffer: int = 4096,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        sync: bool = False,
    ) -> "Pipeline":
        """Batch items that are alike: of similar `cost(item)`, or with equal `key(item)`, or both.

        `cost` and `key` run in the training process, so keep them cheap, and put `decode` after this stage.

        Args:
            cost: Gives an item's length, in any unit.
            budget: A batch is full when its count times its largest cost would pass this.
            key: Gives any label. It may also be an `sf.image.AspectBuckets`.
            size: A batch is full at this many items.
            buffer: Once this many items wait, the fullest bucket goes early.
            drop_last: Leave out what still waits at the end.
            collate: As for `batch`.
            sync: All ranks draw the same bucket at a step where they can.
        """
        if not (cost or key) or (budget is None and size is None) or not (budget is None or (cost and budget > 0)):
            raise ValueError("bucket needs cost= or key=, and size= or (with cost) a positive budget=")
        source = self
        label = f"bucket({name_of(cost or key)})"
        if isinstance(key, AspectBuckets):
            source = self._then(ChooseSize(key, self._recipe.source.limits), "aspects()")
            key = bucket_number
        for function in (cost, key, collate):
            if function:
                _function(function, "bucket")
        kind = SyncedBucket if one_of(sync, "sync", (False, True)) else Bucket
        step = kind(
            cost,
            key,
            budget,
            size if size is None else check_int(size, "size"),
            check_int(buffer, "buffer"),
            drop_last,
        )
        grouped = Grouped(step, Collate(collate))
        return self._with((*source._recipe.operations, grouped), label)
