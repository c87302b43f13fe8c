"""The arguments and options that several commands take. `parsing` turns their values into the library's."""

from typing import Annotated

from typer import Argument, Option

# Reading shards
Sources = Annotated[list[str], Argument(metavar="SRC...", help="A folder, manifest, file, brace pattern or glob.")]
Index = Annotated[str | None, Option("--index", metavar="URL", help="An index that is kept elsewhere.")]
View = Annotated[str | None, Option("--view", metavar="URL", help="Read through this view, which `select` wrote.")]
Join = Annotated[list[str] | None, Option("--join", metavar="URL", help="Add this side set's fields. May be repeated.")]
SkipMissing = Annotated[bool, Option("--skip-missing", help="Go on without shards that do not exist.")]
Limit = Annotated[list[str] | None, Option("--limit", metavar="NAME=SIZE", help="Change a limit, as in member=8GiB.")]

# Object storage
Endpoint = Annotated[
    str | None, Option("--endpoint-url", "--endpoint", metavar="URL", help="An S3 server other than AWS.")
]
Profile = Annotated[str | None, Option("--profile", metavar="NAME", help="An AWS profile.")]
Anonymous = Annotated[bool, Option("--anonymous", "--anon", help="Use object storage without credentials.")]

# Running, and printing
Workers = Annotated[int | None, Option("--workers", min=0, metavar="N", help="Default: one for each core.")]
Part = Annotated[str | None, Option("--part", metavar="I/N", help="Do part I of N, counted from 0; then run `merge`.")]
Scheduler = Annotated[str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

# Reading tables
Quoting = Annotated[
    bool | None, Option(help="CSV: whether quotes enclose cells, or are text. Default: found out for tabs and bars.")
]
Delimiter = Annotated[str | None, Option(help="CSV: default, whichever of , ; tab | fits.")]
Encoding = Annotated[str | None, Option(help="CSV and JSON Lines: default, UTF-8.")]
Dtype = Annotated[str | None, Option(help="Tables: the type of npy fields. Default: float32.")]

# Writing
Dest = Annotated[str, Argument(metavar="DEST", help="A folder, local or in object storage.")]

# `write` and `tokenize`
Format = Annotated[str | None, Option(help="folder, csv, tsv, jsonl, parquet, lmdb, hdf5 or tar.")]
Split = Annotated[str | None, Option(metavar="NAME", help="Take only this split, or all to merge them.")]
DryRun = Annotated[bool, Option("--dry-run", help="Say how SRC would be read, and write nothing.")]
ShuffleSeed = Annotated[int, Option(metavar="N", help="The shuffle's seed.")]
Key = Annotated[str | None, Option(metavar="COLUMN", help="Tables: the column of keys.")]
Header = Annotated[bool | None, Option(help="CSV: with no header, the columns are 0, 1, 2 and so on.")]
Datasets = Annotated[list[str] | None, Option(metavar="NAME", help="HDF5: take only these. LMDB: this named database.")]
AppendShards = Annotated[bool, Option("--append", help="Add to the shards in DEST.")]
OverwriteShards = Annotated[bool, Option("--overwrite", help="Replace the shards in DEST.")]

# `select` and `attach`
IndexedShards = Annotated[
    str, Argument(metavar="SRC", help="Indexed shards: a folder, manifest, brace pattern or glob.")
]
On = Annotated[str, Option(metavar="COLUMN", help="The tables' column of keys.")]
Digits = Annotated[int | None, Option(min=1, metavar="N", help="Pad shorter keys with zeros, as in 000000017.")]
Memory = Annotated[str, Option(metavar="SIZE", help="For matching keys; beyond it, TMPDIR is used.")]
NoHeader = Annotated[bool, Option("--no-header", help="CSV: the columns are 0, 1, 2 and so on.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is in DEST.")]
