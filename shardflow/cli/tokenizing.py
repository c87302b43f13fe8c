"""`shardflow tokenize`."""

from typing import Annotated, Any

from typer import Argument, Option

from shardflow.cli import common
from shardflow.cli.common import Anonymous, Endpoint, Join, Limit, Profile, Quoting, SkipMissing, View, Workers
from shardflow.cli.writing import Part, Scheduler, parse_part, pool_options


def tokenize(
    sources: Annotated[list[str], Argument(metavar="SRC...", help="Anything that `write` reads.")],
    dest: Annotated[str, Argument(metavar="DEST", help="A folder, local or in object storage.")],
    tokenizer: Annotated[str, Option(metavar="NAME", help="A Hugging Face name, or a tokenizer.json.")],
    text: Annotated[str, Option(metavar="NAME", help="The column, field or JSON member that has the text.")] = "text",
    eos: Annotated[
        str | None, Option(metavar="TOKEN", help="The id or token that ends a document, or none. Default: its own.")
    ] = None,
    format: Annotated[str | None, Option(help="folder, csv, tsv, jsonl, parquet, lmdb, hdf5 or tar.")] = None,
    split: Annotated[str | None, Option(metavar="NAME", help="Take only this split, or all to merge them.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say how SRC would be read, and write nothing.")] = False,
    max_bytes: Annotated[
        str | None, Option(metavar="SIZE", help="End a shard near this size. Default: 256MiB.")
    ] = None,
    max_samples: Annotated[int | None, Option(metavar="N", help="End a shard at this many documents.")] = None,
    shuffle: Annotated[bool, Option(help="Shuffle the documents globally.")] = False,
    seed: Annotated[int, Option(metavar="N", help="The shuffle's seed.")] = 0,
    key: Annotated[str | None, Option(metavar="COLUMN", help="Tables: the column of keys.")] = None,
    header: Annotated[bool | None, Option(help="CSV: with no header, the columns are 0, 1, 2 and so on.")] = None,
    quoting: Quoting = None,
    delimiter: Annotated[str | None, Option(help="CSV: default, whichever of , ; tab | fits.")] = None,
    encoding: Annotated[str | None, Option(help="CSV and JSON Lines: default, UTF-8.")] = None,
    dataset: Annotated[
        list[str] | None, Option(metavar="NAME", help="HDF5: take only these. LMDB: this named database.")
    ] = None,
    view: View = None,
    join: Join = None,
    errors: Annotated[str, Option(help="raise, or skip to list bad documents and go on.")] = "raise",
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
    """Turn text into a token set, for sf.tokens. After a kill, the same command goes on.

    \b
    Examples:
      shardflow tokenize fineweb/ s3://bucket/web --tokenizer openai-community/gpt2 --shuffle
      shardflow tokenize code.jsonl.zst tokens/code --tokenizer tokenizer.json --text content --eos '</s>'
    """
    from shardflow.writer.tokens import tokenize as tokenizing

    given = {
        "split": split,
        "key": key,
        "header": header,
        "quoting": quoting,
        "delimiter": delimiter,
        "encoding": encoding,
        "datasets": dataset or None,
        "view": view,
        "join": join or None,
        "missing": "skip" if skip_missing else None,
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    with pool_options(workers, scheduler) as pool:
        made = tokenizing.tokenize(
            common.one(sources),
            dest,
            tokenizer,
            text=text,
            eos=False if eos == "none" else int(eos) if eos and eos.isascii() and eos.isdigit() else eos,
            format=format,
            max_bytes=max_bytes,
            max_samples=max_samples,
            shuffle=shuffle,
            seed=seed,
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
    rest = f"; skipped {made.skipped:,}" if made.skipped else ""
    rest += "; when all parts are done, run `shardflow merge`" if part and not made.already_done else ""
    verb = "nothing to do: it already holds" if made.already_done else "wrote"
    print(f"{verb} {common.describe_tokens(made)}{rest}")
