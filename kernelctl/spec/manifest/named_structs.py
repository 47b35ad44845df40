"""This module writes out each use of a named struct in `args`, such as `matrix(a)`, as `struct(data=a, ...)`."""

import ast
import keyword
from collections.abc import Callable, Iterable, Mapping

from kernelctl.errors import unknown
from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.parser import MAX_CHARACTERS, replace_names, syntax, syntax_list
from kernelctl.spec.manifest.assembled import AssembledValue, assemble_list
from kernelctl.spec.manifest.definitions import ARGUMENT_CALLS, NamedStruct
from kernelctl.spec.scalar_types import SCALAR_TYPES, VECTOR_TYPES
from kernelctl.wording import counted

MAX_DEPTH = 16  # of structs within structs

Enclosing = tuple[str, ...]  # the structs whose members are being written out


class StructExpander:
    """A `StructExpander` rewrites `args`. It reports all the text that it makes to `count`, which may refuse it."""

    def __init__(self, structs: Mapping[str, NamedStruct], count: Callable[[DocValue, str], None]) -> None:
        self._structs, self._count = structs, count

    def flat_args(self, args: DocValue) -> DocValue:
        """Return a launch's arguments as a list, with no named struct left in it."""
        return assemble_list(args, [self._argument(item, tree, ()) for item, tree in syntax_list(args)])

    def _argument(self, item: DocValue, tree: ast.expr, inside: Enclosing) -> DocValue:
        if len(inside) > MAX_DEPTH:
            raise item.error(f"structs are nested deeper than the limit of {MAX_DEPTH}")
        match tree:
            case ast.Call(func=ast.Name(id=name)) if name in self._structs:
                return self._named_struct(item, name, tree, inside)
            case ast.Call(func=ast.Name(id="struct"), args=[_, *_] as members, keywords=[]):
                return self._struct(item, [self._argument(item, each, (*inside, "struct")).value for each in members])
            case ast.Call(func=ast.Name(id="struct"), args=[], keywords=[_, *_] as named):
                parts = {
                    member: self._argument(item, value, (*inside, "struct"))
                    for member, value in _by_member(item, named).items()
                }
                return self._struct(item, [f"{member}={part.value}" for member, part in parts.items()], parts)
            case ast.List(elts=elements):
                texts = [self._argument(item, each, (*inside, "struct")).value for each in elements]
                return item.holding(f"[{', '.join(texts)}]")
            case ast.Call(func=ast.Name(id=name)) if name not in ARGUMENT_CALLS and name not in VECTOR_TYPES:
                raise item.error(
                    unknown("argument type", name, [*SCALAR_TYPES, "struct", *self._structs, *VECTOR_TYPES])
                )
        return item.holding(_text(item, tree))

    def _named_struct(self, item: DocValue, name: str, call: ast.Call, inside: Enclosing) -> DocValue:
        parameters, members = self._structs[name]
        if name in inside:
            raise item.error(f"the struct {name} contains itself")
        if len(call.args) != len(parameters):
            heading = f"{name}({', '.join(parameters)})"
            raise item.error(f"{heading} takes {counted(len(parameters), 'argument')}, and is given {len(call.args)}")
        # An expression cannot hold `in=`, so a member whose name is a Python keyword is spelled `in_`.
        members = {f"{member}_" if keyword.iskeyword(member) else member: each for member, each in members.items()}
        replaced = _by_member(item, call.keywords)
        if strangers := [member for member in replaced if member not in members]:
            raise item.error(unknown(f"member of {name}", strangers[0], members))

        values = {each: self._operand(item, tree, inside) for each, tree in zip(parameters, call.args, strict=True)}
        parts = {}
        for member, written in members.items():
            if member in replaced:
                parts[member] = self._argument(item, replaced[member], inside)
            else:
                filled = replace_names(written, lambda word: values.get(word, word))
                self._count(item, filled.value)
                parts[member] = self._argument(filled, syntax(filled), (*inside, name))
        return self._struct(item, [f"{member}={part.value}" for member, part in parts.items()], parts)

    def _operand(self, item: DocValue, tree: ast.expr, inside: Enclosing) -> str:
        """Return the text that replaces a parameter. It may be any argument or expression."""
        match tree:
            case ast.Call(func=ast.Name(id=name)) if name in self._structs or name == "struct":
                return str(self._argument(item, tree, inside).value)
        return f"({_text(item, tree)})"

    def _struct(self, item: DocValue, members: Iterable[str], parts: Mapping[str, DocValue] | None = None) -> DocValue:
        text = f"struct({', '.join(members)})"
        if len(text) > MAX_CHARACTERS:
            raise item.error(f"written out, a struct is longer than the limit of {MAX_CHARACTERS} characters")
        self._count(item, text)
        return AssembledValue(text, item.file, item.path, parts or {})


def _by_member(item: DocValue, keywords: list[ast.keyword]) -> dict[str, ast.expr]:
    members = {item.holding(each.arg).identifier(): each.value for each in keywords}
    if len(members) < len(keywords):
        raise item.error("a struct names a member twice")
    return members


def _text(item: DocValue, tree: ast.expr) -> str:
    try:
        return ast.unparse(tree)
    except RecursionError:
        raise item.error("an argument is nested too deeply") from None
