"""This module gives the peers an expert layer as torch tensors, with its weights as a checkpoint would hold them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from kernelctl.kernels.gemm_quant.peers import GROUP, eight_to_a_word, unpacked_int4
from kernelctl.kernels.torch_peers import prepared, vllm_ops
from kernelctl.runtime.loading import built_in

FP8_BLOCK, MX_GROUP = 128, 32
# Each of vLLM's activations goes with one order of W1's rows.
_VLLM_ACTIVATIONS = {("silu", "gate_first"): "silu", ("swiglu_oai", "interleaved"): "swigluoai"}

Kept = TypeVar("Kept")


class Matrix(NamedTuple):
    """A `Matrix` is W1 or W2 of all the experts. 4-bit values are eight to an int32, the first in the lowest bits."""

    values: Any
    scales: Any
    bias: Any

    @property
    def address(self) -> int:
        return int(self.values.data_ptr())


class Layer(NamedTuple):
    """A `Layer` has the tensors of one call."""

    x: Any
    ids: Any
    weights: Any
    expert_map: Any
    out: Any
    w1: Matrix
    w2: Matrix


def vllm_module(name: str) -> Any:
    """Return a module from under `vllm.model_executor.layers`, once vLLM's compiled operators are loaded."""
    vllm_ops()
    import_module("vllm._moe_C_stable_libtorch")
    return import_module(f"vllm.model_executor.layers.{name}")


@lru_cache(maxsize=1)
def _kept_for(_problem: tuple[int | str, ...]) -> dict[object, object]:
    """Return what the peers have prepared for a problem. It is dropped when they go on to the next."""
    return {}


@dataclass
class ExpertPeer(ABC):
    """This is a call of a library's expert layer on one set of inputs. Its fields are the manifest's."""

    WEIGHT_TYPES: ClassVar[tuple[str, ...]]

    stream: int
    x: Any
    topk_ids: Any
    topk_weights: Any
    expert_map: Any
    out: Any
    w1: Any
    w2: Any
    fp8_w1: Any
    fp8_w2: Any
    packed_w1: Any
    packed_w2: Any
    w1_scales: Any
    w2_scales: Any
    w1_bias: Any
    w2_bias: Any
    m: int
    experts: int
    global_experts: int
    top_k: int
    hidden: int
    width: int
    weight_type: str
    dtype: str
    activation: str
    gate_order: str
    id_type: str
    routing_type: str
    weight_on_input: int
    per_channel: int
    group: int
    zeros: int

    def __post_init__(self) -> None:
        self._check()
        weights = self.w1 or self.fp8_w1 or self.packed_w1, self.w2 or self.fp8_w2 or self.packed_w2
        matrices = weights[0], self.w1_scales, self.w1_bias, weights[1], self.w2_scales, self.w2_bias
        others = self.x, self.topk_ids, self.topk_weights, self.expert_map, self.out
        # The call refers to a copy, since a cycle would keep its GPU memory until the next collection.
        self._call = prepared(self.stream, copy(self)._prepare_tensors, *matrices, *others)

    def __call__(self) -> None:
        self._call()

    @abstractmethod
    def _prepare(self, layer: Layer) -> Callable[[], Any]:
        """Repack the weights for the library, and return the call to time, which writes `layer.out`."""

    def _check(self) -> None:
        """Raise ValueError if the peer does not run this problem."""
        if self.weight_type not in self.WEIGHT_TYPES:
            raise ValueError(f"this peer is for {' or '.join(self.WEIGHT_TYPES)} weights")
        if (self.dtype, self.id_type, self.routing_type) != ("bf16", "i32", "f32") or self.weight_on_input:
            raise ValueError("this peer is for bf16 tokens, int32 ids, and float32 weights on the experts' outputs")
        if (self.activation, self.gate_order) not in _VLLM_ACTIVATIONS:
            raise ValueError("this peer is for silu with the gate first, or swiglu_oai interleaved")
        if self.per_channel or self.zeros or (self.weight_type == "int4" and self.group != GROUP):
            raise ValueError("this peer is for FP8 in blocks, and for symmetric int4 in groups of 128")
        if (self.hidden | self.width) % (multiple := 128 if self.weight_type in ("fp8", "int4") else 64):
            raise ValueError(f"this peer needs sizes that are multiples of {multiple}")

    @property
    def slots(self) -> int:
        return self.m * self.top_k

    @property
    def rows_of_expert(self) -> float:
        """Return how many tokens an expert gets on average."""
        return self.slots / self.global_experts

    @property
    def vllm_activation(self) -> Any:
        """Return the activation as a member of vLLM's `MoEActivation`."""
        return vllm_module("fused_moe.activation").MoEActivation(_VLLM_ACTIVATIONS[self.activation, self.gate_order])

    def _activated(self, gate_up: Any) -> Any:
        """Return the activation of the first GEMM's output, by vLLM's kernel."""
        activate = vllm_module("fused_moe.activation").apply_moe_activation
        return activate(self.vllm_activation, gate_up.new_empty(len(gate_up), self.width), gate_up)

    def _once(self, key: object, make: Callable[[], Kept]) -> Kept:
        """Return what `make` gives, which is shared by all this problem's calls that pass the same key.

        Calls with other routings so read the same repacked weights, as the kernel's own calls do.
        """
        names = [field.name for field in fields(ExpertPeer) if field.type in (int, str) and field.name != "stream"]
        kept = _kept_for(tuple(getattr(self, name) for name in names))
        if key not in kept:
            kept[key] = make()
        return cast("Kept", kept[key])

    def _prepare_tensors(self, *tensors: Any) -> Callable[[], Any]:
        w1, w2 = Matrix(*tensors[:3]), Matrix(*tensors[3:6])
        if self.packed_w1:
            w1, w2 = self._once(("unpacked", w1.address), partial(self._both_unpacked, w1, w2))
        x, ids, weights, expert_map, out = tensors[6:]
        call = self._prepare(Layer(x, ids, weights, expert_map, out, w1, w2))
        call()  # so that all it compiles or keeps is there before a graph captures it
        return call

    def _both_unpacked(self, w1: Matrix, w2: Matrix) -> tuple[Matrix, Matrix]:
        w1 = self._unpacked(w1, 2 * self.width, self.hidden)
        if self.gate_order == "gate_first":
            w1 = Matrix(_gates_first(w1.values), _gates_first(w1.scales), w1.bias)
        return w1, self._unpacked(w2, self.hidden, self.width)

    def _unpacked(self, packed: Matrix, n: int, k: int) -> Matrix:
        """Return packed [n, k] weights as plain codes, with their scales as [experts, n, groups]."""
        import torch

        if self.weight_type == "int4":
            codes, scales = unpacked_int4(packed.values.flatten(0, 1), self.experts * n, k)
            scales = scales.t().reshape(self.experts, n, -1)
            return Matrix(eight_to_a_word(codes).view(self.experts, n, -1), scales.contiguous(), packed.bias)
        dequantize = built_in("dequantize")
        pairs = [as_mxfp4(dequantize(weight=each, n=n, k=k, weight_format="mxfp4")) for each in packed.values]
        values, scales = (torch.stack(each) for each in zip(*pairs, strict=True))
        return Matrix(values, scales, packed.bias)


def as_mxfp4(matrix: Any) -> tuple[Any, Any]:
    """Return the packed codes and the biased exponents of a matrix that MXFP4 holds exactly."""
    import torch

    groups = matrix.unflatten(1, (-1, MX_GROUP)).float()
    sizes = groups.abs()
    exponents = sizes.amax(2, keepdim=True).frexp().exponent - 3  # which makes the largest value 4 or 6
    midpoints = sizes.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes = torch.bucketize(sizes.ldexp(-exponents), midpoints, out_int32=True).byte() | (groups < 0).byte() << 3
    return eight_to_a_word(codes.flatten(1)), (exponents[..., 0] + 127).byte()


def _gates_first(interleaved: Any) -> Any:
    return interleaved.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2).contiguous()


def quantized_tokens(x: Any) -> tuple[Any, Any]:
    """Return the tokens in FP8 with a scale for each 128 values, by vLLM's kernel."""
    values, scales = vllm_module("quantization.utils.fp8_utils").per_token_group_quant_fp8(
        x, FP8_BLOCK, use_ue8m0=False
    )
    return values, scales
