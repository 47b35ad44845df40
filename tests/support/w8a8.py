"""This helper makes the operands of a W8A8 GEMM, and works out their product in float64."""

from dataclasses import dataclass

import numpy as np

from kernelctl.spec.manifest.reader import load_manifest
from support import rounded, to_device

W8A8, QUANTIZE = load_manifest("gemm_w8a8"), load_manifest("quantize_w8a8")


@dataclass
class Operand:
    """This is a matrix of 8-bit values, with a column of scales and perhaps one of zero points."""

    values: np.ndarray
    scales: np.ndarray
    dtype: str = "i8"
    zeros: np.ndarray | None = None

    @classmethod
    def random(cls, rng, rows, k, dtype="i8", per_row=True, zero_points=False):
        values = rng.integers(-128, 128, (rows, k)) if dtype == "i8" else rounded(rng.normal(0, 64, (rows, k)), dtype)
        column = (rows if per_row else 1, 1)
        zeros = rng.integers(-128, 128, column) if zero_points else None
        return cls(values, (2 ** rng.uniform(-11, -6, column)).astype("f4"), dtype, zeros)

    @property
    def real(self):
        return (self.values - (0 if self.zeros is None else self.zeros)) * self.scales.astype("f8")

    def on_device(self):
        zeros = [] if self.zeros is None else [to_device(self.zeros, "i32")]
        return to_device(self.values, self.dtype), to_device(self.scales), *zeros


def within_bounds(got, a, b, bias=0, dtype="bf16"):
    tolerance, scope = W8A8.tolerance["d"], {"dtype": dtype, "q_dtype": a.dtype, "k": a.values.shape[1]}
    want, scale = a.real @ b.real.T + bias, np.sqrt(a.real**2 @ (b.real**2).T)
    return bool(np.all(abs(got - want) <= tolerance.relative(scope) * abs(want) + tolerance.of_scale(scope) * scale))
