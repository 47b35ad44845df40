"""This module finds where a source instantiates and launches a kernel.

It reads tokens and not libclang's tree, which drops each statement that uses a header that was not read.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from kernelctl.adopt.cuda.signature import CudaSignature
from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.cuda.tokens import Tokens, closing, expression_at, split

CHANGES = ("+=", "-=", "*=", "/=", "<<=", ">>=", "++", "--")
_ASSERTIONS = ("assert", "static_assert")


@dataclass(frozen=True)
class Use:
    """A `Use` is one place where host code names a kernel. A part that it lacks is empty."""

    template: list[list[str]]
    configuration: list[list[str]]  # between <<< and >>>
    arguments: list[list[str]]
    before: list[str]  # the code that leads to it, without the blocks that have ended

    def definition(self, name: str) -> list[str] | None:
        """Return what a local variable, or its `name.x`, was last set to. `dim3 a(1, 2)` gives `dim3(1, 2)`."""
        code, words = self.before, [word for part in name.split(".") for word in (".", part)][1:]
        for start in reversed(range(1, len(code) - len(words))):
            if code[start : (after := start + len(words))] != words or code[start - 1] in (".", "->"):
                continue
            if code[after] in CHANGES:
                return None
            if code[after] == "=":
                return expression_at(code, after + 1)
            statement = code[max((i for i in range(start) if code[i] in (";", "{")), default=0) : start]
            if "dim3" in statement[:3] and code[start - 1] in ("dim3", ",") and code[after] in ("(", "{", ";"):
                return ["dim3", "(", *code[after + 1 : closing(code, after)], ")"]
        return None

    def assertions(self) -> list[list[str]]:
        """Return the conditions that the host code asserts before it gets here."""
        code = self.before
        starts = [index + 1 for index, word in enumerate(code[:-1]) if word in _ASSERTIONS and code[index + 1] == "("]
        return [item for start in starts for item in split(code[start + 1 : closing(code, start)])[:1]]


def find_uses(source: CudaSource, kernel: CudaSignature, keep: Collection[str]) -> list[Use]:
    """Return a kernel's instances and launches, launches first. The macros to `keep` are not expanded in them."""
    *functions, whole_file = source.users(kernel, keep)
    uses = [use for code in functions for use in _uses_in(code, kernel.short_name)]
    uses = uses or _uses_in(whole_file, kernel.short_name)  # explicit instantiations are outside any function
    return sorted(uses, key=lambda use: not use.configuration)


def _uses_in(code: list[str], name: str) -> list[Use]:
    uses = []
    for start in (index for index, word in enumerate(code) if word == name):
        index, template, configuration, arguments = start + 1, [], [], []
        if code[index : index + 1] == ["<"]:
            end = closing(code, index)
            inner = [">"] * (len("".join(code[end : end + 1])) - 1)  # of a `>>`
            template, index = split([*code[index + 1 : end], *inner], angles=True), end + 1
        if code[start - 1] == "=" and (alias := code[start - 2], "<<<") in (pairs := list(pairwise(code[index:]))):
            index += pairs.index((alias, "<<<")) + 1  # `auto kernel = f<1>;`, and later `kernel<<<...>>>`
        before = code[:index]
        if code[index : index + 1] == ["<<<"] and ">>>" in code[index:]:
            end = code.index(">>>", index)
            configuration = split(code[index + 1 : end])
            arguments = split(code[end + 2 : closing(code, end + 1)]) if end + 1 < len(code) else []
        if template or len(configuration) > 1:
            uses.append(Use(template, configuration * (len(configuration) > 1), arguments, _open_scopes(before)))
    return uses


def _open_scopes(code: Tokens) -> list[str]:
    """Return code without the blocks of statements that end within it."""
    kept: list[str] = []
    index = 0
    while index < len(code):
        is_block = code[index] == "{" and kept[-1:] in ([")"], ["else"], ["do"], [";"], ["{"], [":"])
        if is_block and (end := closing(code, index)) < len(code):
            kept, index = [*kept, ";"], end + 1
        else:
            kept.append(code[index])
            index += 1
    return kept
