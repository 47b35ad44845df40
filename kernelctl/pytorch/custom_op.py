"""From one description of an operator to its custom ops: one that returns its outputs, and one that writes them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelctl.errors import InputError, KernelctlError
from kernelctl.pytorch.gradients import requires_grad
from kernelctl.pytorch.written_views import put_together, take_apart

NO_GRADIENT = "kernelctl's operators have no gradients; call them under torch.no_grad(), or detach their inputs"
_LIBRARY = torch.library.Library("kernelctl", "FRAGMENT")


class CustomOp:
    """Registers `kernelctl::NAME`, and `NAME_out`, which the compiler turns into `NAME_in_place`.

    `operands` and `options` are parts of a schema. An option may be None, which leaves it out. `writes` names further
    operands that the kernel changes; with any, there is no `kernelctl::NAME`. `allocate` gives the list of outputs, and
    is the fake implementation too, so the two cannot disagree. `run` is called with the arguments, that list as `out`,
    and any `workspace`.
    """

    def __init__(
        self,
        name: str,
        operands: str,
        options: str,
        allocate: Callable[..., list[Any]],
        run: Callable[..., object],
        writes: tuple[str, ...] = (),
    ) -> None:
        self._name, self._allocate, self._run, self._writes = name, allocate, run, writes
        declared = [part.split() for part in f"{operands}, {options}".split(",") if part.strip()]
        self.options = tuple(part.split()[1] for part in options.split(",") if part)
        self._names = tuple(each for _, each in declared)
        schema = ", ".join(f"{kind} {each}" + "=None" * (each in self.options) for kind, each in declared)

        # What is written is the outputs, then the operands in `writes`, then any workspace.
        out = f"{name}_out(Tensor(w!)[] written, int outputs, {schema}) -> ()"
        _LIBRARY.define(out, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(f"{name}_out", self._through_bases, "CompositeImplicitAutograd")
        in_place = f"(Tensor(w!)[] bases, SymInt[] places, int outputs, {schema}) -> ()"
        self._in_place = _define(f"{name}_in_place", in_place, self._writing, "bases")
        if not writes:
            op = _define(name, f"({schema}) -> Tensor[]", self._returning)
            op.register_fake(lambda *values: allocate(**self._given(values)))
            op.register_autograd(_backward, setup_context=_keep_shapes)

    def __call__(self, *, out: Any = None, workspace: Any = None, stream: Any = None, **arguments: Any) -> Any:
        """Returns the output, or a tuple of them. `out` may have None for those to allocate."""
        if stream is not None:
            raise InputError(
                f"{self._name}: a call that is compiled, or whose arguments require a gradient, takes no stream=; "
                "use torch.cuda.stream()"
            )
        outputs = [] if out is None else list(out) if isinstance(out, (tuple, list)) else [out]
        others = [arguments.pop(name) for name in self._writes] + ([] if workspace is None else [workspace])
        if not others and all(each is None for each in outputs):
            outputs = getattr(torch.ops.kernelctl, self._name)(**arguments)
        else:
            if torch.is_grad_enabled() and requires_grad([*outputs, *others, *arguments.values()], torch.Tensor):
                raise InputError(f"{self._name}: an argument requires a gradient, and {NO_GRADIENT}")
            if not outputs or any(each is None for each in outputs):
                fresh = self._allocate(**{name: value for name, value in arguments.items() if value is not None})
                outputs = [new if old is None else old for old, new in zip(outputs, fresh, strict=False)] or fresh
            getattr(torch.ops.kernelctl, f"{self._name}_out")(outputs + others, len(outputs), **arguments)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _given(self, values: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher drops the options at the end that are None."""
        return {name: value for name, value in zip(self._names, values, strict=False) if value is not None}

    def _returning(self, *values: Any) -> list[Any]:
        arguments = self._given(values)
        outputs = self._allocate(**arguments)
        self._run(out=outputs, **arguments)
        return outputs

    def _through_bases(self, written: list[Any], *values: Any) -> None:
        self._in_place(*take_apart(written), *values)

    def _writing(self, bases: list[Any], places: list[int], outputs: int, *values: Any) -> None:
        written = put_together(bases, places)
        others = dict(zip((*self._writes, "workspace"), written[outputs:], strict=False))
        self._run(out=written[:outputs], **others, **self._given(values))


def _define(name: str, schema: str, function: Callable[..., object], *writes: str) -> Any:
    tags = [torch.Tag.needs_exact_strides]
    return torch.library.custom_op(f"kernelctl::{name}", function, mutates_args=writes, schema=schema, tags=tags)


def _refuse(gradient: Any, shape: Sequence[int], dtype: Any) -> Any:
    raise KernelctlError(NO_GRADIENT)


# torch.compile traces the backward pass along with the forward one. As an op, the refusal waits until it is run.
_no_gradient = _define("no_gradient", "(Tensor of, SymInt[] shape, ScalarType dtype) -> Tensor", _refuse)
_no_gradient.register_fake(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))


def _keep_shapes(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.inputs = _each_tensor(inputs, lambda tensor: torch.empty_like(tensor, device="meta"))


def _backward(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    wanted = ctx.inputs[: len(ctx.needs_input_grad)]
    return tuple(_each_tensor(wanted, lambda like: _no_gradient(gradients[0], like.shape, like.dtype)))


def _each_tensor(values: Sequence[Any], function: Callable[[Any], Any]) -> list[Any]:
    """In the form that autograd wants: lists of tensors stay lists, and whatever else is not a tensor becomes None."""
    results: list[Any] = []
    for value in values:
        if isinstance(value, list) and all(isinstance(each, torch.Tensor) for each in value):
            results.append([function(each) for each in value])
        else:
            results.append(function(value) if isinstance(value, torch.Tensor) else None)
    return results
