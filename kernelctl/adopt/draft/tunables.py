"""This module drafts a kernel's params and its `entry`, with starting values from the source."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from kernelctl.adopt.cuda.expressions import Untranslatable, constant, translate
from kernelctl.adopt.cuda.launches import Use, find_uses
from kernelctl.adopt.cuda.signature import DTYPES, CudaSignature, Declaration
from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.cuda.tokens import Tokens, text_of
from kernelctl.adopt.known_macros import header_defining

GUESS = 16  # for a tunable with no value: a legal tile, block side or unroll count in most kernels
BLOCK_EXTENT = re.compile(
    r"k?(\w*_)?((block|work_?group)_?(size|dim|threads)|n?(um_?)?threads(_?per_?block)?|tpb)(_?(?P<axis>[xyz]))?", re.I
)
_SHAPES_THE_WORK = re.compile(
    r"tile|block|thread|unroll|step|stage|vec|warps(?!ize)|iter|items|elem|chunk|^[BWT][MNK]$", re.I
)


@dataclass
class Tunable:
    """A `Tunable` is one of the draft's params."""

    values: list[int]  # the default is first
    scope: str = "macro"
    comment: str = ""


@dataclass
class Tunables:
    """`Tunables` are a kernel's params, with the instance that they make and the places that use the kernel."""

    params: dict[str, Tunable]
    uses: list[Use]
    entry: str = ""
    types: dict[str, str] = field(default_factory=dict)  # for each type parameter, of the kernel or of its launcher
    aliases: dict[str, str] = field(default_factory=dict)  # the params that the launcher's own constants stand for


def draft_tunables(source: CudaSource, kernel: CudaSignature, undefined: Sequence[str]) -> Tunables:
    """Return a kernel's tunables. `undefined` are the names that the source expects its build to define."""
    params = {name: _guess(name, "macro", "the source does not define it") for name in undefined}
    for name, found in source.tunables(kernel).items():
        if found.is_default or _SHAPES_THE_WORK.search(name):
            params[name] = Tunable([found.value])
    in_code = set(source.body(kernel))  # a name that is also used there has no value, which the compiler reports
    params |= {
        name: Tunable([0], comment="only an #if reads it")
        for name in source.unset_switches()
        if name not in {*params, *in_code}
    }
    params = {name: each for name, each in params.items() if not header_defining(name)}
    tunables = Tunables(params, find_uses(source, kernel, params))
    arguments = _TemplateReader(source, kernel, tunables).arguments()
    tunables.entry = kernel.name + (f"<{', '.join(arguments)}>" if kernel.template else "")
    return tunables


def widen(params: Mapping[str, Tunable]) -> None:
    """Add half and twice the value to each param that has only one, and whose name says that it divides up the work."""
    for name, each in params.items():
        if len(each.values) == 1 and _SHAPES_THE_WORK.search(name) and (value := each.values[0]) > 0:
            each.values += [value // 2] * (value % 2 == 0) + [2 * value]


def _guess(name: str, scope: str, why: str) -> Tunable:
    is_whole_block = (found := BLOCK_EXTENT.fullmatch(name)) and not found["axis"]
    return Tunable([256 if is_whole_block else GUESS], scope, f"TODO: a guess, since {why}")


class _TemplateReader:
    """A `_TemplateReader` chooses a template's arguments, from the first instance in the source and those like it."""

    def __init__(self, source: CudaSource, kernel: CudaSignature, tunables: Tunables) -> None:
        self._source, self._kernel, self._tunables = source, kernel, tunables
        self._instances = [use for use in tunables.uses if use.template]

    def arguments(self) -> list[str]:
        """Return the text of each argument. Trailing ones that are best left to their defaults are left out."""
        found = [self._argument(index, each) for index, each in enumerate(self._kernel.template)]
        while found and found[-1] is None:
            found.pop()
        return [text or each.default or "" for text, each in zip(found, self._kernel.template, strict=False)]

    def _argument(self, index: int, parameter: Declaration) -> str | None:
        tunables, name = self._tunables, parameter.name
        first = self._instances[0].template if self._instances else []
        given = first[index] if index < len(first) else None
        if not name and parameter.default:  # an enable_if
            return None
        if parameter.type == "typename":
            return self._type(parameter, given)
        if parameter.stars or not parameter.dtype:
            return text_of([tunables.types.get(word, word) for word in given]) if given else None
        if given and len(given) == 1 and given[0] in tunables.params and tunables.params[given[0]].scope == "macro":
            return f"{{{given[0]}}}"
        default = self._source.lex(parameter.default or "")
        written: list[tuple[Tokens, Use | None]] = [
            (use.template[index] if index < len(use.template) else default, use) for use in self._instances
        ]
        values = [
            value
            for tokens, use in written or [(default, None)]
            if (value := evaluate(tokens, self._source, use)) is not None
        ]
        if parameter.dtype == "bool" and self._instances and values:  # it may change the result, so it is not tuned
            return "true" if values[0] else "false"
        if parameter.dtype == "bool":
            values = [*values, 0, 1]
        elif not values and parameter.default and not given:
            return None
        tunables.params[name] = (
            Tunable([*dict.fromkeys(values)], "template")
            if values
            else _guess(name, "template", "no instance shows it")
        )
        if given and len(given) == 1 and given[0].isidentifier():
            tunables.aliases.setdefault(given[0], name)
        return f"{{{name}}}"

    def _type(self, parameter: Declaration, given: Tokens | None) -> str | None:
        """Return a type argument. One that only the launcher knows, such as its own `T`, becomes `float`."""
        types = self._tunables.types
        text = text_of([types.get(word, word) for word in given or self._source.lex(parameter.default or "float")])
        if text.isidentifier() and text not in DTYPES and not self._source.type_named(text):
            types[text], text = "float", "float"
        types[parameter.name] = text
        return text


def evaluate(tokens: Tokens, source: CudaSource, use: Use | None) -> int | None:
    """Return the value of a constant expression where a kernel is used, or None if it is not known."""

    def resolve(name: str) -> ast.expr:
        definition = (use and use.definition(name)) or source.definition(name)
        return translate(source.expanded(definition or []), resolve)

    with suppress(Untranslatable, RecursionError):
        return constant(translate(source.expanded(tokens), resolve))
    return None
