"""`shardflow merge`: one manifest from the parts of a job."""

from typing import Annotated

from typer import Argument

from shardflow.cli import parsing
from shardflow.cli.options import Anonymous, Endpoint, Profile
from shardflow.cli.wording import describe_entries, describe_tokens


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

    entries = indexing.merge(dest, Storage(parsing.storage_options(endpoint, profile, anonymous))).shards
    if entries and all("tokens" in entry for entry in entries):
        print(f"merged {describe_tokens(count_tokens(entries))}")
    else:
        print(f"merged {describe_entries(entries)}")
