"""This module turns a model's layers into problems of the built-in kernels, and lists what those cannot run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from kernelctl.adopt.models.config import HuggingFaceConfig, nested_configs
from kernelctl.adopt.models.decoder import decoder_layers
from kernelctl.adopt.models.layers import Attention, ExpertLayer, Layer, Linear, Routing, Uncovered
from kernelctl.adopt.models.quantization import BLOCK, UnsupportedLayer, WeightFormat, weight_format
from kernelctl.adopt.models.source import ModelSource
from kernelctl.errors import InputError
from kernelctl.files import KERNELS
from kernelctl.spec import yaml_text
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case, broken_rule
from kernelctl.spec.target import find_target
from kernelctl.spec.workload import expand

FUSED = "fused"  # the layout of experts that runs them as one call, and not as grouped GEMMs
_DTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "bf16"}
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_NEVER_QUANTIZED = ("lm_head", "gate", "norm", "embed_tokens")
_NAMES = {Attention: "decode attention", Routing: "routing", ExpertLayer: "experts"}
_MX_GROUP = 32

Row = dict[str, Any]


@dataclass(frozen=True)
class ServingConfig:
    """This is how a model is served: its parallelism, its batch and context sizes, and its KV cache's type."""

    tp: int
    expert_parallel: bool
    tokens: Sequence[int]
    batches: Sequence[int]
    contexts: Sequence[int]
    kv: str | None
    expert_layouts: Sequence[str]


class ModelWorkload:
    """This is a model's workload: its `problems`, and in `uncovered` what they leave out."""

    def __init__(self, source: ModelSource, serving: ServingConfig) -> None:
        configs = nested_configs(source.config)
        self._serving, self._model_type = serving, configs[0].model_type
        layers = decoder_layers(configs[0], serving.tp, serving.expert_parallel)
        self._grouped_layouts = [layout for layout in dict.fromkeys(serving.expert_layouts) if layout != FUSED]
        self._load = cache(load_manifest)
        self.problems: list[Row] = []
        self._rows: dict[str, list[str]] = {}  # each line, and the layers that it stands for
        self.uncovered = ["prefill attention, norms, activations, embeddings and communication: no built-in kernel"]
        if len(configs) > 1:
            self.uncovered.append(f"all that is outside {configs[0].item.path}: only the language model is read")

        stated = [each[key] for each in configs for key in ("dtype", "torch_dtype") if key in each]
        dtype = stated[0].choice(_DTYPES, "type") if stated else "bfloat16"
        self._dtype = _DTYPES[dtype]
        if dtype == "float32":
            self.uncovered.append("float32: the problems are for the model cast to bf16")
        settings = [each[key] for each in configs for key in _QUANTIZATION_KEYS if key in each]
        self._quantization = HuggingFaceConfig(settings[0] if settings else configs[0]["quantization_config"])
        self._note_ignored_quantization(source.quantization_files)

        for layer in sorted(layers, key=lambda layer: isinstance(layer, Attention | Uncovered)):
            self._add(layer)
        self.uncovered = list(dict.fromkeys(self.uncovered))

    def text(self) -> str:
        """Return the workload as YAML, with comments that name the layers and what is not covered."""
        name = self._model_type if re.fullmatch(r"[\w.-]+", self._model_type) else "decoder"
        lines = [f"# One rank of {self._serving.tp} of a {name} model."]
        lines += [f"- {line}  # {', '.join(dict.fromkeys(names))}" for line, names in self._rows.items()]
        return "\n".join([*lines, *(f"# Not covered: {reason}" for reason in self.uncovered), ""])

    def _add(self, layer: Layer) -> None:
        """Add a layer's problems, or the reason why it has none."""
        if isinstance(layer, Uncovered):
            self.uncovered.append(f"{layer.name}: {layer.reason}")
            return
        name = layer.name if isinstance(layer, Linear) else _NAMES[type(layer)]
        try:
            rows = self._rows_of(layer)
            for row, line in [(row, self._checked_line(row)) for row in rows]:
                self.problems += [] if line in self._rows else [row]
                self._rows.setdefault(line, []).append(name)
        except UnsupportedLayer as reason:
            is_left_to_moe = isinstance(layer, Linear) and layer.experts and FUSED in self._serving.expert_layouts
            if not is_left_to_moe:
                self.uncovered.append(f"{name}: {reason}")

    def _note_ignored_quantization(self, files: list[str]) -> None:
        """Add to `uncovered` each quantisation setting that the problems do not follow."""
        for name in [] if self._quantization.item.value else files:
            self.uncovered.append(f"the quantisation in {name}: only the config's quantization_config is read")
        if self._quantization.flag("lm_head", False) or "head_bits" in self._quantization:
            self.uncovered.append("the quantisation of lm_head: it is taken to be 16-bit")
        for key in ("modules_to_not_convert", "ignored_layers", "dynamic", "ignore"):
            item = self._quantization[key]
            names = item.value if isinstance(item.value, dict) else [each.text() for each in item.elements()]
            if not all(name.rstrip("$").endswith(_NEVER_QUANTIZED) for name in names):
                self.uncovered.append(f"the exceptions in {key}: those layers are taken to be quantised like the rest")

    def _rows_of(self, layer: Linear | Routing | ExpertLayer | Attention) -> list[Row]:
        if isinstance(layer, Linear):
            return self._linear(layer) if self._grouped_layouts or not layer.experts else []
        if isinstance(layer, ExpertLayer):
            return [self._experts(layer)] if FUSED in self._serving.expert_layouts else []
        return [self._routing(layer) if isinstance(layer, Routing) else self._attention(layer)]

    def _format(self, of_experts: bool, shard_size: int | None) -> WeightFormat:
        """Return the format of a layer's weights, of which splitting among the ranks leaves `shard_size` on each."""
        stored = weight_format(self._quantization, of_experts)
        if stored.kind == "block_fp8" and self._serving.tp > 1 and shard_size and shard_size % BLOCK:
            raise UnsupportedLayer(f"a rank's share of {shard_size} cuts through the 128 x 128 blocks of scales")
        return stored

    def _linear(self, layer: Linear) -> list[Row]:
        """Return the workload's rows for a linear layer, according to how it is quantised."""
        top_k, expert_count = layer.token_share
        tokens = self._serving.batches if layer.per_request else self._serving.tokens
        shape = {"m": sorted({-(-count * top_k // expert_count) for count in tokens}), "n": layer.n, "k": layer.k}
        grouped = [
            {"kernel": "gemm_grouped", "layout": layout, "groups": layer.experts, **shape}
            for layout in self._grouped_layouts
        ]
        stored = self._format(bool(layer.experts), layer.shard_size) if layer.quantizable else WeightFormat("plain")
        if stored.kind == "plain":
            return [
                row | {"dtype": self._dtype} for row in (grouped if layer.experts else [{"kernel": "gemm", **shape}])
            ]
        if stored.kind == "block_fp8":
            rows = sorted({count * top_k * max(layer.experts, 1) // expert_count or 1 for count in tokens})
            cast = {"kernel": "quantize_fp8", "block_rows": 1, "m": rows, "k": layer.k}
            if layer.experts:
                return [*(row | {"dtype": "e4m3"} for row in grouped), cast]
            return [{"kernel": "gemm_fp8", **shape}, cast]
        if layer.experts:
            raise UnsupportedLayer("a grouped GEMM takes only bf16 or block-scaled FP8; leave out --expert-layout")
        if stored.kind in ("channel_fp8", "w8a8_int8"):
            operands = {"q_dtype": "e4m3" if stored.kind == "channel_fp8" else "i8", **_set(zero_points=stored.zeros)}
            cast = {"kernel": "quantize_w8a8", "m": shape["m"], "k": layer.k, "dtype": self._dtype, **operands}
            return [{"kernel": "gemm_w8a8", **shape, "dtype": self._dtype, **operands}, cast]
        return [{"kernel": "gemm_quant", **shape, "dtype": self._dtype, **_packing(stored, layer.k)}]

    def _experts(self, layer: ExpertLayer) -> Row:
        stored = self._format(True, layer.width)
        width = layer.width + (-layer.width % _MX_GROUP if stored.kind == "mxfp4" else 0)  # a rank takes whole groups
        row = {"kernel": "moe", "m": list(self._serving.tokens), "experts": layer.experts, "top_k": layer.top_k}
        row |= {"global_experts": layer.global_experts} if layer.global_experts != layer.experts else {}
        row |= {"hidden": layer.hidden, "width": width, "dtype": self._dtype, **_expert_weights(stored)}
        row |= {"activation": layer.activation, "gate_order": layer.gate_order}
        return row | _set(w1_biased=layer.biased, weight_on_input=layer.weight_on_input)

    def _routing(self, layer: Routing) -> Row:
        row = {"kernel": "moe_route", "tokens": list(self._serving.tokens), "experts": layer.experts}
        row |= {"top_k": layer.top_k, "dtype": "f32" if layer.in_float32 else self._dtype, "scoring": layer.scoring}
        groups = {"groups": layer.groups, "top_groups": layer.top_groups} if layer.groups > 1 else {}
        return row | _set(biased=layer.biased) | groups

    def _attention(self, layer: Attention) -> Row:
        serving = self._serving
        lengths = sorted({min(length, layer.chunk or length) for length in serving.contexts})
        row = {"kernel": "attention_decode", "batch": list(serving.batches), "length": lengths}
        shape = {"heads": layer.heads, "kv_heads": layer.kv_heads, "head_size": layer.head_size}
        used = _set(windowed=bool(layer.window), window=layer.window, with_sinks=layer.sinks, capped=layer.capped)
        return {**row, **shape, "dtype": self._dtype, "kv": serving.kv or self._dtype, **used}

    def _checked_line(self, row: Row) -> str:
        """Return the row as a line of YAML, or raise UnsupportedLayer if the kernel's manifest refuses it."""
        values = {key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in row.items()}
        line, kernel = yaml_text.line(values), values.pop("kernel")
        manifest = self._load(KERNELS / kernel)
        for key, value in values.items():
            if (choices := manifest.problem[key].choices) and value not in choices:
                raise UnsupportedLayer(f"{kernel} has no {key}={value}")
        for problem in (task.problem for task in expand(manifest, DocValue(values, kernel))):
            try:
                reason = broken_rule(manifest.require, Case.nominal(manifest, problem, find_target("sm90").card).scope)
            except InputError as error:
                reason = str(error)
            if reason:
                raise UnsupportedLayer(f"{kernel}: {reason}")
        return line


def _set(**values: int) -> Row:
    """Return those of the values that are not 0, which is their default."""
    return {key: int(value) for key, value in values.items() if value}


def _packing(stored: WeightFormat, k: int) -> Row:
    """Return the problem values of `gemm_quant` that describe the weights' format."""
    if stored.kind == "mxfp4":
        return {"weight_format": "mxfp4"}
    if stored.kind == "exl2":  # its widths are only in the tensors, and one table entry serves them all
        return {"group": stored.group, "permuted": 1}
    flags = {"zeros": int(stored.zeros), "permuted": int(stored.permuted)}
    return {f"rows{stored.bits}": k + -k % BLOCK, "group": stored.group, **flags}


def _expert_weights(stored: WeightFormat) -> Row:
    """Return the problem values of `moe` that describe the weights' format."""
    if stored.kind in ("plain", "mxfp4"):
        return {"weight_type": "dense" if stored.kind == "plain" else "mxfp4"}
    if stored.kind in ("block_fp8", "channel_fp8"):
        return {"weight_type": "fp8", **_set(per_channel=stored.kind == "channel_fp8")}
    if stored.permuted:
        raise UnsupportedLayer("moe takes no weights with an activation order")
    if stored.kind == "w8a8_int8":  # its tokens stay in 16 bits
        return {"weight_type": "int8"}
    return {"weight_type": "int4" if stored.bits <= 4 else "int8", "group": stored.group, **_set(zeros=stored.zeros)}
