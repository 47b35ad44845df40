"""What a report holds, whichever format shows it. All text here is plain, and each format escapes it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str | None]]
    text_columns: int  # the first ones; the rest hold figures

    def cells(self) -> list[list[str]]:
        return [["-" if cell is None else one_line(cell) for cell in row] for row in self.rows]


@dataclass(frozen=True)
class Chart:
    caption: str
    svg: str


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    table: Table | None = None
    charts: Sequence[Chart] = ()
    is_part: bool = False  # of the last section that is not


def one_line(text: str) -> str:
    """With no line break, and nothing that a terminal would obey or XML refuse."""
    return "".join(letter if letter.isprintable() else "?" for letter in " ".join(text.split()))
