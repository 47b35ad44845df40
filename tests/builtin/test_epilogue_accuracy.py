"""An epilogue with an fp32 output has fp32 accuracy, and one that writes over its input gets the same bits."""

import math
from pathlib import Path

import numpy as np
import pytest
from support import entry, rounded, to_device, to_host, write_table
from support.disassembly import build, disassemble
from support.epilogues import sigmoid
from support.gpu_checks import case_here

from kernelctl import ops
from kernelctl.kernels.gemm_quant.packing import Layer
from kernelctl.runtime.loading import built_in
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text

GEMM = load_manifest("gemm")

# Each expression of x, the values of x, and the exact result. The tails are where the fast forms lose every bit.
WIDE, NEAR_ONE = np.linspace(-5, 5, 4096), np.linspace(0.999, 1.001, 4096)
FUNCTIONS = {
    "gelu_tanh(x)": (WIDE, lambda x: x * sigmoid(2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu(x)": (WIDE, lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2),
    "silu(x)": (16 * WIDE, lambda x: x * sigmoid(x)),
    "sigmoid(x)": (16 * WIDE, sigmoid),
    "exp(x)": (16 * WIDE, np.exp),
    "log(x)": (NEAR_ONE, np.log),
    "1e30 / x": (NEAR_ONE * 2e38, lambda x: 1e30 / x),
}


@pytest.mark.parametrize(
    ("text", "dtype", "is_fast"),
    [("gelu_tanh(acc)", "bf16", True), ("gelu_tanh(acc)", "f32", False), ("y: f32 = gelu_tanh(acc)", "bf16", False)],
)
def test_the_hardware_tanh_is_only_for_16_bit_outputs(text, dtype, is_fast):
    manifest = for_text(GEMM, text)
    chosen = entry(manifest, dict.fromkeys("mnk", 8) | {"dtype": dtype}, "simt", TILE_M=16, TILE_N=32)
    assert ("MUFU.TANH" in disassemble(build(manifest, chosen.candidate, chosen.problem, "sm90"))) == is_fast


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*using a config tuned for")
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("text", FUNCTIONS)
def test_an_fp32_output_has_fp32_accuracy(text, dtype):
    values, exact = FUNCTIONS[text]
    x, zeros = values.astype("f4").reshape(64, 64), to_device(np.zeros((64, 64)), dtype)
    declared = "y: f32 = " if dtype == "bf16" else ""
    got = ops.gemm(zeros, zeros, epilogue=f"{declared}{text} + acc", x=to_device(x))
    # A GELU's tail magnifies the rounding of its scaled argument, up to 25 times at -5.
    np.testing.assert_allclose(to_host(got), exact(x.astype("f8")), rtol=2**-18 if "gelu" in text else 2**-21)


IN_PLACE = "first = acc + p * q; second: f32 = acc - p + q"
CONFIGS = [
    ("gemm", "wgmma", {"TILE_N": 112, "CLUSTER_M": 1, "CLUSTER_N": 1}),
    ("gemm", "wgmma", {"TILE_M": 128, "TILE_N": 128, "STAGES": 4, "PINGPONG": 1}),
    ("gemm", "wgmma", {"TILE_M": 128, "TILE_N": 64, "CLUSTER_M": 1, "CLUSTER_N": 1, "SPLIT_K": 3}),
    ("gemm", "wgmma_swapped", {"TILE_M": 48}),
    ("gemm", "wgmma_swapped", {"TILE_M": 48, "SPLIT_K": 4}),
    ("gemm", "mma", {}),
    ("gemm", "mma", {"SPLIT_K": 5}),
    ("gemm", "simt", {}),
    ("gemm_fp8", "wgmma", {"SPLIT_K": 2}),
    ("gemm_fp8", "wgmma_swapped", {"TILE_M": 64, "SPLIT_K": 2}),
    ("gemm_quant", "wgmma", {"TILE_M": 32, "TILE_N": 64, "TEAMS": 2, "SPLIT_K": 2}),
    ("gemm_quant", "mma", {"SPLIT_K": 3}),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "variant", "config"), CONFIGS, ids=str)
def test_outputs_may_be_the_matrix_inputs(kernel, variant, config, monkeypatch):
    """Both outputs read both inputs, and each overwrites one of them."""
    rng, (m, n, k) = np.random.default_rng(0), (203, 328, 1024)
    problem, manifest = {"m": m, "n": n, "k": k}, for_text(load_manifest(kernel), f"q: matrix[f32]; {IN_PLACE}")
    gpu = case_here(manifest, problem, variant).gpu
    write_table(manifest, [chosen := entry(manifest, problem, variant, gpu, **config)])
    monkeypatch.setenv("KERNELCTL_TABLES", str(Path("tables").resolve()))
    built_in.cache_clear()
    assert built_in(kernel, manifest.specializes[1]).explain(**problem)["config"] == chosen.candidate.config

    a, b = (to_device(rng.normal(size=(rows, k)), "bf16") for rows in (m, n))
    if kernel == "gemm_fp8":
        a, b = ops.quantize_fp8(a), ops.quantize_fp8(b, block_rows=128)
    elif kernel == "gemm_quant":
        codes, rows = rng.integers(16, size=(k, n), dtype="u1"), np.arange(k)
        layer = Layer(codes, rows // 128, rows, np.full(k // 128, 4), np.full((k // 128, n), 0.25, "f2"))
        b = ops.QuantizedWeight.from_layer(layer, "bf16").cuda()
    p, q = rounded(rng.normal(0, 30, (2, m, n)), "bf16")
    inputs = {"p": to_device(p, "bf16"), "q": to_device(q)}
    apart = [to_host(each) for each in getattr(ops, kernel)(a, b, epilogue=IN_PLACE, **inputs)]
    getattr(ops, kernel)(a, b, epilogue=IN_PLACE, out=tuple(inputs.values()), **inputs)
    for overwritten, want in zip(inputs.values(), apart, strict=True):
        np.testing.assert_array_equal(to_host(overwritten), want)
