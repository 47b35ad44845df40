"""These classes hold a report's content in any format. Their text is plain, and each format escapes it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """This is a table of text, in which None stands for a missing figure."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str | None]]
    text_columns: int  # how many of the leading columns hold text; the rest hold figures

    def cells(self) -> list[list[str]]:
        """Return the rows as printable text, with a dash for each missing figure."""
        return [["-" if cell is None else one_line(cell) for cell in row] for row in self.rows]


@dataclass(frozen=True)
class Chart:
    """This is an SVG image with its caption."""

    caption: str
    svg: str


@dataclass(frozen=True)
class Section:
    """This is a heading with its paragraphs, charts and table."""

    title: str
    notes: Sequence[str] = ()
    table: Table | None = None
    charts: Sequence[Chart] = ()
    is_subsection: bool = False


def one_line(text: str) -> str:
    """Return the text on one line, with `?` for each character that a terminal would obey or XML would refuse."""
    return "".join(letter if letter.isprintable() else "?" for letter in " ".join(text.split()))
