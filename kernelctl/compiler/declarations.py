"""This module finds where C++ code declares a name, as a constant, a type alias or a parameter.

It reads patterns and not a syntax tree, so that compiling needs no parser. What it misses is not rewritten, and the
macro of the same name then makes the declaration a compile error.
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_LOOK_BACK = 4000  # characters, for the start of a statement
_NOT_A_TYPE = {"return", "case", "else", "do", "new", "throw", "sizeof", "and", "or", "not", "goto", "co_return"}
_QUALIFIERS = {"const", "volatile", "constexpr", "static", "inline", "extern", "__restrict__"}
_NEXT_DECLARATOR = re.compile(r",\s*\w+\s*(?:=(?!=)|\{)")
_IN_UNNAMED_ENUM = re.compile(r"\benum\s*(:[\w\s:]+)?\{[^{};]*\Z")
_ENUMERATOR_VALUE = re.compile(r"[^{};]*?(?=\}|,\s*(\}|[A-Za-z_]\w*\s*(=(?!=)|[,}])))")
_LOWER_CASE_NAME = re.compile(r"\b(?!(?:true|false|sizeof|k[A-Z]\w*)\b)[a-z]")


class Declaration(NamedTuple):
    """A `Declaration` is one place that declares a name."""

    kind: Literal["constant", "variable template", "enumerator", "alias", "parameter"]
    start: int  # of the name
    end: int  # of the initialiser, unless this is a parameter
    is_auto: bool = False  # whether the initialiser decides its type


def find_declarations(code: str, name: str) -> Iterator[Declaration]:
    """Yield the declarations of a name in code that has no comments, strings or directives."""
    for found in re.finditer(rf"\b{re.escape(name)}\b\s*(=(?!=)|[{{,>)])", code):
        start = found.start()
        before = re.split(r"[;{}]", _without_braced_values(code[max(start - _LOOK_BACK, 0) : start]))[-1]
        words = re.findall(r"\w+|\S", before) or [""]
        follows_type = words[-1].isidentifier() and words[-1] not in _NOT_A_TYPE
        if found[1] == "=" and _IN_UNNAMED_ENUM.search(code, max(start - _LOOK_BACK, 0), start):
            if value := _ENUMERATOR_VALUE.match(code, found.end()):
                yield Declaration("enumerator", start, value.end())
        elif found[1] != "{" and _is_in_list(before):
            is_pointer = words[-1] in ("*", "&") and "template" in words and "=" not in before.rpartition(",")[2]
            if is_pointer or (follows_type and _could_be_type(words)):
                yield Declaration("parameter", start, start + len(name))
        elif found[1] in "={" and (end := _initialiser_end(code, found.start(1))):
            if words[-1] == "using":
                yield Declaration("alias", start, end)
            elif _is_constant(words, follows_type, code[found.start(1) : end]):
                yield Declaration(
                    "variable template" if "template" in words else "constant", start, end, "auto" in words
                )


def _is_constant(words: list[str], follows_type: bool, initialiser: str) -> bool:
    """Return whether the words before a name declare a constant. A mere `const` may hold a run-time value."""
    is_declarator = follows_type or words[-1] == "," or (words[-1] == ">" and "=" not in words and "-" not in words)
    if not is_declarator or words[-1] in ("struct", "class", "namespace", "enum", "union"):
        return False
    return "constexpr" in words or ("const" in words and not _LOWER_CASE_NAME.search(initialiser))


def _could_be_type(words: list[str]) -> bool:
    """Return whether a parameter's type may end here. In `f<const T>`, the name is itself the type."""
    return next((word for word in reversed(words) if word not in _QUALIFIERS), "").isidentifier()


def _without_braced_values(code: str) -> str:
    """Return code without the braces of earlier declarators, as in `constexpr int A{1}, B{2}`."""
    return re.sub(r"\{[^{};]*\}(?=\s*,)", "", code)


def _is_in_list(before: str) -> bool:
    """Return whether a statement's beginning leaves a parenthesis or a template's parameter list open."""
    template = before[found.start() :] if (found := re.search(r"\btemplate\s*<", before)) else ""
    return before.count("(") > before.count(")") or template.count("<") > template.count(">")


def _initialiser_end(code: str, start: int) -> int | None:
    """Return where the initialiser that begins with this `=` or `{` ends, or None if it is none."""
    depth = 0
    for mark in re.compile(r"[][(){};,]").finditer(code, start):
        if not depth and (mark[0] == ";" or _NEXT_DECLARATOR.match(code, mark.start())):
            return mark.start() if code.find(";", mark.start()) >= 0 else None
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth < 0 or (mark[0] == ";" and code[start] == "{"):  # the second is the body of a class
            break
    return None
