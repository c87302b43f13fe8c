"""The command line. Each command imports what it needs when it runs, so that `--help` answers at once."""

import logging
import os
import sys
from typing import Annotated

import typer

from shardflow import __version__
from shardflow.cli import attach, bench, index, info, locate, merge, select, show, tokenize, verify, write
from shardflow.cli.repeats import NoticesRepeats
from shardflow.errors import ShardflowError, printable

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (  # in the order of --help
    write.write,
    tokenize.tokenize,
    index.index,
    merge.merge,
    select.select,
    attach.attach,
    info.info,
    verify.verify,
    show.show,
    locate.locate,
    bench.bench,
):
    app.command(cls=NoticesRepeats)(command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Write, index, select from and inspect WebDataset TAR shards, on local disk or object storage.

    \b
    Examples:
      shardflow write photos/ s3://bucket/train --labels folders
      shardflow index 'data/train-{000..099}.tar'
      shardflow info s3://bucket/train
    """
    if version:
        print(f"shardflow {__version__}")
        raise typer.Exit
    if not context.invoked_subcommand:
        print(context.get_help())


class _Notes(logging.Handler):
    """Prints the library's log to standard error, with warnings marked as notes."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "note: " if record.levelno > logging.INFO else ""
        print(prefix + printable(record.getMessage()), file=sys.stderr)


def _fail(message: object, status: int) -> int:
    print(f"error: {printable(str(message))}", file=sys.stderr)
    return status


def _run() -> int:
    try:
        status = app(prog_name="shardflow", standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (KeyboardInterrupt, typer.Abort):
        return _fail("interrupted", 130)
    except (ShardflowError, ValueError, OSError) as error:
        return _fail(error, 1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error, from whichever click typer uses
            raise
        return _fail(f"{error.format_message()} See --help.", 2)


def main() -> None:
    log = logging.getLogger("shardflow")
    log.addHandler(_Notes())
    log.setLevel(logging.INFO)
    sys.exit(_run())
