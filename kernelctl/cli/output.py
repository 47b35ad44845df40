"""These functions print results to stdout and all else to stderr. Users' text is never read as markup."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelctl.errors import naming_file


def console(stderr: bool = False) -> Console:
    """Return a console that prints text as it is, and wraps it only on a terminal."""
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = 10_000
    return result


def note(message: str, style: str | None = None) -> None:
    """Print a message to stderr. If stderr is a log on a full disk, the command goes on without it."""
    try:
        console(stderr=True).print(message, style=style, soft_wrap=True)
    except OSError:
        _discard(sys.stderr)


def say(message: str, style: str | None = None) -> None:
    """Print a line of the result to stdout."""
    with writing_stdout():
        console().print(message, style=style, soft_wrap=True)


def print_json(value: object) -> None:
    """Print the one JSON value that --json promises."""
    click.get_current_context().meta["json_is_owed"] = False
    with writing_stdout():
        click.echo(json.dumps(value, indent=1))


@contextmanager
def writing_stdout() -> Iterator[None]:
    """Report a failed write as a StorageError that names standard output."""
    with naming_file("standard output"):
        try:
            yield
        except OSError:
            _discard(sys.stdout)
            raise


def _discard(stream: TextIO) -> None:
    """Send the rest of a failed stream to /dev/null, or Python would fail again when it flushes the stream at exit."""
    with open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), stream.fileno())


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int) -> None:
    """Print a table whose first `text_columns` columns hold text, and the rest right-aligned figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        is_text = index < text_columns
        table.add_column(Text(heading), justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for row in rows:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    with writing_stdout():
        console().print(table)
