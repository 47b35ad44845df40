"""This module defines the layers that hold quantised weights."""

import json
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from kernelctl import ops
from kernelctl.errors import InputError
from kernelctl.kernels.moe.experts import ExpertPacking
from kernelctl.nn.eligibility import DEVICE_TYPE, DTYPES, takes_call
from kernelctl.nn.products import Tensors, format_and_tensors, multiply, settings_of
from kernelctl.nn.shared_input import SharedInput
from kernelctl.nn.stacking import STACKED, Stackable

_TYPES = {name: dtype for dtype, name in DTYPES.items()}


class QuantizedModule(torch.nn.Module):
    """A `QuantizedModule` keeps its weights as buffers, which no cast changes, with their format beside them."""

    weight_format: str
    dtype: torch.dtype  # of its inputs

    @classmethod
    def _take_over(cls, module: Any, weight_format: str, tensors: Tensors, dtype: str) -> None:
        """Turn a module into one of this class. Whatever refers to it, and its hooks, stay as they are."""
        for name in [*module._parameters, *(name for name, value in vars(module).items() if torch.is_tensor(value))]:
            delattr(module, name)
        module.__class__ = cls
        module.weight_format, module.dtype = weight_format, _TYPES[dtype]
        module._tensor_names = tuple(tensors)
        for name, tensor in tensors.items():
            module.register_buffer(name, tensor)
        device = next(iter(tensors.values())).device
        module.register_buffer("format", torch.tensor(list(weight_format.encode()), dtype=torch.uint8, device=device))

    def tensors(self) -> Tensors:
        return {name: self._buffers[name] for name in self._tensor_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in settings_of(self.weight_format) if value)

    def _result_type(self, x: torch.Tensor) -> torch.dtype:
        """Return the input's type, which follows a cast of the model, or this layer's own under autocast."""
        return self.dtype if torch.is_autocast_enabled(DEVICE_TYPE) else x.dtype

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if _is_in_save_pretrained():
            raise InputError(
                f"{prefix.rstrip('.')} is quantised by kernelctl and is not serializable by save_pretrained, since "
                "from_pretrained would give it random weights; save the model's state_dict instead"
            )
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _apply(self, convert: Callable[[Any], Any], recurse: bool = True) -> Any:
        """Move the buffers as `to` asks, but keep their types: a cast would round the scales, or widen FP8."""

        def move(tensor: torch.Tensor) -> Any:
            converted = convert(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(move, recurse)

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        stored, errors = state.get(f"{prefix}format"), rest[-1]
        if stored is not None and bytes(stored.tolist()) != self.weight_format.encode():
            text = bytes(stored.tolist()).decode(errors="replace")
            errors.append(f"{prefix}format is {text}, and this layer's is {self.weight_format}")
        else:
            super()._load_from_state_dict(state, prefix, *rest)


class QuantizedLinear(QuantizedModule, Stackable):
    """A `QuantizedLinear` is a linear layer in any quantised format. With an `activation`, it is an MLP's gate too."""

    shared_input: SharedInput | None = None
    activation: str | None
    data: torch.Tensor

    @classmethod
    def replace(cls, layer: Any, weight: Any, activation: str | None) -> Self:
        """Turn a linear layer into one that has this weight, whose tensors are torch's."""
        weight_format, tensors = format_and_tensors(weight)
        cls._take_over(layer, weight_format, tensors, json.loads(weight_format)["dtype"])
        (layer.out_features, layer.in_features), layer.activation = weight.shape, activation
        return layer  # type: ignore[no-any-return]

    def describe(self) -> str:
        """Return the operator and the weight's type, for the report."""
        settings = dict(settings_of(self.weight_format))
        widths = "/".join(str(bits) for bits in (2, 3, 4, 5, 6, 8) if settings.get(f"rows{bits}"))
        kind = f"{widths}-bit" if widths else str(self.data.dtype).removeprefix("torch.")
        return f"{settings['operator']}, {kind}"

    def takes(self, x: torch.Tensor) -> bool:
        return self.activation is None and x.dtype == self.dtype and takes_call(x, [])

    def forward(self, input: torch.Tensor) -> Any:
        if self.shared_input is not None and (output := self.shared_input.output_of(self, input)) is not None:
            return output
        y = multiply(input.to(self.dtype), self.weight_format, self.out_features, self.tensors(), self.activation)
        return y.to(self._result_type(input))

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        shared = {name: tensor.clone() for name, tensor in self.tensors().items() if name not in STACKED}
        super()._load_from_state_dict(state, prefix, *rest)
        if not all(torch.equal(tensor.cpu(), self._buffers[name].cpu()) for name, tensor in shared.items()):
            self.data = self.data.clone()  # it leaves its stack, whose layers must all treat their input alike


class QuantizedExperts(QuantizedModule):
    """A `QuantizedExperts` takes the place of a transformers model's experts, and runs on `ops.moe`."""

    activation: str

    @classmethod
    def replace(cls, module: Any, experts: ops.Experts, activation: str, dtype: str) -> None:
        """Turn a transformers module of experts into one that has these, whose tensors are torch's."""
        tensors = {name: value for name, value in vars(experts).items() if torch.is_tensor(value)}
        packing = experts.packing._asdict() if experts.packing else {}
        weight_format = json.dumps({"gate_order": experts.gate_order, "dtype": dtype, **packing}, sort_keys=True)
        cls._take_over(module, weight_format, tensors, dtype)
        module.activation = activation

    def describe(self) -> str:
        """Return the operator and the weights' type, for the report."""
        packed = dict(settings_of(self.weight_format)).get("weight_type")
        return f"moe, {packed or str(self.w1.dtype).removeprefix('torch.')}"

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        settings = dict(settings_of(self.weight_format))
        gate_order, dtype = settings.pop("gate_order"), settings.pop("dtype")
        packing = ExpertPacking(**settings) if settings else None
        experts = ops.Experts(**self.tensors(), gate_order=gate_order, packing=packing, dtype=dtype)
        x, ids, weights = (each.contiguous() for each in (hidden_states.to(self.dtype), top_k_index, top_k_weights))
        return ops.moe(x, experts, ids, weights, activation=self.activation).to(self._result_type(hidden_states))


def _is_in_save_pretrained() -> bool:
    """Return whether transformers is saving a whole model. One that holds a swapped part knows nothing of that part."""
    if torch.compiler.is_compiling():
        return False
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("transformers.modeling_utils", "save_pretrained")
        and not frame.f_locals.get("_hf_peft_config_loaded")  # it then saves only the adapter
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
