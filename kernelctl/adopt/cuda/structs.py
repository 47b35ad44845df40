"""This module finds what a launch passes for each member of a struct or a vector."""

from collections.abc import Iterator

from kernelctl.adopt.cuda.launches import CHANGES
from kernelctl.adopt.cuda.signature import Declaration
from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.cuda.tokens import Tokens, closing, expression_at, split

# The tokens that follow a variable to name one of its members, such as `. shape . rows` or `. steps [ 0 ]`.
MemberPath = tuple[str, ...]
Values = dict[MemberPath, Tokens]
_WRITES = ("=", *CHANGES)


def selectors(struct: Declaration) -> list[tuple[MemberPath, Declaration]]:
    """Return each member of a struct, or each element of an array, after the tokens that select it."""
    members = enumerate(struct.members or ())
    return [((".", each.name) if each.name else ("[", str(index), "]"), each) for index, each in members]


def is_variable(tokens: Tokens) -> bool:
    """Return whether an expression names a variable, or a member of one."""
    return len(tokens) % 2 == 1 and all(map(str.isidentifier, tokens[::2])) and set(tokens[1::2]) <= {"."}


def member_values(source: CudaSource, declared: Declaration, value: Tokens, before: Tokens) -> Values:
    """Return the expression that a value gives each innermost member. `before` is the code that leads to the value.

    A member of a variable stands for itself if the code does not show what it holds. Other unknown ones are left out.
    """
    if declared.stars or not declared.members:
        return {(): value} if value else {}
    if is_variable(value):
        return _of_variable(source, declared, tuple(value), before)
    return {
        (*selector, *path): found
        for selector, member, item in _initialisers(source, declared, value)
        for path, found in member_values(source, member, item, before).items()
    }


def _initialisers(
    source: CudaSource, struct: Declaration, value: Tokens
) -> Iterator[tuple[MemberPath, Declaration, Tokens]]:
    """Yield the members that a list such as `P{x, n}`, `{.n = n}` or `make_int2(m, n)` sets, each with its item."""
    start = next(
        (at for at, word in enumerate(value) if word in ("(", "{") and closing(value, at) == len(value) - 1), -1
    )
    if start < 0 or source.has_constructor(struct.type):  # a constructor may do anything with its arguments
        return
    if value[start] == "(" and tuple(value[:start]) not in (("dim3",), (f"make_{struct.type}",)):
        return
    members, items = selectors(struct), [item for item in split(value[start + 1 : -1]) if item]
    if items and items[0][0] == ".":
        for selector, member in members:
            given = (item[2:] for item in items if tuple(item[:2]) == selector and item[2:])
            yield from ((selector, member, item[item[0] == "=" :]) for item in given)
    elif len(items) == len(members) or not any(member.members for _, member in members):  # no braces are elided
        yield from ((selector, member, item) for (selector, member), item in zip(members, items, strict=False))


def _of_variable(source: CudaSource, struct: Declaration, variable: MemberPath, code: Tokens) -> Values:
    """Return what a variable's members hold at the end of some code."""
    parts = dict(_parts(struct))
    unknown: Values = {path: (*variable, *path) for path, part in parts.items() if part.stars or not part.members}
    values = dict(unknown)
    for start in range(1, len(code)):
        if tuple(code[start : (after := start + len(variable))]) != variable or code[start - 1] in (".", "->"):
            continue
        path = max((each for each in parts if tuple(code[after : after + len(each)]) == each), key=len)
        end = after + len(path)
        following = "".join(code[end : end + 1])
        is_declared = not path and (code[start - 1].isidentifier() or code[start - 1] == ">")
        if is_declared or following in _WRITES or _may_change(code, start, end, is_whole=path not in unknown):
            values |= {each: itself for each, itself in unknown.items() if each[: len(path)] == path}
        if following == "=" or (is_declared and following in ("{", "(")):
            value = expression_at(code, end + (following == "="))
            value = ["dim3", *value] if following == "(" and struct.type == "dim3" else value
            found = member_values(source, parts[path], value, code[:start])
            changed = _changed_names(code[end:])
            values |= {(*path, *inner): each for inner, each in found.items() if changed.isdisjoint(each)}
    return values


def _parts(declared: Declaration) -> Iterator[tuple[MemberPath, Declaration]]:
    """Yield a value itself and all its members, at every depth."""
    yield (), declared
    for selector, member in [] if declared.stars else selectors(declared):
        yield from (((*selector, *path), part) for path, part in _parts(member))


def _may_change(code: Tokens, start: int, end: int, is_whole: bool) -> bool:
    """Return whether a mention may let other code write a value. A whole struct is safe only in a copy or a launch."""
    if code[start - 1] in ("&", "++", "--") or (code[start - 1] == "=" and "&" in code[max(start - 3, 0) : start]):
        return True
    launches = (at + 1 for at in range(start) if code[at] == ">>>")
    is_copied = code[start - 1] in ("=", "{") and "".join(code[end : end + 1]) in (";", ",", "}")
    return is_whole and not is_copied and not any(closing(code, at) > start for at in launches)


def _changed_names(code: Tokens) -> set[str]:
    """Return the variables that some code assigns to."""
    triples = zip(code, code[1:], code[2:], strict=False)
    return {
        word
        for earlier, word, later in triples
        if word.isidentifier() and earlier not in (".", "->") and (later in _WRITES or earlier in ("++", "--"))
    }
