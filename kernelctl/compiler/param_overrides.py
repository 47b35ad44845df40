"""This module stops a source's own #define or #undef from overriding a macro that the manifest sets.

Only the preprocessor knows whether a directive is reached. So each one that would override a macro is replaced with an
#error, which changes nothing in a branch that is not taken.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from kernelctl.compiler.sources import Snapshot
from kernelctl.files import digest
from kernelctl.spec.plan import CONSTEXPR

OVERRIDE_ERROR = "the source overrides "

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_COMMENT_OR_LITERAL = re.compile(rf"(//(?:\\\r?\n|[^\n])*+|/\*.*?(?:\*/|\Z)|\\\r?\n)|{_STRING}|'\\?.'", re.DOTALL)
_DIRECTIVE = re.compile(r"\s*(?:#|%:)\s*(\w+)\s*(.*)")
_IS_DEFINED = re.compile(r"(!?)\s*defined\b\s*\(?\s*(\w+)\s*\)?")


class _Line(NamedTuple):
    """A `_Line` is one line of code as the preprocessor sees it: continuations are joined, and comments are blank."""

    file: str
    offset: int  # of the directive's keyword
    keyword: str  # empty if the line is no directive
    text: str  # after the keyword


class _Override(NamedTuple):
    line: _Line
    name: str
    value: str | None  # None for an #undef


class OverrideGuard:
    """An `OverrideGuard` prepares one snapshot for the macros of each config."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._files = {snapshot.name: snapshot.text, **snapshot.headers}
        self._overrides: dict[tuple[str, ...], list[_Override]] = {}

    def guarded(self, defines: Sequence[str]) -> Snapshot:
        """Return the snapshot with an #error in place of each override. With no override, its hash is unchanged."""
        values = {name: " ".join(value.split()) for name, _, value in (define.partition("=") for define in defines)}
        if (names := tuple(values)) not in self._overrides:
            self._overrides[names] = list(self._find(names))
        values = {name.removeprefix(CONSTEXPR): value for name, value in values.items()}
        overrides = [each for each in self._overrides[names] if each.value != values[each.name]]
        if not overrides:
            return self._snapshot
        files = dict(self._files)
        for line, name, _ in reversed(overrides):
            remedy = f"put it inside #ifndef {name}" if line.keyword == "define" else "rename one of the two"
            error = (
                f'error "{OVERRIDE_ERROR}the manifest\'s {name} with #{line.keyword}; remove that line, or {remedy}"'
            )
            text = files[line.file]
            files[line.file] = text[: line.offset] + error.encode() + text[line.offset + len(line.keyword) :]
        edits = digest(repr([self._snapshot.hash, [(line.file, line.offset) for line, _, _ in overrides]]))
        return replace(self._snapshot, text=files.pop(self._snapshot.name), headers=files, hash=edits)

    def _find(self, names: Sequence[str]) -> Iterator[_Override]:
        """Yield the directives that change one of the names, except those in branches that the names rule out."""
        macros = {name for name in names if not name.startswith(CONSTEXPR)}
        constants = {name.removeprefix(CONSTEXPR) for name in names} - macros
        conditions: dict[str, list[bool | None]] = {}  # for each open #if of a file: its value, where that is known
        for index, line in enumerate(self._lines):
            stack = conditions.setdefault(line.file, [])
            if line.keyword in ("if", "ifdef", "ifndef"):
                stack.append(_known_value(line, macros))
            elif line.keyword in ("else", "elif", "elifdef", "elifndef") and stack:
                stack[-1] = False if stack[-1] else None
            elif line.keyword == "endif" and stack:
                stack.pop()
            elif line.keyword in ("define", "undef") and False not in stack:
                name = re.split(r"\W", line.text, maxsplit=1)[0]
                if line.keyword == "define" and (name in macros or name in constants):
                    yield _Override(line, name, " ".join(line.text[len(name) :].split()))
                elif line.keyword == "undef" and name in macros and self._is_used_after(index, name):
                    yield _Override(line, name, None)

    def _is_used_after(self, index: int, name: str) -> bool:
        """Return whether a name appears after its #undef, other than to be defined again."""
        word = re.compile(rf"\b{re.escape(name)}\b")
        for line in self._lines[index + 1 :]:
            if line.keyword == "define" and word.match(line.text):
                return False
            if line.keyword != "undef" and word.search(re.sub(_STRING, "", line.text)):
                return True
        return False

    @cached_property
    def _lines(self) -> list[_Line]:
        """Return all files' lines, each header's at its first #include. Headers that only macros name come first."""
        unread = dict(self._files)

        def expand(file: str) -> Iterator[_Line]:
            stack = [_lines_of(file, unread.pop(file))]
            while stack:
                if (line := next(stack[-1], None)) is None:
                    stack.pop()
                elif line.keyword == "include" and (header := line.text.strip('"')) in unread:
                    stack.append(_lines_of(header, unread.pop(header)))
                else:
                    yield line

        reached = list(expand(self._snapshot.name))
        return [line for file in list(unread) if file in unread for line in expand(file)] + reached


def _lines_of(file: str, text: bytes) -> Iterator[_Line]:
    # Latin-1 and blanks of equal length keep every offset as it is in the bytes.
    code = _COMMENT_OR_LITERAL.sub(lambda found: " " * len(found[0]) if found[1] else found[0], text.decode("latin-1"))
    for line in re.finditer(r"[^\n]+", code):
        if directive := _DIRECTIVE.match(line[0]):
            yield _Line(file, line.start() + directive.start(1), directive[1], directive[2].strip())
        else:
            yield _Line(file, line.start(), "", line[0])


def _known_value(line: _Line, macros: set[str]) -> bool | None:
    """Return the value of `#if 0`, or of an #if that only asks whether one of the macros is defined; else None."""
    if line.keyword != "if":
        return line.keyword == "ifdef" if line.text in macros else None
    if line.text == "0":
        return False
    test = _IS_DEFINED.fullmatch(line.text)
    return not test[1] if test and test[2] in macros else None
