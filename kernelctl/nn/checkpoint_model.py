"""This module builds the transformers model that a checkpoint describes, and fills it with the checkpoint's weights."""

import copy
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from kernelctl import ops
from kernelctl.compiler.limits import default_jobs
from kernelctl.errors import InputError
from kernelctl.nn import experts
from kernelctl.nn.eligibility import DTYPES, CannotSwap
from kernelctl.nn.hf_quantizer import KernelctlConfig
from kernelctl.nn.linear import is_linear, matrix_of
from kernelctl.nn.quantized import QuantizedExperts
from kernelctl.nn.quantizing import check_quantizable, quantize_layers
from kernelctl.threads import parallel_map

_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "kv_scale", "k_zero_point", "v_zero_point")  # the cache stays 16-bit
_OF_EXPERTS = re.compile(
    r"(.*?(?:experts|moe))\.(?:\d+\.\w+\.\w+|(?:gate_up_proj|up_proj|down_proj|input_linear|output_linear)\w*(?:\.\w+)?)"
)
_MOST_EXPERT_THREADS = 2  # each holds a whole layer's unpacked experts


def read_model(source: str | Path, dtype: torch.dtype | None, device: torch.device) -> Any:
    """Return a checkpoint's model on a device. Its quantised layers are kernelctl's, and the others are not yet."""
    checkpoint = ops.Checkpoint(source)
    if (checkpoint.folder / "adapter_config.json").exists():
        raise InputError(f"{source} has an adapter beside its weights, which load does not apply; merge it, or move it")
    config, model_class = _config_and_class(checkpoint.folder)
    dtype = dtype or (config.dtype if config.dtype in DTYPES else torch.bfloat16)
    with torch.device("meta"):
        empty = model_class._from_config(copy.deepcopy(config))
    names = _ModuleNames(empty, checkpoint.folder)
    linear = {name: each for each in checkpoint.quantized_layers if (name := names.of_linear(each))}
    stacked = {name: each for each in _quantized_experts(checkpoint) if (name := names.of_experts(each))}
    if names.output_head in linear:
        for each in (config, config.get_text_config()):
            each.tie_word_embeddings = False

    model = _with_other_tensors(checkpoint, model_class, config, dtype, linear | stacked, empty.state_dict()).to(device)
    _read_linear_layers(checkpoint, model, linear, DTYPES[dtype], device)
    _read_experts(checkpoint, model, stacked, DTYPES[dtype], device)
    model.config.name_or_path = model.name_or_path = str(source)
    if model.can_generate():
        model.generation_config = _generation_config(checkpoint)
    return model


def _generation_config(checkpoint: Any) -> Any:
    """Return the settings for `generate`. Without a file of their own, they are in config.json."""
    if not (checkpoint.folder / "generation_config.json").exists():
        return transformers.GenerationConfig.from_model_config(dict(checkpoint.config))
    try:
        return transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{checkpoint.folder}: transformers cannot read generation_config.json: {error}") from None


def _config_and_class(folder: Path) -> tuple[Any, Any]:
    """Return a checkpoint's config, without its quantisation settings, and the class of its model."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, StrictDataclassError) as error:
        raise InputError(f"{folder}: transformers cannot read config.json: {error}") from None
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return config, named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{folder}: transformers has no model for the config's architectures, {config.architectures}")
    return config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _quantized_experts(checkpoint: Any) -> list[str]:
    """Return the modules of experts that hold more than weights and biases, such as scales."""
    others = [name for name in checkpoint.names if not name.endswith(("weight", "bias", "_proj"))]
    return [module for module in checkpoint.expert_layers if any(name.startswith(f"{module}.") for name in others)]


class _ModuleNames:
    """`_ModuleNames` finds the module that transformers would load a checkpoint's layer into, under its rules."""

    def __init__(self, model: Any, folder: Path) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._model, self._keys, self._folder = model, model.state_dict(), folder
        head = model.get_output_embeddings()
        self.output_head = next((name for name, module in model.named_modules() if module is head), None)

    def of_linear(self, layer: str) -> str | None:
        """Return the name of a quantised linear layer's module, or None if the model does not have it."""
        key, is_converted = self._renamed(f"{layer}.weight", self._converters)
        if key not in self._keys:
            return None
        name = key.rpartition(".")[0]
        try:
            if is_converted or not is_linear(self._model.get_submodule(name)):
                raise CannotSwap(f"transformers makes it {key}, which is not a linear layer's weight as it is stored")
            check_quantizable(self._model, name)
        except CannotSwap as reason:
            raise InputError(f"{self._folder}: {layer} cannot be run quantised: {reason}") from None
        return name

    def of_experts(self, layer: str) -> str | None:
        """Return the name of the module for a layer's quantised experts, or None if the model does not have it."""
        key, _ = self._renamed(f"{layer}.down_proj", [])
        if key not in self._keys:
            return None
        name = key.rpartition(".")[0]
        try:
            experts.activation_and_order(self._model.get_submodule(name))
        except CannotSwap as reason:
            raise InputError(f"{self._folder}: {layer} cannot be run quantised: {reason}") from None
        return name

    def _renamed(self, key: str, converters: list[Any]) -> tuple[str, bool]:
        if key in self._keys and rename_source_key(key, self._renamings, [])[0] not in self._keys:
            return key, False
        name, pattern = rename_source_key(key, self._renamings, converters, self._model.base_model_prefix, self._keys)
        return name, pattern is not None


def _with_other_tensors(
    checkpoint: Any, model_class: Any, config: Any, dtype: Any, quantized: dict[str, str], shapes: dict[str, Any]
) -> Any:
    """Return the model on the CPU, loaded but for the modules that `quantized` maps to their layers."""
    layers = set(quantized.values())
    names = [name for name in checkpoint.names if not _is_read_with(name, layers) and not name.endswith(_CACHE_SCALES)]
    model, info = model_class.from_pretrained(
        None,
        config=config,
        state_dict={name: checkpoint.torch_tensor(name) for name in names},
        dtype=dtype,
        quantization_config=KernelctlConfig(quantized) if quantized else None,
        ignore_mismatched_sizes=True,  # they are refused below, where transformers would not notice them all
        output_loading_info=True,
    )
    misfits = [name for name, each in model.state_dict().items() if each.shape != shapes.get(name, each).shape]
    faults = {
        "lacks": info["missing_keys"],
        "has another shape than the config gives for": [*misfits, *(each[0] for each in info["mismatched_keys"])],
        f"has tensors that {model_class.__name__} does not use, such as": info["unexpected_keys"],
    }
    for fault, keys in faults.items():
        if keys:
            raise InputError(f"{checkpoint.folder}: the checkpoint {fault} {', '.join(sorted(keys, key=len)[:3])}")
    return model


def _is_read_with(name: str, layers: Collection[str]) -> bool:
    """Return whether a tensor is for one of these layers' readers. Others may lie under a layer, as adapters' do."""
    of_experts, owner = _OF_EXPERTS.fullmatch(name), name.rpartition(".")[0]
    return bool(of_experts and of_experts[1] in layers) or (owner in layers and not owner.endswith("experts"))


def _read_linear_layers(checkpoint: Any, model: Any, layers: dict[str, str], dtype: str, device: Any) -> None:
    def read(names: list[str], gated: bool) -> Any:
        modules, stored = [model.get_submodule(name) for name in names], [layers[name] for name in names]
        n, k = matrix_of(modules[0]).shape
        weight = checkpoint.read(stored if len(stored) > 1 else stored[0], dtype=dtype, n=n, gated=gated)
        where = f"{checkpoint.folder}: {stored[0]}"
        if tuple(weight.shape) != (n * len(names), k):
            raise InputError(f"{where} has shape {list(weight.shape)}, and the config gives {[n, k]}")
        if any(
            module.bias is not None and f"{each}.bias" not in checkpoint.names
            for module, each in zip(modules, stored, strict=True)
        ):
            raise InputError(f"{where}.bias is missing")
        return weight.to_torch(device)

    quantize_layers(model, layers, read, default_jobs())


def _read_experts(checkpoint: Any, model: Any, layers: dict[str, str], dtype: str, device: Any) -> None:
    def read(name: str) -> Any:
        return checkpoint.read_experts(layers[name], dtype=dtype).to_torch(device)

    for name, packed in zip(layers, parallel_map(read, layers, lambda: _MOST_EXPERT_THREADS), strict=True):
        module = model.get_submodule(name)
        activation, order = experts.activation_and_order(module)
        where, own = f"{checkpoint.folder}: {layers[name]}", experts.stacked_experts(module, order)
        found, wanted = _description(packed), _description(own)
        if wrong := next((key for key in found if found[key] != wanted[key]), None):
            raise InputError(f"{where} has {wrong}={found[wrong]}, and the config gives {wanted[wrong]}")
        if module.has_bias and (packed.w1_bias is None or packed.w2_bias is None):
            raise InputError(f"{where}: the biases are missing")
        QuantizedExperts.replace(module, packed, activation, dtype)


def _description(stacked: ops.Experts) -> dict[str, Any]:
    """Return what a checkpoint's experts and the model's must agree in."""
    width = stacked.packing.width if stacked.packing else stacked.w2.shape[2]
    return {"experts": len(stacked.w1), "width": width, "gate_order": stacked.gate_order}
