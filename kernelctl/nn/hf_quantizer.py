"""This module registers the quantisation method `kernelctl` with transformers.

It keeps `from_pretrained` from allocating the 16-bit weights of quantised layers, and it makes `save_pretrained` refuse
a model that has such layers, which would come back with random weights in their place.
"""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

_METHOD = "kernelctl"


@register_quantization_config(_METHOD)
class KernelctlConfig(QuantizationConfigMixin):
    """A `KernelctlConfig` names the modules whose weights transformers must not load."""

    def __init__(self, modules: Iterable[str] = (), **others: Any) -> None:
        self.quant_method, self.modules = _METHOD, list(modules)


@register_quantizer(_METHOD)
class KernelctlQuantizer(HfQuantizer):
    """A `KernelctlQuantizer` leaves quantised modules on the meta device, for `load` to fill."""

    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        for name in self.quantization_config.modules:
            module = model.get_submodule(name)
            for key, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, key)
                setattr(module, key, parameter.detach())  # which keeps its shape, and is in no state_dict
                model.all_tied_weights_keys.pop(f"{name}.{key}", None)


def mark_quantized(model: Any) -> None:
    """Tell transformers that a model has quantised layers."""
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = KernelctlQuantizer(KernelctlConfig())
