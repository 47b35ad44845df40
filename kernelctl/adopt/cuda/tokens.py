"""This module works on C++ tokens: it matches brackets, splits lists and expands macros."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

Tokens = Sequence[str]
_MAX_EXPANDED = 200_000


class Macro(NamedTuple):
    """A `Macro` is a #define. Its `parameters` are None unless it is written like a function."""

    parameters: list[str] | None
    body: list[str]


def text_of(tokens: Tokens) -> str:
    """Return tokens as C++, with spaces only where they are needed or usual."""
    return re.sub(r"(?<=[(<\[:&]) (?![&:])| (?=[)<>\],(\[]|::)", "", " ".join(tokens))


def integer(text: str) -> int | None:
    """Return the value of a C++ integer literal, which may be in parentheses, or None for anything else."""
    found = re.fullmatch(r"[( ]*(0[xX][0-9a-fA-F]{1,15}|[1-9][0-9]{0,17}|0)[uUlL]*[) ]*", text.replace("'", ""))
    return int(found[1], 0) if found else None


def closing(tokens: Tokens, start: int) -> int:
    """Return the index of the bracket that closes the one at `start`, or the number of tokens if none does."""
    nested = angles = 0
    for index in range(start, len(tokens)):
        token = tokens[index]
        nested += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if tokens[start] == "<" and not nested:
            angles += 1 if token == "<" else -len(token) if token in (">", ">>", ">>>") else 0
        if nested <= 0 and angles <= 0:
            return index
    return len(tokens)


def expression_at(tokens: Tokens, start: int) -> list[str]:
    """Return the expression that begins at an index, up to the end of its statement or of its item in a list."""
    end = start
    while end < len(tokens) and tokens[end] not in (";", ",", ")"):
        end = (closing(tokens, end) if tokens[end] in ("(", "[", "{") else end) + 1
    return list(tokens[start:end])


def split(tokens: Tokens, angles: bool = False) -> list[list[str]]:
    """Return the items of a list, split at its own commas. With `angles`, <...> nests like other brackets."""
    items: list[list[str]] = [[]]
    index = 0
    while index < len(tokens):
        opens = tokens[index] in ("(", "[", "{") or (angles and tokens[index] == "<")
        end = closing(tokens, index) if opens else index
        if tokens[index] == ",":
            items.append([])
        else:
            items[-1] += tokens[index : end + 1]
        index = end + 1
    return items if tokens else []


def expand(tokens: Tokens, find: Callable[[str], Macro | None], active: frozenset[str] = frozenset()) -> list[str]:
    """Return the tokens with the macros that `find` knows expanded. `active` are those being expanded already."""
    result: list[str] = []
    index = 0
    while index < len(tokens) and len(result) < _MAX_EXPANDED:
        name, index = tokens[index], index + 1
        macro = None if name in active or len(active) > 32 else find(name)
        if macro is None or (macro.parameters is not None and "(" not in tokens[index : index + 1]):
            result.append(name)
            continue
        given: dict[str, list[str]] = {}
        if macro.parameters is not None:
            end = closing(tokens, index)
            arguments, index = split(expand(tokens[index + 1 : end], find, active)), end + 1
            given = dict(zip(macro.parameters, arguments, strict=False))
            given["__VA_ARGS__"] = [t for each in arguments[len(macro.parameters) :] for t in (",", *each)][1:]
        body: list[str] = []
        for token in (each for word in macro.body for each in given.get(word, [word])):
            if len(body) > 1 and body[-1] == "##":
                body[-2:] = [body[-2] + token]
            else:
                body.append(token)
        result += expand(body, find, active | {name})
    return result
