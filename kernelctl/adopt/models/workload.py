"""This module turns a model's layers into problems of the built-in kernels, and lists what those cannot run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from kernelctl.adopt.models.config import HuggingFaceConfig, nested_configs
from kernelctl.adopt.models.decoder import decoder_layers
from kernelctl.adopt.models.layers import Attention, Layer, Linear, Uncovered
from kernelctl.adopt.models.source import ModelSource
from kernelctl.errors import InputError
from kernelctl.files import KERNELS
from kernelctl.spec import yaml_text
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case, broken_rule
from kernelctl.spec.target import find_target
from kernelctl.spec.workload import expand

BLOCK = 128  # the side of a block of FP8 scales, and the multiple that packed rows are padded to
_DTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "bf16"}
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
_NEVER_QUANTIZED = ("lm_head", "gate", "norm", "embed_tokens")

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
    expert_layout: str


class UnsupportedLayer(Exception):
    """This is raised, with the reason, for a layer that no built-in kernel runs."""


class ModelWorkload:
    """This is a model's workload: its `problems`, and in `uncovered` what they leave out."""

    def __init__(self, source: ModelSource, serving: ServingConfig) -> None:
        configs = nested_configs(source.config)
        self._serving, self._model_type = serving, configs[0].model_type
        layers = decoder_layers(configs[0], serving.tp, serving.expert_parallel)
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

        for layer in sorted(layers, key=lambda layer: not isinstance(layer, Linear)):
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
        name = layer.name if isinstance(layer, Linear) else "decode attention"
        try:
            rows = self._linear(layer) if isinstance(layer, Linear) else [self._attention(layer)]
            for row, line in [(row, self._checked_line(row)) for row in rows]:
                self.problems += [] if line in self._rows else [row]
                self._rows.setdefault(line, []).append(name)
        except UnsupportedLayer as reason:
            self.uncovered.append(f"{name}: {reason}")

    def _note_ignored_quantization(self, files: list[str]) -> None:
        """Add to `uncovered` each quantisation setting that the problems do not follow."""
        for name in [] if self._quantization.item.value else files:
            self.uncovered.append(f"the quantisation in {name}: only the config's quantization_config is read")
        if self._quantization.flag("lm_head", False) or "head_bits" in self._quantization:
            self.uncovered.append("the quantisation of lm_head: it is taken to be 16-bit")
        for key in ("modules_to_not_convert", "ignored_layers", "dynamic"):
            item = self._quantization[key]
            names = item.value if isinstance(item.value, dict) else [each.text() for each in item.elements()]
            if not all(name.endswith(_NEVER_QUANTIZED) for name in names):
                self.uncovered.append(f"the exceptions in {key}: those layers are taken to be quantised like the rest")

    def _quantization_method(self) -> str:
        """Return the name of the quantisation, or "" for none. ModelOpt names an algorithm, and may nest it."""
        for key in ("quant_method", "quant_algo", "quantization.quant_algo"):
            if key in self._quantization:
                name = self._quantization[key].text().lower()
                return name if key == "quant_method" else f"modelopt {name}"
        return "unnamed" if self._quantization.item.value else ""

    def _linear(self, layer: Linear) -> list[Row]:
        """Return the workload's rows for a linear layer, according to how it is quantised."""
        top_k, expert_count = layer.token_share
        tokens = self._serving.batches if layer.per_request else self._serving.tokens
        shape = {"m": sorted({-(-count * top_k // expert_count) for count in tokens}), "n": layer.n, "k": layer.k}
        grouped = {"kernel": "gemm_grouped", "layout": self._serving.expert_layout, "groups": layer.experts, **shape}
        method = self._quantization_method()
        if not layer.quantizable or not method or (method == "mxfp4" and not layer.experts):
            return [(grouped if layer.experts else {"kernel": "gemm", **shape}) | {"dtype": self._dtype}]
        if method == "fp8":
            if [each.integer() for each in self._quantization["weight_block_size"].elements()] != [BLOCK, BLOCK]:
                raise UnsupportedLayer("FP8 weights need a scale for each 128 x 128 block")
            if self._serving.tp > 1 and layer.shard_size and layer.shard_size % BLOCK:
                raise UnsupportedLayer(
                    f"a rank's share of {layer.shard_size} cuts through the 128 x 128 blocks of scales"
                )
            rows = sorted({count * top_k * max(layer.experts, 1) // expert_count or 1 for count in tokens})
            cast = {"kernel": "quantize_fp8", "block_rows": 1, "m": rows, "k": layer.k}
            return [grouped | {"dtype": "e4m3"} if layer.experts else {"kernel": "gemm_fp8", **shape}, cast]
        if method not in ("gptq", "awq", "exl2"):
            raise UnsupportedLayer(f"no built-in kernel reads the quantisation {method!r}")
        if layer.experts:
            raise UnsupportedLayer(f"no built-in kernel runs experts in {method}")
        return [{"kernel": "gemm_quant", **shape, "dtype": self._dtype, **self._packing(method, layer.k)}]

    def _packing(self, method: str, k: int) -> Row:
        """Return the problem values of `gemm_quant` that describe the weights' format."""
        settings = self._quantization
        if method == "exl2":  # its widths are only in the tensors, and one table entry serves them all
            return {"group": 32, "permuted": 1}
        if method == "awq" and "version" in settings and settings["version"].text().lower() != "gemm":
            raise UnsupportedLayer("only AWQ's gemm layout can be read")
        width = settings["bits"]
        bits = width.holding(width.integer()).choice((2, 3, 4, 8) if method == "gptq" else (4,), "width")
        size = BLOCK if settings["group_size"].value in (-1, "-1") else settings.size("group_size", BLOCK)
        zeros = settings.flag("zero_point", True) if method == "awq" else not settings.flag("sym", True)
        return {
            f"rows{bits}": k + -k % BLOCK,
            "group": next((group for group in (128, 64) if size % group == 0), 32),
            "zeros": int(zeros),
            "permuted": int(settings.flag("desc_act", False)),
        }

    def _attention(self, layer: Attention) -> Row:
        serving = self._serving
        lengths = sorted({min(length, layer.chunk or length) for length in serving.contexts})
        row = {"kernel": "attention_decode", "batch": list(serving.batches), "length": lengths}
        shape = {"heads": layer.heads, "kv_heads": layer.kv_heads, "head_size": layer.head_size}
        features = {"windowed": bool(layer.window), "window": layer.window, "with_sinks": layer.sinks}
        used = {key: int(value) for key, value in (features | {"capped": layer.capped}).items() if value}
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
