"""The commands that make views and side sets: select and attach."""

from typing import Annotated, Any

from typer import Argument, Option

from shardflow.cli import common
from shardflow.cli.common import Anonymous, Endpoint, Index, Join, Limit, Profile, SkipMissing, View, Workers, plural
from shardflow.cli.writing import parse_part
from shardflow.errors import printable
from shardflow.limits import format_size

Source = Annotated[str, Argument(metavar="SRC", help="Indexed shards: a folder, manifest, brace pattern or glob.")]
Dest = Annotated[str, Argument(metavar="DEST", help="A folder, local or in object storage.")]
On = Annotated[str, Option(metavar="COLUMN", help="The tables' column of keys.")]
Digits = Annotated[int | None, Option(min=1, metavar="N", help="Pad shorter keys with zeros, as in 000000017.")]
Memory = Annotated[str, Option(metavar="SIZE", help="For matching keys; beyond it, TMPDIR is used.")]
NoHeader = Annotated[bool, Option("--no-header", help="CSV: the columns are 0, 1, 2 and so on.")]
Delimiter = Annotated[str | None, Option(help="CSV: default, whichever of , ; tab | fits.")]
Encoding = Annotated[str | None, Option(help="CSV and JSON Lines: default, UTF-8.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is in DEST.")]


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def select(
    source: Source,
    dest: Dest,
    where: Annotated[str | None, Option(metavar="SQL", help="Keep the samples for which this is true.")] = None,
    table: Annotated[
        list[str] | None,
        Option(metavar="URL", help="Parquet, CSV or JSON Lines. Default: the samples' key, cls and json."),
    ] = None,
    on: On = "key",
    keys: Annotated[str | None, Option(metavar="FILE", help="Keep only these: a key on each line, or a table.")] = None,
    exclude: Annotated[str | None, Option(metavar="FILE", help="Leave out these keys.")] = None,
    fraction: Annotated[float | None, Option(metavar="SHARE", help="Keep a random share, such as 0.05.")] = None,
    weight: Annotated[str | None, Option(metavar="SQL", help="How often a sample comes in an epoch.")] = None,
    balance: Annotated[str | None, Option(metavar="COLUMN", help="Give this column's values equal shares.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The fraction's seed.")] = 0,
    digits: Digits = None,
    join: Join = None,
    errors: Annotated[str, Option(help="raise, or skip samples whose own metadata is bad.")] = "raise",
    format: Annotated[str | None, Option(help="Of the table: parquet, csv, tsv or jsonl.")] = None,
    no_header: NoHeader = False,
    delimiter: Delimiter = None,
    quoting: common.Quoting = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    memory: Memory = "1GiB",
    index: Index = None,
    skip_missing: SkipMissing = False,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Write a view: which samples to read, and how often. The shards stay as they are.

    \b
    Examples:
      shardflow select s3://b/laion views/pretty --table 's3://b/laion/*.parquet' --where 'aesthetic > 6'
      shardflow select shards/ views/small --fraction 0.05 --exclude duplicates.txt
      shardflow select shards/ views/even --balance cls
    """
    from shardflow.derived.select import select

    selected = select(
        source,
        dest,
        where=where,
        table=common.one(table) if table else None,
        on=on,
        keys=keys,
        exclude=exclude,
        fraction=fraction,
        weight=weight,
        balance=balance,
        seed=seed,
        digits=digits,
        join=join,
        errors=errors,
        overwrite=overwrite,
        memory=memory,
        index=index or "auto",
        skip_missing=skip_missing,
        storage_options=common.storage_options(endpoint, profile, anonymous),
        limits=common.limits(limit),
        format=format,
        **_given(header=False if no_header else None, delimiter=delimiter, quoting=quoting, encoding=encoding),
    )
    for option, matches in selected.matches.items():
        print(f"--{option}: {matches}")
    epoch = f"; an epoch has {selected.epoch:,}" if selected.epoch != selected.samples else ""
    print(f"chose {selected.samples:,} of {plural(selected.of, 'sample')}{epoch}")


def attach(
    source: Source,
    dest: Dest,
    sides: Annotated[list[str], Argument(metavar="SIDE...", help="Tables or shards with the new values.")],
    on: On = "key",
    field: Annotated[
        list[str] | None, Option(metavar="FIELD=COLUMNS", help="As in txt=caption. Default: all, by their names.")
    ] = None,
    missing: Annotated[str, Option(help="raise, or keep samples that get no value.")] = "raise",
    view: View = None,
    digits: Digits = None,
    format: Annotated[str | None, Option(help="Of SIDE: parquet, csv, tsv, jsonl or tar.")] = None,
    labels: Annotated[str | None, Option(help="names: cls cells are names.")] = None,
    dtype: Annotated[str | None, Option(help="Tables: the type of npy fields. Default: float32.")] = None,
    no_header: NoHeader = False,
    delimiter: Delimiter = None,
    quoting: common.Quoting = None,
    encoding: Encoding = None,
    append: Annotated[bool, Option("--append", help="Keep what is in DEST, and write only for new shards.")] = False,
    overwrite: Overwrite = False,
    workers: Workers = None,
    part: Annotated[str | None, Option("--part", metavar="I/N", help="Do part I of N, counted from 0.")] = None,
    memory: Memory = "1GiB",
    index: Index = None,
    skip_missing: SkipMissing = False,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Write a side set: new fields for the samples of SRC, matched by key. After a kill, the same command goes on.

    \b
    Examples:
      shardflow attach s3://b/laion s3://b/recaptions recaptions.parquet --field txt=caption
      shardflow attach shards/ masks/ 'delivery/*.tar' --missing keep
    """
    from shardflow.derived.attach import attach

    attached = attach(
        source,
        dest,
        common.one(sides),
        on=on,
        fields=common.pairs(field, "--field") or None,
        missing=missing,
        view=view,
        digits=digits,
        part=parse_part(part),
        workers=common.worker_count(workers),
        append=append,
        overwrite=overwrite,
        memory=memory,
        index=index or "auto",
        skip_missing=skip_missing,
        storage_options=common.storage_options(endpoint, profile, anonymous),
        limits=common.limits(limit),
        format=format,
        **_given(header=False if no_header else None, delimiter=delimiter, quoting=quoting, encoding=encoding),
        **_given(labels=labels, dtype=dtype),
    )
    if attached.matches:
        print(attached.matches)
    verb = "nothing to do: it already has" if attached.already_done else "it has" if attached.finished else "wrote"
    rest = f", and none for {attached.missing:,}" if attached.missing else ""
    rest += "" if attached.finished else "; other parts have not finished"
    shards = f"{plural(attached.shards, 'shard')} ({format_size(attached.bytes)})"
    print(printable(f"{verb} values for {plural(attached.samples, 'sample')} in {shards}{rest}"))
