"""`shardflow show`: single samples, as text, bytes or a picture."""

from typing import Annotated

from typer import Argument, Option

from shardflow.cli import parsing
from shardflow.cli.options import Anonymous, Endpoint, Index, Join, Limit, Profile, SkipMissing, View


def show(
    source: Annotated[str, Argument(metavar="SRC", help="A folder, manifest, file, brace pattern or glob.")],
    keys: Annotated[
        list[str] | None, Argument(metavar="[KEY]...", help="Keys; a number that is no key is a position.")
    ] = None,
    position: Annotated[list[int] | None, Option("--position", "-p", metavar="N", help="A position, from 0.")] = None,
    count: Annotated[
        int | None, Option("--count", "-n", min=1, metavar="N", help="Show the first N. Default: 5, or 24 on a sheet.")
    ] = None,
    field: Annotated[str | None, Option(help="Write this field's raw bytes to standard output.")] = None,
    tokenizer: Annotated[
        str | None, Option(metavar="NAME", help="Token sets: show documents as text, by this tokenizer.")
    ] = None,
    sheet: Annotated[
        str | None, Option(metavar="FILE", help="Draw the images, with captions, into this picture.")
    ] = None,
    view: View = None,
    join: Join = None,
    index: Index = None,
    skip_missing: SkipMissing = False,
    limit: Limit = None,
    endpoint: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
) -> None:
    """Show samples in the terminal, as raw bytes, or on a contact sheet.

    \b
    Examples:
      shardflow show shards/ cat/001
      shardflow show shards/ -p 7 --field jpg > seven.jpg
      shardflow show shards/ --sheet look.png
      shardflow show tokens/web -p 7 --tokenizer openai-community/gpt2
    """
    from shardflow.catalog.tokens.format import is_token_set
    from shardflow.cli import contact_sheet, sample_lookup, sample_text, token_sets

    if (field and sheet) or (count and (keys or position)):
        raise ValueError("give either --field or --sheet, and either --count or keys and positions")
    access = parsing.storage_options(endpoint, profile, anonymous)
    shards = parsing.open_shards(
        source, index, skip_missing, view=view, join=join, storage_options=access, limits=parsing.limits(limit)
    )
    wanted: list[str | int] = [*(keys or ()), *(position or ())]
    if is_token_set(shards.table):
        if sheet or view or join:
            raise ValueError("--sheet, --view and --join do not apply to a token set")
        token_sets.show(shards, wanted, count or (1 if field else 5), field, tokenizer)
        return
    if tokenizer:
        raise ValueError("--tokenizer applies only to a token set")
    if wanted:
        samples = sample_lookup.choose(shards, wanted)
    elif sheet:
        samples = sample_lookup.first(shards, count or 24)
    else:
        samples = sample_lookup.first(shards, count or (1 if field else 5))
    if field:
        sample_text.write_raw(samples, field)
    elif sheet:
        contact_sheet.draw([(sample, shards) for _, sample in samples], sheet)
    else:
        sample_text.print_samples(samples, shards)
