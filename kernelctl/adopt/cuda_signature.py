"""This module reads kernels' signatures from the text of a CUDA source. The compiler then checks what it found."""

import re
from dataclasses import dataclass

_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:.*\\\n)*.*", re.MULTILINE)
_PARENS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_ATTRIBUTE = re.compile(rf"\b(?:__launch_bounds__|__cluster_dims__|__maxnreg__|__attribute__)\s*{_PARENS}")
_KERNEL = re.compile(
    rf"(?:\btemplate\s*<(?P<template>[^;{{}}]*?)>[\w\s]*)?\b__global__\b[\w\s]*?\b(?P<name>\w+)\s*(?P<list>{_PARENS})\s*\{{"
)
_QUALIFIER = re.compile(r"\b(?:const|volatile|struct|__restrict__|__restrict|__grid_constant__)\b|\b(?:cuda::)?std::")
_OVERRIDABLE = re.compile(r"^\s*#\s*ifndef\s+(\w+)\s*\n\s*#\s*define\s+\1[ \t]+([0-9]+)\s*$", re.MULTILINE)


@dataclass(frozen=True)
class Declaration:
    """A `Declaration` is a function's parameter, a template's parameter or a struct's member."""

    name: str
    type: str  # without qualifiers or stars
    stars: int
    is_const: bool  # for a pointer, whether what it points to is const
    default: str | None


@dataclass(frozen=True)
class CudaSignature:
    """A `CudaSignature` is the name and the parameters of a `__global__` function."""

    name: str  # with its namespaces
    template: list[Declaration]
    parameters: list[Declaration]


class CudaSource:
    """A `CudaSource` is the text of one file. Its `macro_defaults` are the integers that it defines under #ifndef."""

    def __init__(self, text: str) -> None:
        text = _NOT_CODE.sub(" ", re.sub(r"\r\n?", "\n", text))
        self.macro_defaults = {name: int(value) for name, value in _OVERRIDABLE.findall(text)}
        self._code = _ATTRIBUTE.sub(" ", _DIRECTIVE.sub("", text))

    def kernels(self) -> dict[str, CudaSignature]:
        """Return the kernels that the source defines, by their qualified names."""
        found = {}
        for kernel in _KERNEL.finditer(self._code):
            name = "::".join([*self._namespaces(kernel.start()), kernel["name"]])
            found[name] = CudaSignature(
                name, _declarations(kernel["template"] or ""), _declarations(kernel["list"][1:-1])
            )
        return found

    def members(self, struct: str) -> list[Declaration] | None:
        """Return the members of a struct, or None unless the source defines it with only plain data."""
        body = re.search(rf"\bstruct\s+{re.escape(struct.rpartition('::')[2])}\s*\{{([^{{}}()\[\]]*)\}}", self._code)
        if not body:
            return None
        members = []
        for statement in filter(str.strip, body[1].split(";")):
            first, *others = _split(statement)
            shared = re.sub(r"\*.*|\w+\s*$", "", first.partition("=")[0], count=1, flags=re.DOTALL)  # `int m, n`
            members += [_declaration(first), *(_declaration(f"{shared} {other}") for other in others)]
        return members

    def resolved(self, name: str) -> str:
        """Return the type that a `using` or a `typedef` gives this name, or else the name itself."""
        word = re.escape(name)
        alias = re.search(rf"\busing\s+{word}\s*=([\w:\s]+);|\btypedef\s([\w:\s]+)\s{word}\s*;", self._code)
        return _plain(alias[1] or alias[2]) if alias else name

    def _namespaces(self, position: int) -> list[str]:
        """Return the named namespaces that are open at a position, from the outermost."""
        scopes: list[str | None] = []
        for brace in re.finditer(r"(?:\bnamespace\s+([\w:]+)\s*)?\{|\}", self._code[:position]):
            scopes = scopes[:-1] if brace[0] == "}" else [*scopes, brace[1]]
        return list(filter(None, scopes))


def _split(text: str) -> list[str]:
    """Split a list at the commas that are outside all brackets."""
    parts, depth = [""], 0
    for token in re.findall(r"<<|.", text, re.DOTALL):
        depth += (token in ("(", "<", "[")) - (token in (")", ">", "]"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _plain(text: str) -> str:
    """Return a type without its qualifiers and stars."""
    return " ".join(_QUALIFIER.sub(" ", text).replace("*", " ").split())


def _declarations(text: str) -> list[Declaration]:
    return [_declaration(part) for part in _split(text) if part.strip() not in ("", "void")]


def _declaration(text: str) -> Declaration:
    text, _, default = text.partition("=")
    text, arrays = re.subn(r"\[[^\]]*\]", "", text)
    *words, name = _plain(text).split() or [""]
    if not words:
        words, name = [name], "unnamed"
    is_const = "const" in text.partition("*")[0].split()
    return Declaration(name, " ".join(words), text.count("*") + arrays, is_const, default.strip() or None)
