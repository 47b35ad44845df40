"""Results go to stdout, and all else to stderr. Users' text is never read as markup."""

import json
from collections.abc import Iterable, Sequence

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 10_000  # a log or a pipe has no edge to wrap at
    return made


def note(message: str, style: str | None = None) -> None:
    console(stderr=True).print(message, style=style, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    console().print(message, style=style, soft_wrap=True)


def print_json(value: object) -> None:
    click.get_current_context().meta["json_is_owed"] = False
    click.echo(json.dumps(value, indent=1))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int) -> None:
    """The first `text_columns` hold text, and the rest figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        is_text = index < text_columns
        table.add_column(Text(heading), justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    for row in rows:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    console().print(table)


def microseconds(us: float | None) -> str | None:
    return None if us is None else f"{us:.2f}" if us < 100 else f"{us:.1f}"


def speed_up(other_us: float | None, us: float | None) -> str | None:
    return f"{other_us / us:.2f}x" if other_us and us else None


def rate(flops: float | None, nbytes: float | None, us: float | None) -> str | None:
    """In the unit that limits the problem: below 100 flops a byte, that is bandwidth on any target."""
    if us and nbytes and (not flops or flops < 100 * nbytes):
        return f"{nbytes / us / 1e3:.0f} GB/s"
    return f"{flops / us / 1e6:.1f} TFLOPS" if us and flops else None
