"""This module parses an epilogue's text into a tree, and spells equal trees alike. The text is never run."""

import ast
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kernelctl.errors import InputError, unknown
from kernelctl.spec.document import IDENTIFIER
from kernelctl.wording import counted

MAX_CHARACTERS, MAX_OPERATIONS, MAX_DEPTH, MAX_INPUTS, MAX_OUTPUTS = 8000, 400, 40, 16, 8
FORMS = ("matrix", "row", "column", "scalar", "stacked")
HALVES = ("gate", "up")  # the two sums that a gated epilogue has in place of `acc`
TYPES = ("bf16", "f16", "f32")
FUNCTIONS = {"where": 3, "clamp": 3, "min": 2, "max": 2, "pow": 2} | dict.fromkeys(
    ["abs", "exp", "log", "sqrt", "tanh", "erf", "floor", "relu", "sigmoid", "silu", "gelu", "gelu_tanh"], 1
)
SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_OPERATORS |= {ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne", ast.Gt: "lt", ast.GtE: "le"}
_COMMUTATIVE = {"add", "mul", "min", "max", "eq", "ne"}


class Input(NamedTuple):
    """An `Input` is the form and the element type of one of an epilogue's inputs."""

    form: str = "matrix"
    dtype: str | None = None  # None is the type of the GEMM's own output

    def __str__(self) -> str:
        return f"{self.form}[{self.dtype}]" if self.dtype else self.form


@dataclass(frozen=True)
class Term:
    """A `Term` is a node of an expression: a sum, an `input` with its name, a `number`, or an operation."""

    op: str
    args: tuple["Term", ...] = ()
    value: str = ""

    @cached_property
    def size(self) -> int:
        return 1 + sum(arg.size for arg in self.args)

    @cached_property
    def depth(self) -> int:
        return 1 + max((arg.depth for arg in self.args), default=0)

    def names(self) -> list[str]:
        return [self.value] if self.op == "input" else [name for arg in self.args for name in arg.names()]

    def text(self, names: Mapping[str, object]) -> str:
        args = [arg.text(names) for arg in self.args]
        if self.op in SYMBOLS:
            return f"({args[0]} {SYMBOLS[self.op]} {args[1]})"
        if args:
            return f"(-{args[0]})" if self.op == "neg" else f"{self.op}({', '.join(args)})"
        return str(names[self.value]) if self.op == "input" else self.value or self.op

    def sorted(self, inputs: Mapping[str, Input]) -> "Term":
        """Return the term with commuting operands sorted, whatever their inputs are called. Nothing is regrouped."""
        args = [arg.sorted(inputs) for arg in self.args]
        if self.op in _COMMUTATIVE:
            args.sort(key=lambda arg: arg.text(inputs))
        return Term(self.op, tuple(args), self.value)


class Output(NamedTuple):
    """An `Output` is one result of an epilogue. A `dtype` of None is the type of the GEMM's own output."""

    dtype: str | None
    term: Term


@dataclass(frozen=True)
class Epilogue:
    """An `Epilogue` is parsed text: its inputs and its outputs, by the names that the text gives them."""

    inputs: dict[str, Input]  # in the order of their first use, and then a stacked one
    outputs: dict[str, Output]
    is_gated: bool

    @property
    def stacked(self) -> str | None:
        """Return the name of the input that is added to `gate` and `up`, if there is one."""
        return next((name for name, each in self.inputs.items() if each.form == "stacked"), None)

    @cached_property
    def canonical(self) -> str:
        """Return the text that all spellings of this epilogue share, with inputs `x0`... and outputs `y0`..."""
        names = {name: f"x{index}" for index, name in enumerate(self.inputs)}
        declared = [f"{names[name]}: {each}" for name, each in self.inputs.items()]
        assigned = [
            f"y{index}{f': {output.dtype}' if output.dtype else ''} = {output.term.text(names)}"
            for index, output in enumerate(self.outputs.values())
        ]
        return "; ".join(declared + assigned)


def parse(text: str, given: Mapping[str, Input] | None = None) -> Epilogue:
    """Return the parsed text. `given` has a call's inputs; without it, an undeclared input is a matrix."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"epilogue: longer than the limit of {MAX_CHARACTERS} characters")
    return _Parser("; ".join(line.strip(" \t;") for line in text.splitlines() if line.strip(" \t;")), given).epilogue()


class _Parser:
    def __init__(self, text: str, given: Mapping[str, Input] | None) -> None:
        self.text, self.given = text, given
        self.inputs = dict(given or {})
        self.outputs: dict[str, Output] = {}
        self.is_gated = False

    def error_at(self, at: ast.expr | ast.stmt | None, message: str) -> InputError:
        """Return an error that quotes the text, with the offending part marked »like this«."""
        if at is None:
            return InputError(f"epilogue: {message}")
        raw, start, end = self.text.encode(), at.col_offset, at.end_col_offset
        before, part, after = (piece.decode() for piece in (raw[:start], raw[start:end], raw[end:]))
        return InputError(f"epilogue: {message}: {before[-60:]}»{part[:80]}«{after[:60]}")

    def epilogue(self) -> Epilogue:
        try:
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(self.text)
            self.is_gated = self.has_halves(module)
            for statement in module.body:
                self.statement(statement)
        except SyntaxError as error:
            at = max((error.offset or 1) - 1, 0)
            raise self.error_at(None, f"{error.msg}: {self.text[:at][-60:]}»{self.text[at:][:60]}«") from None
        except (RecursionError, MemoryError):
            raise self.error_at(None, f"nested deeper than the limit of {MAX_DEPTH}") from None
        outputs = {name: Output(each.dtype, each.term.sorted(self.inputs)) for name, each in self.outputs.items()}
        used = dict.fromkeys(name for output in outputs.values() for name in output.term.names())
        stacked = [name for name, each in self.inputs.items() if each.form == "stacked"]
        if stacked and (len(stacked) > 1 or stacked[0] in used or not self.is_gated):
            message = "only one input can be stacked, and a text does not use it: it is added to `gate` and `up`"
            raise self.error_at(None, f"{stacked[-1]!r}: {message}")
        used |= dict.fromkeys(stacked)
        if unused := [name for name in self.inputs if name not in used]:
            raise self.error_at(None, f"the input {unused[0]!r} is not used in {self.text[:80]!r}")
        if not 1 <= len(outputs) <= MAX_OUTPUTS or len(used) > MAX_INPUTS:
            raise self.error_at(None, f"there must be 1 to {MAX_OUTPUTS} outputs, and at most {MAX_INPUTS} inputs")
        return Epilogue({name: self.inputs[name] for name in used}, outputs, self.is_gated)

    def has_halves(self, module: ast.Module) -> bool:
        """Return whether the text has `gate` and `up` in place of `acc`, with neither as an input or an output."""
        names = [node for node in ast.walk(module) if isinstance(node, ast.Name)]
        taken = {*self.inputs, *(node.id for node in names if isinstance(node.ctx, ast.Store))}
        return ({node.id for node in names} - taken) & {"acc", *HALVES} == {*HALVES}

    def statement(self, tree: ast.stmt) -> None:
        match tree:
            case ast.Expr(value=value):
                self.assign(tree, "d", None, value)
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                self.assign(tree, name, None, value)
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation, value=ast.expr() as value):
                self.assign(tree, name, self.word(annotation, "type", TYPES), value)
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation):
                typed = annotation if isinstance(annotation, ast.Subscript) else None
                form = self.word(typed.value if typed else annotation, "form", FORMS)
                dtype = self.word(typed.slice, "type", TYPES) if typed and form != "scalar" else None
                if self.given is None:  # a call's own tensors say what they are
                    self.inputs[name] = Input(form, dtype)
            case _:
                raise self.error_at(tree, "expected an expression, `name = expression`, or `name: form`")

    def word(self, tree: ast.expr, what: str, options: tuple[str, ...]) -> str:
        if (word := ast.unparse(tree).lower()) not in options:
            raise self.error_at(tree, unknown(what, word, options))
        return word

    def assign(self, at: ast.stmt, name: str, dtype: str | None, value: ast.expr) -> None:
        term = self.term(value)
        if name == "acc" or name in self.outputs or name in self.inputs:
            raise self.error_at(at, f"the name {name!r} is already in use")
        self.outputs[name] = Output(dtype, term)
        if sum(output.term.size for output in self.outputs.values()) > MAX_OPERATIONS:
            raise self.error_at(at, f"larger than the limit of {MAX_OPERATIONS} operations")

    def term(self, tree: ast.expr) -> Term:
        match tree:
            case ast.Constant(value=int(number) | float(number)) if abs(number) < 3.4e38:
                return Term("number", value=repr(math.fabs(number)))
            case ast.Name(id=name):
                return self.name(tree, name)
            case ast.UnaryOp(op=ast.USub()):
                return self.operation(tree, "neg", tree.operand)
            case ast.BinOp(op=op) if type(op) in _OPERATORS:
                return self.operation(tree, _OPERATORS[type(op)], tree.left, tree.right)
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                pair = (right, left) if isinstance(op, ast.Gt | ast.GtE) else (left, right)
                return self.operation(tree, _OPERATORS[type(op)], *pair)
            case ast.Call(func=ast.Name(id=function), args=args, keywords=[]):
                if function not in FUNCTIONS:
                    raise self.error_at(tree.func, unknown("function", function, FUNCTIONS))
                if len(args) != FUNCTIONS[function]:
                    raise self.error_at(tree, f"{function} takes {counted(FUNCTIONS[function], 'argument')}")
                return self.operation(tree, function, *args)
        raise self.error_at(tree, "this is not allowed")

    def name(self, at: ast.expr, name: str) -> Term:
        if name in (HALVES if self.is_gated else ["acc"]):
            return Term(name)
        if name in self.outputs:
            return self.outputs[name].term
        if name not in self.inputs and (self.given is not None or not IDENTIFIER.fullmatch(name)):
            known = [*(HALVES if self.is_gated else ["acc"]), *self.inputs]
            raise self.error_at(at, f"no input was given for it: {unknown('name', name, known)}")
        self.inputs.setdefault(name, Input())
        return Term("input", value=name)

    def operation(self, at: ast.expr, op: str, *args: ast.expr) -> Term:
        term = Term(op, tuple(map(self.term, args)))
        if term.depth > MAX_DEPTH:
            raise self.error_at(at, f"nested deeper than the limit of {MAX_DEPTH}")
        return term
