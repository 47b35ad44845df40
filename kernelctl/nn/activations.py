"""This module recognises a model's activation by its values, whatever its class is called."""

from collections.abc import Callable

import torch
from torch.nn import functional

_PLAIN: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x) ** 2,
}


def name_of_plain(function: Callable[[torch.Tensor], torch.Tensor]) -> str | None:
    """Return the kernels' name for an activation, or None if they do not have it."""
    x = _samples()[None]
    found = function(x.clone())
    return next((name for name, known in _PLAIN.items() if _agree(found, known(x))), None)


def name_of_gated(function: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> str | None:
    """Return the kernels' name for a function of `gate` and `up`, or None if they do not have it."""
    gate, up = torch.meshgrid(_samples(), _samples(), indexing="ij")
    found = function(gate.clone(), up.clone())
    known = {name: plain(gate) * up for name, plain in _PLAIN.items()}
    clamped = gate.clamp(max=7)
    known["swiglu_oai"] = clamped * torch.sigmoid(1.702 * clamped) * (up.clamp(-7, 7) + 1)
    return next((name for name, values in known.items() if _agree(found, values)), None)


def apply_gate(gate_and_up: torch.Tensor, name: str) -> torch.Tensor:
    """Return the activation of the first half of each row times the second half, computed by torch."""
    gate, up = gate_and_up.chunk(2, dim=-1)
    return _PLAIN[name](gate) * up


def _samples() -> torch.Tensor:
    """Return values that are dense where activations bend, and reach far enough to show any clamp."""
    return torch.linspace(-12, 12, 96, dtype=torch.float64, device="cpu").sinh()


def _agree(found: torch.Tensor, known: torch.Tensor) -> bool:
    return found.shape == known.shape and bool(torch.allclose(found.double(), known, rtol=1e-5, atol=1e-5))
