"""This module derives a kernel's torch custom ops from its manifest: their schemas, writes and fake outputs."""

import itertools
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelctl.errors import InputError, unknown
from kernelctl.files import digest
from kernelctl.pytorch.gradients import NO_GRADIENT, refuse_gradients
from kernelctl.pytorch.output_shapes import missing_outputs
from kernelctl.pytorch.routing import Target, constant_when_traced
from kernelctl.pytorch.written_views import rebuild_views, split_views
from kernelctl.spec.manifest.model import Manifest

_LIBRARY = torch.library.Library("kernelctl", "FRAGMENT")
_WORKSPACE = "*"  # stands for `workspace=` among the names of the written tensors
_ABSENT_RANK = 12  # a bool tensor with this many axes marks an output that a problem does not have
_ops: dict[str, "CustomOp"] = {}
_lock = threading.Lock()


class CustomOp:
    """A `CustomOp` registers three ops for one kernel.

    `NAME` returns new outputs. `NAME_out` writes the tensors that it is given and returns the other outputs, and the
    compiler turns it into allocations and `NAME_in_place`. All three take the manifest's inputs, scalars and problem
    values, each of them optional. A kernel that takes text also takes that, with the inputs that the text adds.
    """

    def __init__(self, name: str, manifest: Manifest, target: Callable[[str | None], Target]) -> None:
        self.name, self.kernel_name, self.target = name, manifest.name, target
        self.types = {each: "Tensor" for each, tensor in manifest.tensors.items() if tensor.role == "in"}
        self.types |= {
            each: "float" if scalar.kind == "float" else "SymInt" for each, scalar in manifest.scalars.items()
        }
        for each, key in manifest.problem.items():
            self.types[each] = "SymInt" if all(isinstance(choice, int) for choice in key.choices) else "str"
        self.takes_text = manifest.text is not None
        parameters = [f"{kind}? {each}" for each, kind in self.types.items()] + ["SymInt? sms"]
        if manifest.text:
            parameters += [f"str? {manifest.text.key}", "str added_names", "Tensor[] added_tensors"]
            parameters += ["float[] added_scalars"]
        schema = ", ".join(parameters)

        out = f"{name}_out(Tensor(w!)[] written_tensors, str written_names, {schema}) -> Tensor[]"
        _LIBRARY.define(out, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(f"{name}_out", self._allocate_and_write, "CompositeImplicitAutograd")
        in_place = f"(Tensor(w!)[] written_bases, SymInt[] written_places, str written_names, {schema}) -> ()"
        self._in_place = _define(f"{name}_in_place", in_place, self._write, "written_bases")
        functional = _define(name, f"({schema}) -> Tensor[]", self._return)
        functional.register_fake(lambda *values: list(self._allocate(values, {}).values()))
        refuse_gradients(functional)

    def _unpack(self, values: Sequence[Any]) -> tuple[Target, dict[str, Any], int | None]:
        """Return the kernel, its arguments by name and the cap on SMs, from an op's arguments."""
        arguments = {name: value for name, value in zip(self.types, values, strict=False) if value is not None}
        sms, *rest = values[len(self.types) :]
        text, names, tensors, scalars = rest or (None, "", (), ())
        arguments.update(zip(names.split(), [*tensors, *scalars], strict=True))
        return self.target(text), arguments, sms

    def _allocate(self, values: Sequence[Any], written: dict[str, Any]) -> dict[str, Any]:
        (manifest, _), arguments, _ = self._unpack(values)
        arguments |= written
        like = next(value for value in arguments.values() if isinstance(value, torch.Tensor))
        return {
            name: like.new_empty_strided(layout.shape, layout.strides, dtype=getattr(torch, layout.dtype.common_name))
            for name, layout in missing_outputs(manifest, arguments).items()
        }

    def _return(self, *values: Any) -> list[Any]:
        (_, run), arguments, sms = self._unpack(values)
        outputs = run(arguments, None, None, sms)
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    def _allocate_and_write(self, tensors: list[Any], names: str, *values: Any) -> list[Any]:
        """Return one tensor for each output that is not given, since the caller cannot evaluate their conditions."""
        given = dict(zip(names.split(), tensors, strict=True))
        fresh = self._allocate(values, given)
        self._in_place(*split_views([*tensors, *fresh.values()]), " ".join([*given, *fresh]), *values)
        (manifest, _), _, _ = self._unpack(values)
        return [
            fresh[name] if name in fresh else tensors[0].new_empty((0,) * _ABSENT_RANK, dtype=torch.bool)
            for name, tensor in manifest.tensors.items()
            if tensor.role != "in" and name not in given
        ]

    def _write(self, bases: list[Any], places: list[int], names: str, *values: Any) -> None:
        (_, run), arguments, sms = self._unpack(values)
        written = dict(zip(names.split(), rebuild_views(bases, places), strict=True))
        workspace = written.pop(_WORKSPACE, None)
        run(arguments | written, None, workspace, sms)


def register(manifest: Manifest, target: Callable[[str | None], Target], name: str | None = None) -> str:
    """Register a kernel's ops, and return their name. `target` gives the kernel to run for a text, or for none.

    The default name has a hash of the manifest, because torch's caches on disk know an op only by its name. A second
    kernel from the same manifest, which may have other tables, gets a number too.
    """
    with _lock:
        if name is None:
            stem = f"{manifest.name}_{digest(json.dumps(manifest.document, default=str))[:8]}"
            names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            name = next(each for each in names if each not in _ops)
        if name not in _ops:
            _ops[name] = CustomOp(name, manifest, target)
    return name


def call(
    name: str, text: str | None, arguments: Mapping[str, Any], stream: Any, workspace: Any, sms: int | None
) -> Any:
    """Call a kernel's op, and return its output or a tuple of them. torch.compile traces this."""
    kernel = _kernel_name(name)
    if stream is not None:
        raise InputError(
            f"{kernel}: a call that is compiled, or whose arguments require a gradient, takes no stream=; "
            "use torch.cuda.stream()"
        )
    given = {key: value for key, value in arguments.items() if value is not None}
    own, added, outputs, takes_text = _parameters(name, text, " ".join(given))
    values = [_converted(kernel, key, kind, given[key]) if key in given else None for key, kind in own] + [sms]
    if takes_text:
        extras = [_converted(kernel, key, kind, given[key]) for key, kind in added]
        tensors = [each for each in extras if isinstance(each, torch.Tensor)]
        values += [text, " ".join([key for key, _ in added]), tensors, extras[len(tensors) :]]
    written = {key: _converted(kernel, key, "Tensor", given[key]) for key in outputs if key in given}
    if workspace is not None:
        written[_WORKSPACE] = _converted(kernel, "workspace", "Tensor", workspace)
    if written:
        if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in given.values()):
            raise InputError(f"{kernel}: an argument requires a gradient, and {NO_GRADIENT}")
        fresh = list(getattr(torch.ops.kernelctl, f"{name}_out")(list(written.values()), " ".join(written), *values))
        results = [written[key] if key in written else fresh.pop(0) for key in outputs]
        results = [each for each in results if each.dtype != torch.bool or each.dim() != _ABSENT_RANK]
    else:
        results = getattr(torch.ops.kernelctl, name)(*values)
    return results[0] if len(results) == 1 else tuple(results)


_Typed = tuple[tuple[str, str], ...]  # names, each with its type in a schema


@constant_when_traced
def _kernel_name(name: str) -> str:
    """Return the name that the user knows an op's kernel by."""
    return _ops[name].kernel_name


@constant_when_traced
def _parameters(name: str, text: str | None, given: str) -> tuple[_Typed, _Typed, tuple[str, ...], bool]:
    """Return an op's own parameters, those that the text adds, the written tensors, and whether the op takes text."""
    op, names = _ops[name], given.split()
    manifest, _ = op.target(text)
    known = [*manifest.tensors, *manifest.scalars, *manifest.problem]
    for each in set(names).difference(known):
        raise InputError(f"{manifest.name}: {unknown('argument', each, known)}")
    outputs = tuple(each for each, tensor in manifest.tensors.items() if tensor.role != "in")
    inputs = [(each, "Tensor") for each in manifest.tensors] + [(each, "float") for each in manifest.scalars]
    added = tuple((each, kind) for each, kind in inputs if each in names and each not in (*op.types, *outputs))
    return tuple(op.types.items()), added, outputs, op.takes_text


def _converted(kernel: str, name: str, kind: str, value: Any) -> Any:
    """Return an argument as the type that the schema gives it."""
    if kind == "Tensor":
        tensor = value if isinstance(value, torch.Tensor) else getattr(value, "torch_tensor", None)
        if tensor is None:
            raise InputError(
                f"{kernel}: {name} must be a torch tensor when the call is traced or an argument requires a gradient; "
                "for a QuantizedWeight, import torch before calling cuda()"
            )
        return tensor
    if kind == "float":
        if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise InputError(f"{kernel}: {name} requires a gradient, and {NO_GRADIENT}")
        return float(value)
    if kind == "str":
        return str(value)
    if isinstance(value, float) and value != int(value):
        raise InputError(f"{kernel}: {name} must be a whole number, not {value}")
    return value if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool) else int(value)


def _define(name: str, schema: str, function: Callable[..., object], *writes: str) -> Any:
    tags = [torch.Tag.needs_exact_strides]
    return torch.library.custom_op(f"kernelctl::{name}", function, mutates_args=writes, schema=schema, tags=tags)
