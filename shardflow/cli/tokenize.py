"""`shardflow tokenize`: text, into a token set."""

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
from shardflow.cli.wording import describe_tokens, describe_write


def tokenize(
    sources: Annotated[list[str], Argument(metavar="SRC...", help="Anything that `write` reads.")],
    dest: Dest,
    tokenizer: Annotated[str, Option(metavar="NAME", help="A Hugging Face name, or a tokenizer.json.")],
    text: Annotated[str, Option(metavar="NAME", help="The column, field or JSON member that has the text.")] = "text",
    eos: Annotated[
        str | None, Option(metavar="TOKEN", help="The id or token that ends a document, or none. Default: its own.")
    ] = None,
    format: Format = None,
    split: Split = None,
    dry_run: DryRun = False,
    max_bytes: Annotated[
        str | None, Option(metavar="SIZE", help="End a shard near this size. Default: 256MiB.")
    ] = None,
    max_samples: Annotated[int | None, Option(metavar="N", help="End a shard at this many documents.")] = None,
    shuffle: Annotated[bool, Option(help="Shuffle the documents globally.")] = False,
    seed: ShuffleSeed = 0,
    key: Key = None,
    header: Header = None,
    quoting: Quoting = None,
    delimiter: Delimiter = None,
    encoding: Encoding = None,
    dataset: Datasets = None,
    view: View = None,
    join: Join = None,
    errors: Annotated[str, Option(help="raise, or skip to list bad documents and go on.")] = "raise",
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
    """Turn text into a token set, for sf.tokens. After a kill, the same command goes on.

    \b
    Examples:
      shardflow tokenize fineweb/ s3://bucket/web --tokenizer openai-community/gpt2 --shuffle
      shardflow tokenize code.jsonl.zst tokens/code --tokenizer tokenizer.json --text content --eos '</s>'
    """
    from shardflow.writer.tokens import tokenize as tokenizing

    options = parsing.given(
        split=split,
        key=key,
        header=header,
        quoting=quoting,
        delimiter=delimiter,
        encoding=encoding,
        datasets=dataset or None,
        view=view,
        join=join or None,
        missing="skip" if skip_missing else None,
    )
    with parsing.pool_options(workers, scheduler) as pool:
        made = tokenizing.tokenize(
            parsing.one_or_many(sources),
            dest,
            tokenizer,
            text=text,
            eos=_parse_eos(eos),
            format=format,
            max_bytes=max_bytes,
            max_samples=max_samples,
            shuffle=shuffle,
            seed=seed,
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
    print(describe_write(made, describe_tokens(made), is_part=bool(part)))


def _parse_eos(text: str | None) -> int | str | None:
    if text == "none":
        return False
    if text and text.isascii() and text.isdigit():
        return int(text)
    return text
