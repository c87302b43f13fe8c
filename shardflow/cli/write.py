"""`shardflow write`: any data set, into indexed shards."""

from typing import Annotated

from typer import Argument, Option

from shardflow.cli import parsing
from shardflow.cli.options import (
    Anonymous,
    AppendShards,
    Datasets,
    Delimiter,
    Dest,
    DryRun,
    Dtype,
    Encoding,
    Endpoint,
    Format,
    Header,
    Join,
    Key,
    Limit,
    OverwriteShards,
    Part,
    Profile,
    Quoting,
    Scheduler,
    ShuffleSeed,
    SkipMissing,
    Split,
    View,
    Workers,
)
from shardflow.cli.wording import describe_samples, describe_write


def write(
    sources: Annotated[list[str], Argument(metavar="SRC...", help="A folder, table, LMDB, HDF5 file, or TARs.")],
    dest: Dest,
    format: Format = None,
    split: Split = None,
    dry_run: DryRun = False,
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
    seed: ShuffleSeed = 0,
    max_side: Annotated[int | None, Option(metavar="PIXELS", help="Shrink larger images to this side.")] = None,
    quality: Annotated[int | None, Option(metavar="N", help="Of shrunk JPEG and WebP images. Default: 90.")] = None,
    key: Key = None,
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
    dtype: Dtype = None,
    header: Header = None,
    quoting: Quoting = None,
    delimiter: Delimiter = None,
    encoding: Encoding = None,
    value_field: Annotated[str | None, Option(metavar="FIELD", help="LMDB: the values' field. Default: bin.")] = None,
    dataset: Datasets = None,
    view: View = None,
    join: Join = None,
    errors: Annotated[str, Option(help="raise, or skip to list bad samples and go on.")] = "raise",
    skip_missing: SkipMissing = False,
    append: AppendShards = False,
    overwrite: OverwriteShards = False,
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

    options = parsing.given(
        split=split,
        labels=labels,
        classes=classes,
        key=key,
        fields=parsing.pairs(field, "--field") or None,
        files=parsing.pairs(file, "--file") or None,
        dtype=dtype,
        header=header,
        quoting=quoting,
        delimiter=delimiter,
        encoding=encoding,
        value_field=value_field,
        datasets=dataset or None,
        view=view,
        join=join or None,
        missing="skip" if skip_missing else None,
    )
    with parsing.pool_options(workers, scheduler) as pool:
        written = convert.write(
            parsing.one_or_many(sources),
            dest,
            format=format,
            max_bytes=max_bytes,
            max_samples=max_samples,
            shuffle=shuffle,
            seed=seed,
            max_side=max_side,
            quality=quality,
            errors=errors,
            part=parsing.part(part),
            append=append,
            overwrite=overwrite,
            dry_run=dry_run,
            storage_options=parsing.storage_options(endpoint, profile, anonymous),
            limits=parsing.limits(limit),
            **pool,
            **options,
        )
    if dry_run:
        return
    contents = describe_samples(written.samples, written.shards, written.bytes)
    print(describe_write(written, contents, is_part=bool(part)))
