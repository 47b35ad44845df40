"""This module opens a checkpoint, and returns its layers in the forms that the operators take."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array, decode, encode
from kernelctl.errors import InputError, unknown
from kernelctl.kernels.checkpoints.expert_names import experts_module, find_experts
from kernelctl.kernels.checkpoints.experts import ExpertReader
from kernelctl.kernels.checkpoints.files import TYPE_NAMES, CheckpointFiles
from kernelctl.kernels.checkpoints.layer_tensors import LayerTensors
from kernelctl.kernels.checkpoints.layers import METHODS, is_quantized, main_tensor, read_layer
from kernelctl.kernels.checkpoints.settings import Settings
from kernelctl.kernels.checkpoints.stacking import stack
from kernelctl.kernels.checkpoints.weights import BlockFp8Weight, DenseWeight, W8A8Weight
from kernelctl.kernels.gemm_quant.mxfp4 import Mxfp4Layer
from kernelctl.kernels.gemm_quant.packing import Layer
from kernelctl.kernels.gemm_quant.rounding import check_rounding, quantize_weight
from kernelctl.kernels.gemm_quant.weight import QuantizedWeight
from kernelctl.kernels.moe.experts import Experts
from kernelctl.kernels.weight_tensors import activation_type
from kernelctl.spec.dtypes import DTYPES

_OPERATORS = {DenseWeight: "gemm", BlockFp8Weight: "gemm_fp8", W8A8Weight: "gemm_w8a8"}


class Checkpoint:
    """A `Checkpoint` is a model's files, in a folder or on the hub as `owner/name` or `owner/name@revision`.

    Reading needs no GPU and no torch. Several threads may read at once.
    """

    def __init__(self, source: str | Path) -> None:
        self._files = CheckpointFiles(source)

    @property
    def folder(self) -> Path:
        """Return the folder. For a hub name it is in the hub's cache, and gets each shard when that is first read."""
        return self._files.folder

    @property
    def config(self) -> dict[str, Any]:
        """Return what config.json holds."""
        return self._files.config

    @property
    def names(self) -> list[str]:
        """Return the names of all the tensors."""
        return list(self._files.file_of)

    @cached_property
    def quantized_layers(self) -> list[str]:
        """Return the names of the layers that are quantised, but for those of experts."""
        Settings(self._files.settings, str(self._files.source)).get(["quant_method"], METHODS, "gptq")
        layers = [name for name in self._files.members if not experts_module(name)]
        return [name for name in layers if is_quantized(LayerTensors(self._files, name))]

    @cached_property
    def expert_layers(self) -> list[str]:
        """Return the names of the modules that hold experts, quantised or not."""
        return list(dict.fromkeys(filter(None, map(experts_module, self._files.members))))

    def tensor(self, name: str) -> Array:
        """Return any tensor as it is stored. bf16 and FP8 have the types of ml_dtypes."""
        return self._files.stored(name).read()

    def torch_tensor(self, name: str) -> Any:
        """Return the same as a torch tensor on the CPU."""
        import torch

        stored = self._files.stored(name)
        dtype, octets = getattr(torch, TYPE_NAMES[stored.dtype]), stored.read().reshape(-1).view(np.uint8)
        return (torch.from_numpy(octets).view(dtype) if octets.size else torch.empty(0, dtype=dtype)).view(stored.shape)

    def read(
        self,
        layer: str | Sequence[str],
        *,
        dtype: Any = None,
        n: int | None = None,
        gated: bool = False,
        bits: int | None = None,
        group: int = 128,
    ) -> QuantizedWeight | BlockFp8Weight | W8A8Weight | DenseWeight:
        """Return a linear layer on the host, or several that share their input, stacked along N.

        `dtype` is that of the activations, and by default the model's. EXL2 pads N to a multiple of 32: `n` gives each
        layer's true one. With `gated`, the first half is the gate of the second. With `bits`, a layer that is not
        quantised is rounded to nearest, as by `quantize_weight`.
        """
        if bits is not None:
            check_rounding(bits, group)
        sources = self._layers(layer)
        dtype = self._activation_type(dtype, sources[0])
        parts = [read_layer(source, dtype, n) for source in sources]
        if gated and len(parts) > 1 and (len(parts) > 2 or parts[0].shape != parts[1].shape):
            raise InputError(f"{self._files.source}: a gated weight is one layer, or two of one shape, not {layer}")
        found = stack(parts, sources)
        if isinstance(found, (Layer, Mxfp4Layer)):
            return QuantizedWeight.from_layer(found, dtype, gated)
        if isinstance(found, DenseWeight) and bits is not None:
            matrix = decode(found.data, DTYPES[dtype])
            return quantize_weight(matrix, bits, group, bias=found.bias, dtype=dtype, gated=gated)
        return found if found.bias is None else replace(found, bias=encode(found.bias, DTYPES[dtype]))

    def read_experts(self, module: str, *, dtype: Any = None, bits: int | None = None, group: int = -1) -> Experts:
        """Return the experts of a module such as `model.layers.0.mlp.experts`, on the host.

        `dtype` is that of the activations, and by default the model's. With `bits`, experts that are not quantised are
        rounded to nearest, with a scale for each channel, or for each `group` of one.
        """
        if bits is not None:
            check_rounding(bits, group)
        names = find_experts(self._files, module)
        return ExpertReader(names, self._activation_type(dtype, names.layers_of(0)[0]), bits, group).read()

    def _activation_type(self, given: Any, tensors: LayerTensors) -> str:
        """Return the type that is given, or else the config's, or else that of a layer's 16-bit tensors."""
        if given is not None:
            return activation_type(given)
        if (stated := self.config.get("dtype") or self.config.get("torch_dtype")) in ("bfloat16", "float16"):
            return activation_type(stated)
        return "f16" if "F16" in map(tensors.type_of, tensors.keys) else "bf16"

    def _layers(self, layer: str | Sequence[str]) -> list[LayerTensors]:
        names = layer if isinstance(layer, (list, tuple)) and layer else [layer]
        sources = []
        for name in names:
            if not isinstance(name, str) or name not in self._files.members:
                every = [LayerTensors(self._files, module) for module in self._files.members]
                layers = [each.layer for each in every if each.has(main_tensor(each))]
                raise InputError(f"{self._files.source}: {unknown('layer', name, layers)}")
            sources.append(LayerTensors(self._files, name))
        return sources

    def __repr__(self) -> str:
        return f"<Checkpoint {self._files.source}>"


def read_quantized(
    folder: str | Path, layer: str | Sequence[str], *, dtype: Any = "f16", n: int | None = None, gated: bool = False
) -> QuantizedWeight:
    """Return a layer of integers or MXFP4, such as `model.layers.0.mlp.up_proj`, packed for `gemm_quant`.

    The arguments are those of `Checkpoint` and its `read`, which also gives layers for the other operators.
    """
    weight = Checkpoint(folder).read(layer, dtype=dtype, n=n, gated=gated)
    if not isinstance(weight, QuantizedWeight):
        operator = _OPERATORS[type(weight)]
        raise InputError(f"{folder}: {layer} is a weight for {operator}, not gemm_quant; use Checkpoint(folder).read")
    return weight


def read_experts(
    folder: str | Path, module: str, *, dtype: Any = None, bits: int | None = None, group: int = -1
) -> Experts:
    """Return the experts of a module such as `model.layers.0.mlp.experts`, on the host.

    The arguments are those of `Checkpoint` and its `read_experts`.
    """
    return Checkpoint(folder).read_experts(module, dtype=dtype, bits=bits, group=group)
