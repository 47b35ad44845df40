"""This module reads a snapshot's files as the preprocessor sees them, keeping every offset as it is in the bytes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelctl.compiler.sources import Snapshot

_COMMENT_OR_LITERAL = re.compile(
    r"""(//(?:\\\r?\n|[^\n])*+|/\*.*?(?:\*/|\Z)|\\\r?\n)|"(?:\\.|[^"\\\n])*+"|'\\?.'""", re.DOTALL
)
_DIRECTIVE = re.compile(r"\s*(?:#|%:)\s*(\w+)\s*(.*?)\s*")
_IS_DEFINED = re.compile(r"(!?)\s*defined\b\s*\(?\s*(\w+)\s*\)?")


class Line(NamedTuple):
    """A `Line` is one line of code, with its continuations joined and its comments blank."""

    file: str
    offset: int  # of `text`
    keyword: str  # empty if the line is no directive
    text: str  # after the keyword
    keyword_offset: int = 0


def lines_of(file: str, text: bytes) -> list[Line]:
    """Return a file's lines that are not empty."""
    # Latin-1 and blanks of equal length keep the offsets.
    code = _COMMENT_OR_LITERAL.sub(lambda found: " " * len(found[0]) if found[1] else found[0], text.decode("latin-1"))
    lines = []
    for line in re.finditer(r"[^\n]+", code):
        if directive := _DIRECTIVE.fullmatch(line[0].rstrip()):
            start = line.start()
            lines.append(Line(file, start + directive.start(2), directive[1], directive[2], start + directive.start(1)))
        else:
            lines.append(Line(file, line.start(), "", line[0]))
    return lines


def in_reading_order(snapshot: Snapshot) -> list[Line]:
    """Return all files' lines, each header's after its first #include. Headers that only macros name come first."""
    unread = {snapshot.name: snapshot.text, **snapshot.headers}

    def expand(file: str) -> Iterator[Line]:
        stack = [iter(lines_of(file, unread.pop(file)))]
        while stack:
            if (line := next(stack[-1], None)) is None:
                stack.pop()
                continue
            yield line
            if line.keyword == "include" and (header := line.text.strip('"')) in unread:
                stack.append(iter(lines_of(header, unread.pop(header))))

    reached = list(expand(snapshot.name))
    return [line for file in list(unread) if file in unread for line in expand(file)] + reached


def reachable(lines: list[Line], macros: set[str]) -> Iterator[tuple[Line, bool]]:
    """Yield the lines that these macros do not rule out, each with whether it is outside every #if in doubt."""
    conditions: dict[str, list[bool | None]] = {}  # for each open #if of a file: its value, where that is known
    guards: dict[str, int] = {}  # 1 while the outermost of those is an include guard
    for line, after in zip(lines, [*lines[1:], None], strict=False):
        stack = conditions.setdefault(line.file, [])
        if line.keyword in ("if", "ifdef", "ifndef"):
            if not stack:
                following = (after.keyword, after.text) if after else None
                guards[line.file] = line.keyword == "ifndef" and following == ("define", line.text)
            stack.append(_known_value(line, macros))
        elif line.keyword in ("else", "elif", "elifdef", "elifndef") and stack:
            guards[line.file] &= len(stack) > 1
            stack[-1] = False if stack[-1] else None
        elif line.keyword == "endif" and stack:
            stack.pop()
        if False not in stack:
            yield line, None not in stack[guards.get(line.file, 0) :]


def without_strings(code: str) -> str:
    """Return code in which the literals of text and characters are blank."""
    return _COMMENT_OR_LITERAL.sub(lambda found: " " * len(found[0]), code)


def _known_value(line: Line, macros: set[str]) -> bool | None:
    """Return the value of `#if 0`, or of an #if that only asks whether one of the macros is defined; else None."""
    if line.keyword != "if":
        return line.keyword == "ifdef" if line.text in macros else None
    if line.text == "0":
        return False
    test = _IS_DEFINED.fullmatch(line.text)
    return not test[1] if test and test[2] in macros else None
