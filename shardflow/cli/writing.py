"""The commands that write: write, index and merge."""

import contextlib
import re
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from shardflow.cli import common
from shardflow.cli.common import (
    Anonymous,
    Endpoint,
    Join,
    Limit,
    Profile,
    Quoting,
    SkipMissing,
    Sources,
    View,
    Workers,
    plural,
)
from shardflow.errors import ShardflowError
from shardflow.limits import format_size

Part = Annotated[str | None, Option("--part", metavar="I/N", help="Do part I of N, counted from 0; then run `merge`.")]
Scheduler = Annotated[str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")]


def parse_part(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text.strip())):
        raise ValueError(f"--part takes I/N, such as 0/8, not {text!r}")
    return int(match[1]), int(match[2])


@contextlib.contextmanager
def pool_options(workers: int | None, scheduler: str | None) -> Iterator[dict[str, Any]]:
    if not scheduler:
        yield {"workers": common.worker_count(workers)}
        return
    from shardflow.fields.base import extra

    distributed = extra("distributed", "dask", "--scheduler")
    with distributed.Client(scheduler, timeout=15) as client:
        try:
            yield {"executor": client.get_executor(pure=False), "workers": workers or sum(client.nthreads().values())}
        except distributed.KilledWorker as error:
            raise ShardflowError(f"Dask workers keep dying on one task ({error})") from None


def _report(verb: str, samples: int, shards: int, size: int, rest: str = "") -> None:
    print(f"{verb} {plural(samples, 'sample')} in {plural(shards, 'shard')} ({format_size(size)}){rest}")


def write(
    sources: Annotated[list[str], Argument(metavar="SRC...", help="A folder, table, LMDB, HDF5 file, or TARs.")],
    dest: Annotated[str, Argument(metavar="DEST", help="A folder, local or in object storage.")],
    format: Annotated[str | None, Option(help="folder, csv, tsv, jsonl, parquet, lmdb, hdf5 or tar.")] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="Take only this split, or all to merge them.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say how SRC would be read, and write nothing.")] = False,
    labels: Annotated[
        str | None, Option(help="folders: each top folder is a class. names: cls cells are names.")
    ] = None,
    classes: Annotated[
        str | None,
        Option(metavar="NAMES", help="The classes in order: another data set, a file of names, a,b or 0..9."),
    ] = None,
    max_bytes: Annotated[str | None, Option(metavar="SIZE", help="End a shard at this size. Default: 256MiB.")] = None,
    max_samples: Annotated[int | None, Option(metavar="N", help="End a shard at this many samples.")] = None,
    shuffle: Annotated[bool | None, Option(help="Shuffle globally. Default: only for folders.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The shuffle's seed.")] = 0,
    max_side: Annotated[int | None, Option(metavar="PIXELS", help="Shrink larger images to this side.")] = None,
    quality: Annotated[int | None, Option(metavar="N", help="Of shrunk JPEG and WebP images. Default: 90.")] = None,
    key: Annotated[str | None, Option(metavar="COLUMN", help="Tables: the column of keys.")] = None,
    field: Annotated[
        list[str] | None, Option(metavar="FIELD=COLUMNS", help="Tables: txt=caption, npy=a..d, json=*.")
    ] = None,
    file: Annotated[
        list[str] | None,
        Option(
            metavar="FIELD=COLUMN",
            help="Tables: the files it names, also wav=clips/{id}.wav. Folders: jpg=images/*.jpg.",
        ),
    ] = None,
    dtype: Annotated[str | None, Option(help="Tables: the type of npy fields. Default: float32.")] = None,
    header: Annotated[bool | None, Option(help="CSV: with no header, the columns are 0, 1, 2 and so on.")] = None,
    quoting: Quoting = None,
    delimiter: Annotated[str | None, Option(help="CSV: default, whichever of , ; tab | fits.")] = None,
    encoding: Annotated[str | None, Option(help="CSV and JSON Lines: default, UTF-8.")] = None,
    value_field: Annotated[str | None, Option(metavar="FIELD", help="LMDB: the values' field. Default: bin.")] = None,
    dataset: Annotated[
        list[str] | None, Option(metavar="NAME", help="HDF5: take only these. LMDB: this named database.")
    ] = None,
    view: View = None,
    join: Join = None,
    errors: Annotated[str, Option(help="raise, or skip to list bad samples and go on.")] = "raise",
    skip_missing: SkipMissing = False,
    append: Annotated[bool, Option("--append", help="Add to the shards in DEST.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the shards in DEST.")] = False,
    workers: Workers = None,
    part: Part = None,
    scheduler: Scheduler = None,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Turn a data set into indexed shards. After a kill, the same command goes on.

    \b
    Examples:
      shardflow write photos/ s3://bucket/train --labels folders --max-side 512
      shardflow write photos/val shards/val --classes shards/train
      shardflow write hub-download/ shards/ --split train --dry-run
      shardflow write pairs.csv shards/ --file jpg=path --field txt=caption
      shardflow write iris.csv shards/ --no-header --field npy=0..3 --field cls=4
      shardflow write 'old/*.tar.gz' shards/ --shuffle
    """
    from shardflow.writer import convert

    given = {
        "split": split,
        "labels": labels,
        "classes": classes,
        "key": key,
        "fields": common.pairs(field, "--field") or None,
        "files": common.pairs(file, "--file") or None,
        "dtype": dtype,
        "header": header,
        "quoting": quoting,
        "delimiter": delimiter,
        "encoding": encoding,
        "value_field": value_field,
        "datasets": dataset or None,
        "view": view,
        "join": join or None,
        "missing": "skip" if skip_missing else None,
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    with pool_options(workers, scheduler) as pool:
        written = convert.write(
            common.one(sources),
            dest,
            format=format,
            max_bytes=max_bytes,
            max_samples=max_samples,
            shuffle=shuffle,
            seed=seed,
            max_side=max_side,
            quality=quality,
            errors=errors,
            part=parse_part(part),
            append=append,
            overwrite=overwrite,
            dry_run=dry_run,
            storage_options=common.storage_options(endpoint, profile, anonymous),
            limits=common.limits(limit),
            **pool,
            **options,
        )
    if dry_run:
        return
    rest = f"; skipped {written.skipped:,}" if written.skipped else ""
    rest += "; when all parts are done, run `shardflow merge`" if part and not written.already_done else ""
    _report("nothing to do: it already holds" if written.already_done else "wrote", *written[:3], rest)


def index(
    sources: Sources,
    out: Annotated[str | None, Option(metavar="URL", help="Keep the index here, for read-only shards.")] = None,
    skip_missing: SkipMissing = False,
    workers: Workers = None,
    part: Part = None,
    scheduler: Scheduler = None,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Write indexes and a manifest for existing shards, which stay as they are.

    \b
    Examples:
      shardflow index 's3://bucket/train-{0000..0999}.tar'
      shardflow index s3://public/data --anonymous --out ~/indexes/data
    """
    from shardflow.storage.store import Storage
    from shardflow.writer import indexing

    storage = Storage(common.storage_options(endpoint, profile, anonymous))
    with pool_options(workers, scheduler) as pool:
        entries = indexing.index(
            sources, storage, common.limits(limit), out=out, skip_missing=skip_missing, part=parse_part(part), **pool
        )
    rest = "; when all parts are done, run `shardflow merge`" if part else ""
    _report("indexed", sum(e["samples"] for e in entries), len(entries), sum(e["size"] for e in entries), rest)


def merge(
    dest: Annotated[str, Argument(metavar="DEST", help="The folder that the parts wrote to.")],
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Write the manifest once all --part jobs of a write or an index are done.

    \b
    Example:
      shardflow write photos/ shards/ --part $SLURM_ARRAY_TASK_ID/8
      shardflow merge shards/
    """
    from shardflow.storage.store import Storage
    from shardflow.writer import indexing
    from shardflow.writer.tokens.tokenize import count_tokens

    entries = indexing.merge(dest, Storage(common.storage_options(endpoint, profile, anonymous))).shards
    if entries and all("tokens" in entry for entry in entries):
        print(f"merged {common.describe_tokens(count_tokens(entries))}")
        return
    _report("merged", sum(e["samples"] for e in entries), len(entries), sum(e["size"] for e in entries))
