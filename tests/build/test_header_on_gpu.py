"""The generated C++ functions of the FP8, grouped, quantised and fused GEMMs, on a GPU against NumPy."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import entry, rounded, to_device, to_host, write_table
from support.cpp import compile_cpp, load_library
from support.epilogues import NUMPY, gated
from support.gpu_checks import case_here
from support.quantized import operands

from kernelctl.device.context import context_for
from kernelctl.runtime.array import DeviceArray
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text

M, N, K = 40, 256, 256


def calls():
    """Return each function's manifest, its arguments but the output, and what that should be."""
    rng = np.random.default_rng(0)
    # Small integers, so that every type holds them and every sum is exact.
    a, b, gate, residual = (rng.integers(-2, 3, shape) for shape in ((M, K), (2, N, K), (M, N), (M, N)))
    a_scales, b_scales = (2.0 ** rng.integers(-2, 3, shape) for shape in ((M, 2), (2, 2)))
    sizes, gemm = {"m": M, "n": N, "k": K}, load_manifest("gemm")

    def in_bf16(**arrays):
        return {name: to_device(values, "bf16") for name, values in arrays.items()}

    fused = in_bf16(a=a, b=b[0], gate=gate, residual=residual)
    yield for_text(gemm, "silu_mul_add"), sizes | fused, NUMPY["silu"](a @ b[0].T) * gate + residual

    stacked = {"m": M, "n": 2 * N, "k": K} | in_bf16(a=a, b=np.vstack(b), bias=gate[:2].ravel())
    yield for_text(gemm, "gated_silu_bias"), stacked, gated("silu", a @ np.vstack(b).T + gate[:2].ravel())

    scaled = {"a": to_device(a, "e4m3"), "a_scales": to_device(a_scales, strides=(1, M))}
    scaled |= {"b": to_device(b[0], "e4m3"), "b_scales": to_device(b_scales)}
    product = (a * a_scales.repeat(128, 1)) @ (b[0] * b_scales.repeat(128, 0).repeat(128, 1)).T
    yield load_manifest("gemm_fp8"), sizes | scaled, product

    grouping = {"layout": "offsets", "dtype": "bf16", "groups": 2, "rows": M, "offsets": to_device([0, 13, M], "i32")}
    product = np.vstack([a[:13] @ b[0].T, a[13:] @ b[1].T])
    yield load_manifest("gemm_grouped"), sizes | grouping | in_bf16(a=a, b=b), product

    x, weight, _, product = operands(rng, M, "bf16", n=N)
    layer = {"weight": weight.data, "order": weight.order, "bias": weight.bias, "biased": int(weight.bias is not None)}
    quantised, shift = {"m": M, **weight.problem, **layer, **in_bf16(x=x)}, rounded(rng.normal(size=N), "bf16")
    gemm_quant = load_manifest("gemm_quant")
    yield gemm_quant, quantised, product
    yield (
        for_text(gemm_quant, "bias_gelu"),
        quantised | in_bf16(epilogue_bias=shift),
        NUMPY["gelu_tanh"](product + shift),
    )


def caller(name, arguments, workspace):
    """Return a C function that makes this very call."""
    lines = [f'extern "C" const char* call_{name}() {{', f"kernelctl::{name}_args args;"]
    for field, value in arguments.items():
        if isinstance(value, DeviceArray):
            lines.append(f"args.{field} = decltype(args.{field})({value._address});")
        elif value is not None:
            lines.append(f"args.{field} = {f'kernelctl::{name}_{field}::' if isinstance(value, str) else ''}{value};")
    options = f"{{reinterpret_cast<void*>({workspace._address}), {workspace._layout.nbytes}}}"
    return "\n".join([*lines, f"return kernelctl::{name}(args, nullptr, {options}).message;", "}\n"])


@pytest.mark.gpu
def test_each_gemms_function_matches_numpy():
    gpu = case_here(load_manifest("gemm_fp8"), {"m": M, "n": N, "k": K}).gpu
    source, expected = '#define KERNELCTL_IMPLEMENTATION\n#include "kernelctl.h"\n', {}
    workspace, cases = to_device(np.ones(1 << 20)), list(calls())
    for manifest, arguments, want in cases:
        problem = {name: value for name, value in arguments.items() if name in manifest.problem}
        write_table(manifest, [entry(manifest, problem, gpu=gpu)])
        out = to_device(np.full((M, N), np.nan), "bf16")
        source += caller(manifest.name, arguments | {"d" if "d" in manifest.tensors else "y": out}, workspace)
        expected[manifest.name] = out, want
    Path("callers.cpp").write_text(source)
    subprocess.run([sys.executable, "-m", "kernelctl", "build", "--tables", "tables", "--out", "bundle"], check=True)
    compile_cpp("-shared", "-fPIC", "callers.cpp", "-o", "callers.so")

    library = load_library("callers.so")
    with context_for().entered():
        for name, (out, want) in expected.items():
            function = library[f"call_{name}"]
            function.restype = ctypes.c_char_p
            assert function() == b"ok", name
            np.testing.assert_allclose(to_host(out), want, rtol=2**-8 + 2**-10, atol=2e-3, err_msg=name)
