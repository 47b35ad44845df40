"""This module lays several layers' weights end to end in memory, so that one GEMM can read them as one weight.

Each layer keeps its own tensors, as views, and nothing else refers to the stack. Every call checks that they still
adjoin, so moving, copying or replacing a weight can cost the fusion, but never leaves a stale weight in use.
"""

from collections.abc import Sequence
from typing import Any

import torch

from kernelctl.nn.activations import apply_gate
from kernelctl.nn.eligibility import CannotSwap
from kernelctl.nn.products import Tensors, multiply, settings_of

STACKED = ("data", "bias", "scales", "sums")  # the tensors whose first axis runs along N; the layers share any others
_ROWS_STORED_TOGETHER = {"gemm_quant": 64, "gemm_fp8": 128}


class Stackable(torch.nn.Module):
    """A `Stackable` is a linear layer that can share a GEMM with others of its format."""

    weight_format: str
    in_features: int
    out_features: int

    def tensors(self) -> Tensors:
        """Return the layer's tensors, by the names that `multiply` takes."""
        raise NotImplementedError

    def takes(self, x: torch.Tensor) -> bool:
        """Return whether the kernel can run on this input, with no gradient and no cast."""
        raise NotImplementedError

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Give each view of a stack a storage of its own, on the same memory. safetensors refuses a part of one."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        for name in () if keep_vars else (*self._parameters, *self._buffers):
            tensor: Any = state.get(prefix + name)
            is_dense = type(tensor) is torch.Tensor and not tensor.is_meta and tensor.is_contiguous()
            if is_dense and tensor.nbytes < tensor.untyped_storage().nbytes():
                start = tensor.storage_offset() * tensor.itemsize
                own = tensor.untyped_storage()[start : start + tensor.nbytes]
                state[prefix + name] = tensor.new_empty(0).set_(own, 0, tensor.shape)


def stack(layers: Sequence[Stackable]) -> None:
    """Move the layers' tensors next to each other, or raise `CannotSwap` if one GEMM could not read them."""
    first, *others = tensors = [layer.tensors() for layer in layers]
    if len({(layer.weight_format, layer.in_features, tuple(each)) for layer, each in zip(layers, tensors)}) > 1:  # noqa: B905
        raise CannotSwap("they differ in format, or only some have a bias")
    if len({(each["data"].device, each["data"].dtype, each["data"].is_inference()) for each in tensors}) > 1:
        raise CannotSwap("they differ in device or type")
    if not all(torch.equal(first[name], each[name]) for name in first if name not in STACKED for each in others):
        raise CannotSwap("they permute or scale their input differently")
    multiple = _ROWS_STORED_TOGETHER.get(dict(settings_of(layers[0].weight_format))["operator"], 8)
    if any(layer.out_features % multiple for layer in layers[:-1]):
        raise CannotSwap(f"their sizes are not multiples of {multiple}")
    for name in first.keys() & STACKED:
        parts = [each[name] for each in tensors]
        with torch.inference_mode(parts[0].is_inference()), torch.no_grad():
            if _whole(parts) is None:
                for part, view in zip(parts, torch.cat(parts).split([len(part) for part in parts]), strict=True):
                    part.data = view


def can_run_together(x: torch.Tensor, layers: Sequence[Any]) -> bool:
    """Return whether these layers, which were stacked, can take this input in one call.

    They cannot if one has a hook that runs before it, since pruning and weight_norm make the weight there.
    """
    return all(
        isinstance(layer, Stackable)
        and "forward" not in layer.__dict__
        and not layer._forward_pre_hooks
        and layer.takes(x)
        for layer in layers
    )


def run_together(x: torch.Tensor, layers: Sequence[Any], activation: str | None = None) -> Any:
    """Return the layers' outputs side by side or, with an activation, the first half of that gating the second."""
    formats, sizes = [layer.weight_format for layer in layers], [layer.out_features for layer in layers]
    tensors = [layer.tensors() for layer in layers]
    if not torch.compiler.is_compiling() and not torch._C._len_torch_dispatch_stack():
        return _multiply_stacked(x, formats, sizes, tensors, activation)
    # A traced tensor has no address, so the custom op looks at them when it runs.
    names = ";".join([" ".join(each) for each in tensors])
    flat = [tensor for each in tensors for tensor in each.values()]
    return torch.ops.kernelctl.stacked_linear(x, ";".join(formats), sizes, names, flat, activation)


def _multiply_stacked(
    x: torch.Tensor, formats: list[str], sizes: list[int], tensors: list[Tensors], activation: str | None
) -> Any:
    first = tensors[0]
    if len(set(formats)) == 1 and all(each.keys() == first.keys() for each in tensors):
        whole = {name: _whole([each[name] for each in tensors]) if name in STACKED else first[name] for name in first}
        if all(each is not None for each in whole.values()):
            return multiply(x, formats[0], sum(sizes), whole, activation)
    y = torch.cat([multiply(x, *layer) for layer in zip(formats, sizes, tensors, strict=True)], dim=-1)
    return y if activation is None else apply_gate(y, activation)


def _whole(parts: Sequence[torch.Tensor]) -> Any:
    """Return one view of tensors that lie end to end in one storage, or None if they do not."""
    first = parts[0]
    end, rows = first.data_ptr(), 0
    for part in parts:
        if part.data_ptr() != end or not part.is_contiguous():
            return None
        end, rows = end + part.nbytes, rows + part.shape[0]
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():
        return None
    return first.as_strided((rows, *first.shape[1:]), first.stride())


@torch.library.custom_op("kernelctl::stacked_linear", mutates_args=(), tags=[torch.Tag.needs_exact_strides])
def _stacked_linear(
    x: torch.Tensor, formats: str, sizes: list[int], names: str, flat: list[torch.Tensor], activation: str | None
) -> torch.Tensor:
    values = iter(flat)
    tensors: list[Tensors] = [{name: next(values) for name in each.split()} for each in names.split(";")]
    return _multiply_stacked(x, formats.split(";"), sizes, tensors, activation)


@_stacked_linear.register_fake
def _(x: Any, formats: str, sizes: list[int], names: str, flat: list[Any], activation: str | None) -> Any:
    return x.new_empty((*x.shape[:-1], sum(sizes) // (1 if activation is None else 2)))
