"""From the values of shared options to the arguments that the library takes."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shardflow.errors import ShardflowError
from shardflow.limits import Limits, one_of

if TYPE_CHECKING:
    from shardflow.catalog.dataset import ShardSet


def given(**options: Any) -> dict[str, Any]:
    """Without those that were left out, so that the library's defaults hold."""
    return {name: value for name, value in options.items() if value is not None}


def one_or_many(sources: list[str]) -> str | list[str]:
    return sources[0] if len(sources) == 1 else sources


def pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    found = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals) or name in found:
            raise ValueError(f"{flag} takes NAME=VALUE, with each name once, not {text!r}")
        found[name] = value
    return found


def part(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text.strip())):
        raise ValueError(f"--part takes I/N, such as 0/8, not {text!r}")
    return int(match[1]), int(match[2])


def storage_options(endpoint: str | None, profile: str | None, anonymous: bool) -> dict[str, Any]:
    if profile and anonymous:
        raise ValueError("--profile and --anonymous exclude each other")
    named = {"endpoint_url": endpoint, "profile": profile, "anon": anonymous}
    others = {"gs": {"token": "anon"}, "az": {"anon": True}, "hf": {"token": False}} if anonymous else {}
    return {"s3": {name: value for name, value in named.items() if value}, **others}


def limits(texts: list[str] | None, **defaults: int) -> Limits:
    named: dict[str, Any] = pairs(texts, "--limit")
    for name in named:
        one_of(name, "a limit's name", [field.name for field in dataclasses.fields(Limits)])
    return Limits(**{**defaults, **named})


def worker_count(workers: int | None) -> int:
    from shardflow.pools.cores import cores_per_rank

    return cores_per_rank() if workers is None else workers


@contextlib.contextmanager
def pool_options(workers: int | None, scheduler: str | None) -> Iterator[dict[str, Any]]:
    if not scheduler:
        yield {"workers": worker_count(workers)}
        return
    from shardflow.fields.base import extra

    distributed = extra("distributed", "dask", "--scheduler")
    with distributed.Client(scheduler, timeout=15) as client:
        try:
            yield {"executor": client.get_executor(pure=False), "workers": workers or sum(client.nthreads().values())}
        except distributed.KilledWorker as error:
            raise ShardflowError(f"Dask workers keep dying on one task ({error})") from None


def open_shards(source: str | list[str], index: str | None, skip_missing: bool, **options: Any) -> "ShardSet":
    from shardflow.catalog.dataset import ShardSet

    return ShardSet(source, index=index or "auto", missing="skip" if skip_missing else "raise", quiet=True, **options)
