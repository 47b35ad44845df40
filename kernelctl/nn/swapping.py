"""This module walks a model, swaps what can be swapped, and writes the report."""

import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from kernelctl import ops
from kernelctl.errors import InputError, unknown
from kernelctl.kernels.gemm_quant.rounding import check_rounding
from kernelctl.nn.eligibility import DTYPES, CannotSwap, check_plain
from kernelctl.nn.fusing import fuse_children, shared_parameters
from kernelctl.nn.linear import is_linear, swap_linear
from kernelctl.nn.quantized import QuantizedExperts, QuantizedLinear, QuantizedModule
from kernelctl.nn.quantizing import check_quantizable, owners_of, quantize_layers, rounded
from kernelctl.nn.report import SwapReport


def swap(model: torch.nn.Module, *, bits: int | None = None, group: int = 128, skip: Iterable[str] = ()) -> SwapReport:
    """Make a model's linear layers, experts and decode attention run on kernelctl, in place, and return a report.

    `bits`, 4 or 8, also rounds the weights to integers, with a scale for each `group` inputs, or for each row if that
    is -1. `skip` has patterns such as `*.layers.0.*`, and the modules that they name are left with all that they hold.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"swap: model must be a torch.nn.Module, not {type(model).__name__}")
    if bits is not None:
        check_rounding(bits, group)
    with torch.inference_mode(False), torch.no_grad():
        return _Swap(model, [skip] if isinstance(skip, str) else list(skip)).run(bits, group)


class _Swap:
    """A `_Swap` is one pass over a model."""

    def __init__(self, model: torch.nn.Module, skip: list[str]) -> None:
        self._model, self._report = model, SwapReport()
        self._not_quantized: dict[str, str] = {}  # with the reason
        self._skipped = _matching(model, skip)
        self._shared = shared_parameters(model)
        self._has_transformers = any(
            kind.__module__.startswith("transformers.") for each in model.modules() for kind in type(each).__mro__
        )

    def run(self, bits: int | None, group: int) -> SwapReport:
        if bits is not None:
            self._quantize(bits, group)
        for name, module in self._modules():
            try:
                if operator := self._swap(name, module):
                    note = self._not_quantized.get(name)
                    self._report.replaced[name] = f"{operator}, not quantised: {note}" if note else operator
            except CannotSwap as reason:
                self._report.left[name] = str(reason)
        for name, module in self._modules():
            self._fuse(name, module)
        return self._report

    def _modules(self) -> list[tuple[str, Any]]:
        self._report.left |= dict.fromkeys(self._skipped, "it is in `skip`")
        prefixes = tuple(name and f"{name}." for name in self._skipped)
        return [(name, each) for name, each in self._model.named_modules() if not f"{name}.".startswith(prefixes)]

    def _swap(self, name: str, module: Any) -> str | None:
        """Swap a module, and return its operator, or None if it is not of a kind that kernelctl runs."""
        if isinstance(module, QuantizedLinear | QuantizedExperts):
            return module.describe()
        if is_linear(module):
            swap_linear(module)
            return "gemm"
        if not self._has_transformers:
            return None
        from kernelctl.nn import attention, experts

        if experts.is_experts(module):
            experts.swap_experts(module)
            return "moe"
        if attention.is_attention(module):
            attention.swap_attention(module, next(reversed(self._transformers_above(name)), None))
            return "attention_decode"
        return None

    def _fuse(self, name: str, module: Any) -> None:
        # transformers' attention only splits the last axis of Q, K and V into heads, which a view allows.
        takes_views = type(module).__module__.startswith("transformers.") and hasattr(module, "_kernelctl_steps")
        for is_fused, text in fuse_children(module, self._shared, takes_views):
            part = self._report.fused if is_fused else self._report.left
            part[name] = f"{part[name]}; {text}" if name in part else text

    def _quantize(self, bits: int, group: int) -> None:
        names = []
        for name, module in self._modules():
            try:
                if is_linear(module):
                    self._check_rounding(name, module)
                    names.append(name)
                elif self._has_transformers:
                    self._quantize_experts(module, bits, group)
            except (CannotSwap, InputError) as reason:
                self._not_quantized[name] = str(reason)

        def read(stacked: list[str], gated: bool) -> Any:
            try:
                return rounded([self._model.get_submodule(name) for name in stacked], bits, group, gated)
            except InputError as reason:
                if gated:
                    raise
                self._not_quantized[stacked[0]] = str(reason)
                return None

        quantize_layers(self._model, names, read)
        for name, module in self._model.named_modules() if self._has_transformers else ():
            if isinstance(module, QuantizedModule):
                from kernelctl.nn.hf_quantizer import mark_quantized

                for owner in self._transformers_above(name):
                    mark_quantized(owner)

    def _check_rounding(self, name: str, layer: Any) -> None:
        """Raise `CannotSwap` for a layer that cannot be quantised, or that usually costs a model too much accuracy."""
        check_quantizable(self._model, name)
        check_plain(layer)
        if any(layer is owner.get_output_embeddings() for owner in self._transformers_above(name)):
            raise CannotSwap("it is the output head")
        if id(layer.weight) in self._shared:
            raise CannotSwap("another module shares its weight")
        if "experts" in self._model.get_submodule(name.rpartition(".")[0])._modules:
            raise CannotSwap("it is a router")

    def _quantize_experts(self, module: Any, bits: int, group: int) -> None:
        from kernelctl.nn import experts

        if not experts.is_experts(module):
            return
        activation, order = experts.check_experts(module)
        packed = ops.pack_experts(experts.stacked_experts(module, order), bits, group)
        QuantizedExperts.replace(module, packed, activation, DTYPES[module.down_proj.dtype])

    def _transformers_above(self, name: str) -> list[Any]:
        """Return the transformers models that hold a module, from the outermost in."""
        base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
        return [owner for owner in owners_of(self._model, name) if isinstance(owner, base)]


def _matching(model: torch.nn.Module, patterns: list[str]) -> list[str]:
    """Return the names of the outermost modules that match a pattern. Every pattern must match one."""
    names = [name for name, _ in model.named_modules()]
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"swap: skip: {unknown('module', pattern, names[1:200])}")
    found: list[str] = []
    for name in names:
        is_inside = bool(found) and name.startswith(found[-1] and f"{found[-1]}.")
        if not is_inside and any(fnmatchcase(name, pattern) for pattern in patterns):
            found.append(name)
    return found
