"""kernels/gemm: what it compiles to, and on a GPU, what it computes."""

import random
from pathlib import Path

import numpy as np
import pytest
from gpu_checks import check_random_configs, ragged_sizes, reference_on_device, verdict_on
from support import copy_kernel, edit, entry, rounded, to_device, to_host, write_table

import kernelctl
from kernelctl import ops
from kernelctl.device.context import context_for
from kernelctl.files import KERNELS
from kernelctl.spec.manifest_reader import load_manifest

GEMM = load_manifest("gemm")


def operands(rng, m, n, k, dtype="bf16"):
    return rounded(rng.normal(size=(m, k)), dtype), rounded(rng.normal(size=(n, k)), dtype)


def assert_close(got, want, k, dtype="bf16"):
    """The manifest's own bound, against float64."""
    tolerance, scope = GEMM.tolerance["d"], {"k": k, "dtype": dtype}
    scale = np.sqrt(np.mean(want**2)) if want.size else 0
    assert got.shape == want.shape
    assert np.all(abs(got - want) <= tolerance.relative(scope) * abs(want) + tolerance.of_scale(scope) * scale)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("k", [64, 14336])
def test_the_bound_passes_rounding_and_fails_a_dropped_k_tile_or_a_2_percent_error(k, dtype):
    a, b = operands(np.random.default_rng(0), 8, 64, k, dtype)
    want = a @ b.T
    assert_close(rounded(want, dtype), want, k, dtype)
    for wrong in (a[:, 64:] @ b[:, 64:].T, want * 1.02):
        with pytest.raises(AssertionError):
            assert_close(rounded(wrong, dtype), want, k, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("share_of(ceil_div(k, TILE_K),", "share_of(ceil_div(k, TILE_K) - 1,"),
        ("pack<Element>(pair[0], pair[1])", "pack<Element>(pair[0] * 1.02f, pair[1] * 1.02f)"),
    ],
    ids=["dropped K tile", "2% scale"],
)
def test_the_tuner_rejects_a_slightly_wrong_gemm(old, new):
    folder = copy_kernel(KERNELS / "gemm")
    edit(folder / "mma.cu", old, new)
    assert verdict_on(load_manifest(folder), {"m": 16, "n": 256, "k": 14336}, "mma").cause == "wrong_value"


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k", "dtype"), [(1, 1, 1, "f16"), (67, 130, 4099, "bf16"), (200, 63, 50, "f16")])
def test_the_reference_matches_float64(m, n, k, dtype):
    a, b = operands(np.random.default_rng(1), m, n, k, dtype)
    values, _ = reference_on_device(GEMM, {"m": m, "n": n, "k": k, "dtype": dtype}, {"a": a, "b": b})
    np.testing.assert_allclose(values, a @ b.T, atol=2e-5 * k**0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", GEMM.variants)
def test_random_configs_on_random_ragged_shapes(variant):
    rng, step = random.Random(variant), 1 if variant == "simt" else 8
    problems = [ragged_sizes(rng, step, step) | {"dtype": dtype} for dtype in ("bf16", "f16") * 4]
    check_random_configs(GEMM, variant, problems, rng)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*using a config tuned for")
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_any_shape_matches_float64(dtype):
    rng = np.random.default_rng(2)
    shapes = [(0, 8, 8), (5, 8, 0), (1, 8, 8), (3, 5, 7), (33, 10, 24), (7, 4104, 4000), (150, 6000, 4104)]
    shapes += [(rng.integers(1, 600), 8 * rng.integers(1, 150), 8 * rng.integers(1, 300)) for _ in range(8)]
    for m, n, k in shapes:
        a, b = operands(rng, m, n, k, dtype)
        assert_close(to_host(ops.gemm(to_device(a, dtype), to_device(b, dtype))), a @ b.T, k, dtype)


def test_padded_rows_are_read_and_written_in_place(any_driver):
    a, b = operands(np.random.default_rng(3), 20, 24, 40)
    for pad in (8, 3):
        out = to_device(np.zeros((20, 24)), "bf16", (24 + pad, 1))
        assert ops.gemm(to_device(a, "bf16", (40 + pad, 1)), to_device(b, "bf16"), out=out) is out
        assert_close(to_host(out), a @ b.T, 40)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["wgmma", "wgmma_swapped", "mma"])
def test_split_k_gives_the_same_bits_every_time(variant):
    gpu, problem = context_for().card.gpu, {"m": 16, "n": 512, "k": 4096}
    if gpu.target not in GEMM.variants[variant].targets:
        pytest.skip(f"not for {gpu.target}")
    no_multicast = {"CLUSTER_M": 1, "CLUSTER_N": 1} if variant == "wgmma" else {}
    write_table(GEMM, [entry(GEMM, problem, variant, gpu, SPLIT_K=4, **no_multicast)])
    gemm = kernelctl.load("gemm", tables=Path("tables"))
    assert gemm.explain(**problem)["config"]["SPLIT_K"] == 4
    a, b = operands(np.random.default_rng(4), 16, 512, 4096)
    on_device = {"a": to_device(a, "bf16"), "b": to_device(b, "bf16")}
    results = [to_host(gemm(**on_device)) for _ in range(20)]
    assert_close(results[0], a @ b.T, 4096)
    assert all(np.array_equal(result, results[0]) for result in results)
