"""The phrases that several commands print."""

from typing import TYPE_CHECKING

from shardflow.limits import format_size

if TYPE_CHECKING:
    from shardflow.catalog.manifest import Entry
    from shardflow.writer.convert import Written
    from shardflow.writer.tokens.tokenize import Tokenized

MERGE_HINT = "; when all parts are done, run `shardflow merge`"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most] + "..."


def describe_samples(samples: int, shards: int, size: int) -> str:
    return f"{plural(samples, 'sample')} in {plural(shards, 'shard')} ({format_size(size)})"


def describe_entries(entries: "list[Entry]") -> str:
    samples = sum(entry["samples"] for entry in entries)
    size = sum(entry["size"] for entry in entries)
    return describe_samples(samples, len(entries), size)


def describe_tokens(made: "Tokenized") -> str:
    counts = f"{plural(made.tokens, 'token')} of {plural(made.documents, 'document')}"
    return f"{counts} in {plural(made.shards, 'shard')} ({format_size(made.bytes)})"


def describe_write(result: "Written | Tokenized", contents: str, is_part: bool) -> str:
    """The last line of `write` and `tokenize`."""
    verb = "nothing to do: it already holds" if result.already_done else "wrote"
    line = f"{verb} {contents}"
    if result.skipped:
        line += f"; skipped {result.skipped:,}"
    if is_part and not result.already_done:
        line += MERGE_HINT
    return line
