"""What all commands share: their options, and the reading of them."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from shardflow.limits import Limits, format_size, one_of

if TYPE_CHECKING:
    from shardflow.writer.tokens.tokenize import Tokenized

Sources = Annotated[list[str], Argument(metavar="SRC...", help="A folder, manifest, file, brace pattern or glob.")]
Endpoint = Annotated[
    str | None, Option("--endpoint-url", "--endpoint", metavar="URL", help="An S3 server other than AWS.")
]
Profile = Annotated[str | None, Option("--profile", metavar="NAME", help="An AWS profile.")]
Anonymous = Annotated[bool, Option("--anonymous", "--anon", help="Use object storage without credentials.")]
Limit = Annotated[list[str] | None, Option("--limit", metavar="NAME=SIZE", help="Change a limit, as in member=8GiB.")]
Index = Annotated[str | None, Option("--index", metavar="URL", help="An index that is kept elsewhere.")]
View = Annotated[str | None, Option("--view", metavar="URL", help="Read through this view, which `select` wrote.")]
Join = Annotated[list[str] | None, Option("--join", metavar="URL", help="Add this side set's fields. May be repeated.")]
SkipMissing = Annotated[bool, Option("--skip-missing", help="Go on without shards that do not exist.")]
Workers = Annotated[int | None, Option("--workers", min=0, metavar="N", help="Default: one for each core.")]
Quoting = Annotated[
    bool | None, Option(help="CSV: whether quotes enclose cells, or are text. Default: found out for tabs and bars.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def storage_options(endpoint: str | None, profile: str | None, anonymous: bool) -> dict[str, Any]:
    if profile and anonymous:
        raise ValueError("--profile and --anonymous exclude each other")
    given = {"endpoint_url": endpoint, "profile": profile, "anon": anonymous}
    others = {"gs": {"token": "anon"}, "az": {"anon": True}, "hf": {"token": False}} if anonymous else {}
    return {"s3": {name: value for name, value in given.items() if value}, **others}


def pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    found = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals) or name in found:
            raise ValueError(f"{flag} takes NAME=VALUE, with each name once, not {text!r}")
        found[name] = value
    return found


def limits(texts: list[str] | None, **defaults: int) -> Limits:
    given: dict[str, Any] = pairs(texts, "--limit")
    for name in given:
        one_of(name, "a limit's name", [field.name for field in dataclasses.fields(Limits)])
    return Limits(**{**defaults, **given})


def worker_count(workers: int | None) -> int:
    from shardflow.pools.cores import cores_per_rank

    return cores_per_rank() if workers is None else workers


def one(sources: list[str]) -> str | list[str]:
    return sources[0] if len(sources) == 1 else sources


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most] + "..."


def describe_tokens(made: "Tokenized") -> str:
    counts = f"{plural(made.tokens, 'token')} of {plural(made.documents, 'document')}"
    return f"{counts} in {plural(made.shards, 'shard')} ({format_size(made.bytes)})"
