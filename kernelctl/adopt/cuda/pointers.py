"""This module guesses, from a kernel's body, what it does with each pointer and what shape lies behind it."""

import re
from collections.abc import Iterator, Mapping

from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.cuda.tokens import closing, split

_UPDATES = ("+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=", "++", "--")
_TESTS = ("==", "!=", "&&", "||", "?")
_LOADS = re.compile(r"__ld\w+")
_INPUT_NAME = re.compile(r"([dg]_)?([ABabx]|in|inp|input|idata|src|Src)")


class KernelBody:
    """A `KernelBody` answers questions about a kernel's code. Its answers are guesses, for a person to check."""

    def __init__(self, source: CudaSource, code: list[str]) -> None:
        self._source, self._code = source, [";", *code, ";", ";"]
        self._mentions: dict[str, list[int]] = {}  # where each token is, other than as a member's name
        for index, word in enumerate(code, 1):
            if self._code[index - 1] != ".":
                self._mentions.setdefault(word, []).append(index)

    def has(self, *words: str) -> bool:
        """Return whether these tokens appear in a row."""
        return any(tuple(self._code[index : index + len(words)]) == words for index in self._places(words[0]))

    def role(self, pointer: str) -> str:
        """Return `in`, `out` or `inout` for a pointer that is not const."""
        accesses, names = set(), [pointer]
        for name in names:
            for index in self._places(name):
                access, alias = self._access(index, index + 1), self._assigned_to(index)
                if access == "unknown" and alias:
                    names += [alias] * (alias not in names)
                else:
                    accesses.add(access)
        if "update" in accesses or {"read", "write"} <= accesses:
            return "inout"
        is_written = "write" in accesses or ("unknown" in accesses and not _INPUT_NAME.fullmatch(pointer))
        return "out" if is_written else "in"

    def shape(self, pointer: str, sizes: Mapping[str, str]) -> list[str]:
        """Return one or two extents, "" where unknown. `sizes` maps the integer parameters to the manifest's names.

        A size that multiplies part of an index is a row's length, and a size that bounds part of it is an extent.
        """
        words = [word for index in self._places(pointer) for word in (*self._offset(index), ";")]
        for _ in range(2):
            words += [
                each
                for word in filter(str.isidentifier, dict.fromkeys(words))
                for each in (*self._definition(word), ";")
            ]
        factors = [at for at, word in enumerate(words) if word in sizes and "*" in (words[at - 1], words[at + 1])]
        rows = [sizes[words[at]] for at in reversed(factors) if ";" not in words[factors[0] : at]]
        bounds = [sizes[bound] for word in dict.fromkeys(words) for bound in self._bounds(word) if bound in sizes]
        return [next((bound for bound in bounds if bound not in rows[:1]), ""), *rows[:1]]

    def _places(self, name: str) -> list[int]:
        return self._mentions.get(name, [])

    def _assigned_to(self, index: int) -> str | None:
        """Return the pointer that the statement at an index declares, as in `float* row = y + i;`."""
        start = max(at for at in range(index) if self._code[at] in (";", "{", "}"))
        head = self._code[start:index]
        left = head[: head.index("=")] if "=" in head else []
        return left[-1] if "*" in left[2:] and left[1].isidentifier() and "[" not in left and "(" not in left else None

    def _access(self, index: int, after: int) -> str:
        """Return what is done with the pointer between two indices: `read`, `write`, `update`, `none` or `unknown`."""
        code = self._code
        is_declared = code[index - 1] == "*" and code[index - 2].isidentifier()
        if code[after] in ("=", *_UPDATES, *_TESTS) and (code[index - 1] != "*" or is_declared):
            return "none"
        is_element = code[after] in ("[", "->") or (code[index - 1] == "*" and not is_declared)
        if is_element and code[index - 1] != "&":
            while after < len(code) - 2 and code[after] in ("[", ".", "->"):
                after = min(closing(code, after) + 1 if code[after] == "[" else after + 2, len(code) - 1)
            return "write" if code[after] == "=" else "update" if code[after] in _UPDATES else "read"
        return self._as_argument(index)

    def _as_argument(self, index: int) -> str:
        """Return what the function does with a pointer that it is passed, as far as its name or signature shows."""
        code, start, depth = self._code, index, 0
        while code[start] != ";" and depth >= 0:
            start -= 1
            depth += (code[start] == ")") - (code[start] == "(")
        name = start - 1
        if code[name] == ">":
            name = next((at - 1 for at in range(name, 0, -1) if code[at] == "<"), name)
        if code[start] == ";":
            return "read" if code[start + 1] == "const" else "unknown"
        if code[name].endswith("_cast") and "const" not in code[name:start]:
            return self._access(name, min(closing(code, start) + 1, len(code) - 1))
        if code[name].startswith("atomic"):
            return "update"
        parameters = self._source.parameters_of(code[name])[len(split(code[start + 1 : index + 1])) - 1 :]
        is_const = parameters[0].is_const if parameters else "const" in code[name:start]
        return "read" if is_const or _LOADS.fullmatch(code[name]) else "unknown"

    def _offset(self, index: int) -> list[str]:
        """Return the subscript after a pointer, or what is added to it."""
        if self._code[index + 1] == "[":
            return self._code[index + 2 : closing(self._code, index + 1)]
        return self._expression(index + 2) if self._code[index + 1] in ("+", "+=") else []

    def _definition(self, name: str) -> list[str]:
        """Return what a local variable is first set to."""
        return next((self._expression(at + 2) for at in self._places(name) if self._code[at + 1] == "="), [])

    def _expression(self, start: int) -> list[str]:
        code, end = self._code, start
        while end < len(code) and code[end] not in (";", ",", ")", "]"):
            end = (closing(code, end) if code[end] in ("(", "[") else end) + 1
        return code[start:end]

    def _bounds(self, name: str) -> Iterator[str]:
        """Yield each name that a variable is compared with, as in `i < n` or `(base + i) >= n`."""
        for index in self._places(name) if name.isidentifier() else ():
            index += 1 + (self._code[index + 1] == ")")
            if self._code[index] in ("<", ">="):
                yield self._code[index + 1]
