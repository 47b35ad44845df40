"""This module reads a layer's experts from a checkpoint, and stacks them as `ops.moe` takes them."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array, decode, encode
from kernelctl.errors import InputError
from kernelctl.kernels.checkpoints.expert_names import ExpertNames
from kernelctl.kernels.checkpoints.layer_tensors import LayerTensors
from kernelctl.kernels.checkpoints.layers import main_tensor, read_layer
from kernelctl.kernels.checkpoints.stacking import stack
from kernelctl.kernels.checkpoints.weights import AnyLayer, BlockFp8Weight, DenseWeight, W8A8Weight
from kernelctl.kernels.gemm_quant.mxfp4 import GROUP, Mxfp4Layer, pack_mxfp4
from kernelctl.kernels.gemm_quant.packing import GROUPS, Layer, pack
from kernelctl.kernels.gemm_quant.rounding import rounded_panels, stored_group
from kernelctl.kernels.moe.experts import ExpertPacking, Experts
from kernelctl.kernels.moe.packing import packed_order
from kernelctl.spec.dtypes import DTYPES

_MOST_THREADS = 8


@dataclass(frozen=True)
class _Matrix:
    """A `_Matrix` is one expert's W1 or W2, as it is stacked."""

    source: LayerTensors
    kind: str  # which all must share
    shape: tuple[int, int]
    data: Array
    bias: Array | None
    scales: Array | None = None
    packing: ExpertPacking | None = None

    def error(self, message: str) -> InputError:
        return self.source.error(main_tensor(self.source), message)


@dataclass(frozen=True)
class ExpertReader:
    """An `ExpertReader` reads one layer's experts. With `bits`, it rounds those that are not quantised to nearest."""

    names: ExpertNames
    dtype: str
    bits: int | None
    group: int

    def read(self) -> Experts:
        """Return the experts, on the host."""
        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
            pairs = list(threads.map(self._read_expert, range(self.names.count)))
        self._check_alike(pairs)
        packing = None
        if packings := [each.packing for pair in pairs for each in pair if each.packing]:
            packing = ExpertPacking(
                max(each.weight_type for each in packings),
                pairs[0][1].shape[1],
                min(each.group for each in packings),
                any(each.zeros for each in packings),
            )
            for index, pair in enumerate(pairs):
                if any(each.packing != packing for each in pair):
                    pairs[index] = self._read_expert(index, packing)
        tensors: dict[str, Any] = {}
        for name, matrices in zip(("w1", "w2"), zip(*pairs, strict=True), strict=True):
            tensors[name] = np.stack([each.data for each in matrices])
            if matrices[0].scales is not None:
                tensors[f"{name}_scales"] = np.stack([each.scales for each in matrices])
            if any(each.bias is not None for each in matrices):
                biases = [np.zeros(each.shape[0]) if each.bias is None else each.bias for each in matrices]
                tensors[f"{name}_bias"] = encode(np.stack(biases), DTYPES[self.dtype])
        dense = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        return Experts(**dense, gate_order=self.names.gate_order, packing=packing, dtype=self.dtype)

    def _read_expert(self, index: int, least: ExpertPacking | None = None) -> tuple[_Matrix, _Matrix]:
        """Return an expert's W1 and W2. Integers are packed alike, and at least as wide as `least`."""
        sources = self.names.layers_of(index)
        layers = [_as_experts_run(read_layer(source, self.dtype)) for source in sources]
        if len({layer.shape for layer in layers[:-1]}) > 1:
            raise sources[1].error(main_tensor(sources[1]), f"must have the shape of {sources[0].layer}")
        if integers := [layer for layer in layers if isinstance(layer, Layer)]:
            widest = max(layer.bits.max() for layer in integers)
            bits = 8 if widest > 4 or (least and least.weight_type == "int8") else 4
            layers = [layer.widened(bits) if isinstance(layer, Layer) else layer for layer in layers]
        w1, w2 = stack(layers[:-1], sources), layers[-1]
        (rows, hidden), halves = w1.shape, 1 if self.names.gate_order == "none" else 2
        if rows % halves or w2.shape != (hidden, rows // halves):
            wanted = f"N = {hidden} and K = {rows / halves:g}, to match {sources[0].layer}"
            raise sources[-1].error(
                main_tensor(sources[-1]), f"must have {wanted}, not {w2.shape[0]} and {w2.shape[1]}"
            )
        if isinstance(w1, Layer) and isinstance(w2, Layer):
            w1, w2 = self._without_act_order(w1, w2)
            least = least or ExpertPacking("int4", 0, min(map(_largest_group, (w1, w2))))
        order, width = packed_order(self.names.gate_order, rows), w2.shape[1]
        return self._finish(w1, sources[0], order, width, least), self._finish(w2, sources[-1], None, width, least)

    def _without_act_order(self, w1: Layer, w2: Layer) -> tuple[Layer, Layer]:
        """Return W2 with its rows sorted by group, and W1 with its outputs moved to match."""
        rows = np.argsort(w2.groups, kind="stable")
        if np.array_equal(outputs := w2.inputs[rows], in_order := np.arange(len(rows))):
            return w1, w2
        columns = {
            "none": outputs,
            "gate_first": np.concatenate([outputs, outputs + len(rows)]),
            "interleaved": np.stack([2 * outputs, 2 * outputs + 1], 1).ravel(),
        }[self.names.gate_order]
        w1 = replace(w1.columns(columns), bias=None if w1.bias is None else w1.bias[columns])
        return w1, replace(w2, codes=w2.codes[rows], groups=w2.groups[rows], inputs=in_order)

    def _finish(
        self, layer: AnyLayer, source: LayerTensors, order: Array | None, width: int, least: ExpertPacking | None
    ) -> _Matrix:
        """Return a layer as it is stacked. If it is packed, its columns are put in `order`."""

        def matrix(kind: str, data: Array, **rest: Any) -> _Matrix:
            return _Matrix(source, kind, layer.shape, data, layer.bias, **rest)

        if isinstance(layer, (BlockFp8Weight, W8A8Weight)):
            kind = "block FP8" if isinstance(layer, BlockFp8Weight) else "per-channel FP8"
            return matrix(kind, layer.data, scales=layer.scales)
        if isinstance(layer, DenseWeight):
            if self.bits is None:
                return matrix("not quantised", layer.data)
            data = rounded_panels(
                decode(layer.data, DTYPES[self.dtype]), order, self.bits, self.group, True, self.dtype
            )
            return matrix(
                "not quantised", data, packing=ExpertPacking(f"int{self.bits}", width, stored_group(self.group))
            )
        ordered = layer if order is None else layer.columns(order)
        if isinstance(ordered, Mxfp4Layer):
            return matrix("MXFP4", pack_mxfp4(ordered, self.dtype)[0], packing=ExpertPacking("mxfp4", width, GROUP))
        least = least or ExpertPacking("int4", width)
        data, permutation, problem = pack(ordered, self.dtype, least.group, least.zeros)
        packing = ExpertPacking(f"int{ordered.bits[0]}", width, problem["group"], bool(problem["zeros"]))
        packed = matrix("integers", data, packing=packing)
        if permutation is not None:
            raise packed.error(
                "cannot be run as an expert: it has act-order, or groups that are no multiple of 32 rows"
            )
        return packed

    def _check_alike(self, pairs: list[tuple[_Matrix, _Matrix]]) -> None:
        first = pairs[0][0]
        for pair in pairs:
            for matrix, model in zip(pair, pairs[0], strict=True):
                if matrix.kind != first.kind:
                    raise matrix.error(
                        f"is {matrix.kind}, but {first.source.layer} is {first.kind}; experts must be alike"
                    )
                if matrix.shape != model.shape:
                    raise matrix.error(f"has N and K of {matrix.shape}, but {model.source.layer} has {model.shape}")


def _as_experts_run(layer: AnyLayer) -> AnyLayer:
    """Return int8 for W8A8 as integers to be packed, since experts multiply those by 16-bit activations."""
    if not (isinstance(layer, W8A8Weight) and layer.weight_type == "int8"):
        return layer
    codes, k = layer.data.view(np.uint8) ^ 0x80, layer.shape[1]
    return Layer(codes.T, np.zeros(k, int), np.arange(k), np.array([8]), layer.scales.T, bias=layer.bias)


def _largest_group(layer: Layer) -> int:
    starts = np.flatnonzero(np.diff(layer.groups)) + 1
    return next((size for size in GROUPS if not np.any(starts % size)), min(GROUPS))
