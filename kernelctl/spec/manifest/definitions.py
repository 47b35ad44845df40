"""This module collects a manifest's shared `let`s, rules and structs, from the manifest and from its fragments."""

import ast
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from kernelctl.files import KERNELS
from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.parser import FUNCTIONS, syntax
from kernelctl.spec.manifest.assembled import keys_of
from kernelctl.spec.manifest.interface import is_file
from kernelctl.spec.manifest.model import FORMAT
from kernelctl.spec.scalar_types import SCALAR_TYPES

DEFINITION_KEYS = ("fragments", "let", "rules", "structs")
MAX_FRAGMENTS = 64  # that one manifest uses, directly or through others

ARGUMENT_CALLS = {"struct", "marks", "scale", "before", *SCALAR_TYPES}  # what `args` may call besides named structs
T = TypeVar("T")


class NamedStruct(NamedTuple):
    """A `NamedStruct` is an entry of `structs`: its parameters, and an argument for each member."""

    parameters: tuple[str, ...]
    members: dict[str, DocValue]


@dataclass(frozen=True)
class Definitions:
    """`Definitions` are the `let`s, rules and structs that all of a manifest can use, by name."""

    lets: dict[str, DocValue] = field(default_factory=dict)
    rules: dict[str, DocValue] = field(default_factory=dict)
    structs: dict[str, NamedStruct] = field(default_factory=dict)


def read_definitions(document: DocValue, folder: Path | None) -> Definitions:
    """Return a manifest's definitions. A file's own replace those of its fragments that have the same name."""
    return _Loader().definitions(document, folder)


class _Loader:
    def __init__(self) -> None:
        self._loaded: dict[Path, Definitions | None] = {}  # None while the file is being read

    def definitions(self, document: DocValue, folder: Path | None) -> Definitions:
        given = {key: document.child(key, None) for key in DEFINITION_KEYS} | keys_of(document)
        used = [(item, self._fragment(item, folder)) for item in given["fragments"].elements()]
        lets = given["let"].named()
        for item in lets.values():
            syntax(item)
        return Definitions(
            _merged("let", [(item, each.lets) for item, each in used], lets),
            _merged("rule", [(item, each.rules) for item, each in used], given["rules"].named()),
            _merged("struct", [(item, each.structs) for item, each in used], _read_structs(given["structs"])),
        )

    def _fragment(self, item: DocValue, folder: Path | None) -> Definitions:
        path = _find_fragment(item, folder)
        if path not in self._loaded:
            if len(self._loaded) >= MAX_FRAGMENTS:
                raise item.error(f"there are more fragments than the limit of {MAX_FRAGMENTS}")
            self._loaded[path] = None
            document = DocValue.read(path)
            document.check_format(FORMAT)
            document.fields(optional=["format", *DEFINITION_KEYS], what="fragment key")
            self._loaded[path] = self.definitions(document, path.parent)
        if (found := self._loaded[path]) is None:
            raise item.error(f"the fragment {item.text()} uses itself")
        return found


def _find_fragment(item: DocValue, folder: Path | None) -> Path:
    """Return a fragment's file, which lies beside the file that names it or, like a header, in kernels/include."""
    if folder is None:
        raise item.error("a stored manifest cannot use fragments")
    for root in (folder, KERNELS / "include"):
        if is_file(root / item.text()):
            return (root / item.text()).resolve()
    raise item.error(f"no such file: {folder / item.text()}")


def _merged(what: str, fragments: list[tuple[DocValue, dict[str, T]]], own: dict[str, T]) -> dict[str, T]:
    merged: dict[str, T] = {}
    for item, definitions in fragments:
        for name, definition in definitions.items():
            if merged.setdefault(name, definition) is not definition and name not in own:
                raise item.error(f"an earlier fragment has a {what} {name!r} too; define it here to settle which holds")
    return merged | own


def _read_structs(item: DocValue) -> dict[str, NamedStruct]:
    structs = {}
    for heading, value in item.pairs().items():
        body = item.child(heading, value)
        match syntax(body.holding(heading)):
            case ast.Name(id=name):
                parameters: tuple[str, ...] = ()
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if all(isinstance(a, ast.Name) for a in args):
                parameters = tuple(map(ast.unparse, args))
            case _:
                raise body.error("expected a struct's name, or its name and parameters, as in matrix(x)")
        if name in structs or name in ARGUMENT_CALLS or name in FUNCTIONS:
            raise body.error(f"the name {name!r} is already in use")
        if len(set(parameters)) < len(parameters):
            raise body.error("a parameter is listed twice")
        if not (members := {member: _member_text(each) for member, each in body.named().items()}):
            raise body.error("a struct needs members")
        structs[name] = NamedStruct(parameters, members)
    return structs


def _member_text(item: DocValue) -> DocValue:
    """Return a member's argument as text. A YAML list is an array."""
    if isinstance(item.value, list):
        item = item.holding(f"[{', '.join(element.text() for element in item.elements())}]")
    syntax(item)
    return item
