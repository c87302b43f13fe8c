"""`shardflow attach`: a side set, from tables or other shards."""

from typing import Annotated

from typer import Argument, Option

from shardflow.cli import parsing
from shardflow.cli.options import (
    Anonymous,
    Delimiter,
    Dest,
    Digits,
    Dtype,
    Encoding,
    Endpoint,
    Index,
    IndexedShards,
    Limit,
    Memory,
    NoHeader,
    On,
    Overwrite,
    Profile,
    Quoting,
    SkipMissing,
    View,
    Workers,
)
from shardflow.cli.wording import describe_samples
from shardflow.errors import printable


def attach(
    source: IndexedShards,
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
    dtype: Dtype = None,
    no_header: NoHeader = False,
    delimiter: Delimiter = None,
    quoting: Quoting = None,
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
        parsing.one_or_many(sides),
        on=on,
        fields=parsing.pairs(field, "--field") or None,
        missing=missing,
        view=view,
        digits=digits,
        part=parsing.part(part),
        workers=parsing.worker_count(workers),
        append=append,
        overwrite=overwrite,
        memory=memory,
        index=index or "auto",
        skip_missing=skip_missing,
        storage_options=parsing.storage_options(endpoint, profile, anonymous),
        limits=parsing.limits(limit),
        format=format,
        **parsing.given(header=False if no_header else None, delimiter=delimiter, quoting=quoting, encoding=encoding),
        **parsing.given(labels=labels, dtype=dtype),
    )
    if attached.matches:
        print(attached.matches)
    if attached.already_done:
        verb = "nothing to do: it already has"
    elif attached.finished:
        verb = "it has"
    else:
        verb = "wrote"
    line = f"{verb} values for {describe_samples(attached.samples, attached.shards, attached.bytes)}"
    if attached.missing:
        line += f", and none for {attached.missing:,}"
    if not attached.finished:
        line += "; other parts have not finished"
    print(printable(line))
