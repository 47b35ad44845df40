"""These are epilogues that several tests use, and their functions in NumPy."""

import math

import numpy as np

DECLARED = "p: matrix; q: matrix[f32]; r: matrix[f16]; s: row; t: row[f32]; u: column; v: column[f32]; w: scalar"


EVERY_FORM = (
    f"{DECLARED}; first = acc * w + p - s * u; second: f32 = where(q > t, first, r); third: f16 = tanh(second) * v"
)


NO_D = "p: matrix; wide: f32 = floor(acc) + p"


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


NUMPY = {name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "tanh", "floor", "where")} | {
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "min": np.minimum,
    "max": np.maximum,
    "pow": np.power,
    "erf": (erf := np.vectorize(math.erf)),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}

GATED_EVERY_FORM = f"shift: stacked[f32]; {EVERY_FORM.replace('acc', 'silu(gate) * up')}"

# What each gated preset makes of the two halves.
GATES = {
    "silu": lambda gate, up: NUMPY["silu"](gate) * up,
    "gelu": lambda gate, up: NUMPY["gelu"](gate) * up,
    "gelu_tanh": lambda gate, up: NUMPY["gelu_tanh"](gate) * up,
    "relu2": lambda gate, up: np.maximum(gate, 0) ** 2 * up,
    "swiglu_oai": lambda gate, up: (g := np.minimum(gate, 7)) * sigmoid(1.702 * g) * (np.clip(up, -7, 7) + 1),
}


def gated(activation, product):
    """Return the activation of the first half of each row, times the second half."""
    return GATES[activation](*np.split(product, 2, axis=-1))
