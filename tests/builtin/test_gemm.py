"""These tests cover the dense GEMM: what it compiles to, and on a GPU, what it computes."""

import random
from pathlib import Path

import numpy as np
import pytest
from support import copy_kernel, edit, entry, rounded, to_device, to_host, write_table
from support.disassembly import build
from support.gpu_checks import check_config, check_random_configs, ragged_sizes, reference_on_device, verdict_on

import kernelctl
from kernelctl import ops
from kernelctl.device.context import context_for
from kernelctl.files import KERNELS
from kernelctl.spec.expr.tree import round_up
from kernelctl.spec.manifest.reader import load_manifest

GEMM = load_manifest("gemm")


LAYOUTS = GEMM.problem["layout"].choices


def operands(rng, m, n, k, dtype="bf16", batch=()):
    return rounded(rng.normal(size=(*batch, m, k)), dtype), rounded(rng.normal(size=(*batch, n, k)), dtype)


def laid_out(a, b, layout, dtype="bf16", pad=0):
    """Return A and B on the device, with `pad` elements after each row and 2 * `pad` rows after each matrix."""

    def view(values, transposed):
        rows, columns = values.shape[-2:][:: -1 if transposed else 1]
        strides = ((rows + 2 * pad) * (columns + pad), *((1, columns + pad) if transposed else (columns + pad, 1)))
        return to_device(values, dtype, strides[-values.ndim :])

    return view(a, layout[0] == "t"), view(b, layout[1] == "n")


def assert_close(got, want, k, dtype="bf16"):
    """Check a result against float64, within the manifest's own bound."""
    tolerance, scope = GEMM.tolerance["d"], {"k": k, "dtype": dtype}
    scale = np.sqrt(np.mean(want**2)) if want.size else 0
    assert got.shape == want.shape
    assert np.all(abs(got - want) <= tolerance.relative(scope) * abs(want) + tolerance.of_scale(scope) * scale)


@pytest.mark.parametrize("dtype", GEMM.problem["dtype"].choices)
@pytest.mark.parametrize("k", [64, 14336])
def test_the_bound_passes_rounding_and_fails_a_dropped_k_tile_or_a_2_percent_error(k, dtype):
    a, b = operands(np.random.default_rng(0), 8, 64, k, dtype)
    want = a @ b.T
    assert_close(rounded(want, dtype), want, k, dtype)
    for wrong in (a[:, 64:] @ b[:, 64:].T, want * 1.02):
        with pytest.raises(AssertionError):
            assert_close(rounded(wrong, dtype), want, k, dtype)


PLANTED = pytest.mark.parametrize(
    ("old", "new"),
    [
        ("split_range(ceil_div(k, TILE_K),", "split_range(ceil_div(k, TILE_K) - 1,"),
        ("write_tile(acc,", "for (auto& four : acc) for (float& sum : four) sum *= 1.02f;\nwrite_tile(acc,"),
    ],
    ids=["dropped K tile", "2% scale"],
)


def planted(old, new):
    folder = copy_kernel(KERNELS / "gemm")
    edit(folder / "mma.cu", old, new)
    return load_manifest(folder)


@PLANTED
def test_each_planted_fault_still_compiles(old, new):
    manifest = planted(old, new)
    chosen = entry(manifest, dict.fromkeys("mnk", 128), "mma")
    assert build(manifest, chosen.candidate, chosen.problem, "sm90").resources.registers


@pytest.mark.gpu
@PLANTED
def test_the_tuner_rejects_a_slightly_wrong_gemm(old, new):
    assert verdict_on(planted(old, new), {"m": 16, "n": 256, "k": 14336}, "mma").cause == "wrong_value"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "values",
    [
        (1, 1, 1, 1, "f16", "nt"),
        (1, 67, 130, 4099, "bf16", "nn"),
        (3, 200, 63, 50, "f16", "tn"),
        (2, 70, 9, 999, "f32", "tt"),
    ],
    ids=str,
)
def test_the_reference_matches_float64(values):
    batch, m, n, k, dtype, _ = values
    a, b = operands(np.random.default_rng(1), m, n, k, dtype, (batch,))
    got, _ = reference_on_device(GEMM, dict(zip(GEMM.problem, values, strict=True)), {"a": a, "b": b})
    np.testing.assert_allclose(got, a @ b.swapaxes(1, 2), atol=0 if dtype == "f32" else 2e-5 * k**0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", [name for name in GEMM.variants if name != "gemv"])
def test_random_configs_on_random_ragged_shapes(variant, layout):
    rng, step = random.Random(variant + layout), 1 if variant in ("simt", "ffma") else 8
    wide = "f32" if variant == "simt" else "tf32" if variant == "mma" or layout == "nt" else "bf16"
    problems = []
    for dtype in (("f32",) * 2 if variant == "ffma" else ("bf16", "f16", wide)) * (2 if layout == "nt" else 1):
        problem = ragged_sizes(rng, 2 if variant == "ffma" else step, step)
        problem |= {"batch": rng.choice([1, 1, 2, 5]), "dtype": dtype, "layout": layout}
        problems.append(problem | {"m": round_up(problem["m"], step if layout[0] == "t" else 1)})
    check_random_configs(GEMM, variant, problems, rng, each=3)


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


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "warp_tile", "k_bytes"), [
    ((128, 256), (64, 64), 32), ((128, 128), (64, 64), 32), ((16, 128), (16, 16), 32), ((32, 64), (32, 16), 128),
], ids=str)  # fmt: skip
def test_ffma_puts_each_row_in_its_place_whatever_the_tile(tile, warp_tile, k_bytes):
    config = dict(zip(("TILE_M", "TILE_N", "WARP_M", "WARP_N", "K_BYTES"), (*tile, *warp_tile, k_bytes), strict=True))
    problems = [{"batch": 2, "m": 301, "n": 270, "k": 77, "dtype": "f32", "layout": each} for each in ("nt", "tn")]
    check_config(GEMM, config | {"variant": "ffma"}, problems, [None])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_random_configs_of_gemv_on_random_ragged_shapes(layout):
    rng = random.Random(layout)
    shapes = [(1, 4, 4), (64, 36, 20), (3, 260, 33028)]
    shapes += [(rng.randint(1, 40), 4 * rng.randint(1, 300), 4 * rng.randint(1, 2000)) for _ in range(5)]
    problems = [
        {"batch": rng.choice([1, 3]), "m": m, "n": n - rng.randrange(4) * (layout == "nt"), "k": k}
        for m, n, k in shapes
    ]
    check_random_configs(GEMM, "gemv", [each | {"dtype": "f32", "layout": layout} for each in problems], rng, each=4)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_gemv_reads_padded_rows_and_an_infinity_stays_in_its_own_row(layout):
    problem = {"m": 3, "n": 72, "k": 1000, "dtype": "f32", "layout": layout}
    write_table(GEMM, [entry(GEMM, problem, "gemv", context_for().card.gpu)])
    gemm = kernelctl.load("gemm", tables=Path("tables"))
    assert gemm.explain(**problem)["variant"] == "gemv"
    a, b = operands(np.random.default_rng(9), 3, 72, 1000, "f32")
    a[2, -1] = np.inf
    got = to_host(gemm(**dict(zip("ab", laid_out(a, b, layout, "f32", pad=4), strict=True))))
    assert_close(got[:2], a[:2] @ b.T, 1000, "f32")
    assert np.array_equal(got[2], np.inf * b[:, -1])


def test_padded_rows_are_read_and_written_in_place(any_driver):
    a, b = operands(np.random.default_rng(3), 20, 24, 40)
    for pad in (8, 3):
        out = to_device(np.zeros((20, 24)), "bf16", (24 + pad, 1))
        assert ops.gemm(to_device(a, "bf16", (40 + pad, 1)), to_device(b, "bf16"), out=out) is out
        assert_close(to_host(out), a @ b.T, 40)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pad", [0, 8, 3])
def test_transposed_views_are_read_in_place(any_driver, layout, pad):
    a, b = operands(np.random.default_rng(5), 72, 200, 136)
    assert_close(to_host(ops.gemm(*laid_out(a, b, layout, pad=pad))), a @ b.T, 136)


@pytest.mark.parametrize(("layout", "dtype", "tf32", "name"), [
    *((layout, "bf16", False, "gemm_wgmma") for layout in LAYOUTS),
    ("nt", "f32", False, "gemm_ffma"),
    ("nt", "f32", True, "gemm_wgmma"),
    ("nn", "f32", True, "gemm_mma"),
])  # fmt: skip
def test_a_call_is_one_launch_of_the_fastest_variant_that_can_take_it(fake, monkeypatch, layout, dtype, tf32, name):
    monkeypatch.setattr("fake_kernels.KERNELS", {})
    ops.gemm(*laid_out(*operands(np.random.default_rng(5), 8, 16, 24), layout, dtype), tf32=tf32)
    assert [launch.name for launch in fake.launches] == [name]


def test_a_view_with_no_dense_axis_is_read_in_place(any_driver):
    a, b = operands(np.random.default_rng(6), 9, 16, 24)
    assert_close(to_host(ops.gemm(to_device(a, "bf16", (48, 2)), to_device(b, "bf16", (3, 48)))), a @ b.T, 24)


@pytest.mark.parametrize("layout", ["nt", "tn"])
@pytest.mark.parametrize(
    ("of_a", "of_b"), [((3,), (3,)), ((3,), ()), ((), (3,)), ((3,), (1,)), ((1,), ()), ((0,), ())], ids=str
)
def test_a_batch_has_a_matrix_for_each_member_or_one_for_all(any_driver, layout, of_a, of_b):
    rng = np.random.default_rng(7)
    a, b = operands(rng, 72, 40, 136, batch=of_a)[0], operands(rng, 72, 40, 136, batch=of_b)[1]
    assert_close(to_host(ops.gemm(*laid_out(a, b, layout, pad=8))), a @ b.swapaxes(-1, -2), 136)


@pytest.mark.parametrize(("a", "b", "options", "message"), [
    ((2, 4, 8), (3, 8, 8), {}, "b must have shape [batch, n, k] = [2, 8, 8], not [3, 8, 8]"),
    ((2, 2, 4, 8), (8, 8), {}, "a must have shape [batch, m, k], not [2, 2, 4, 8]"),
    ((2, 4, 8), (8, 8), {"out": (4, 8)}, "d is written, but with strides [0, 8, 1] its elements overlap"),
    ((4, 8), (8, 8), {"tf32": True}, "tf32 is for fp32 inputs, and a is bf16"),
])  # fmt: skip
def test_a_call_that_makes_no_sense_is_refused(fake, a, b, options, message):
    options = {name: to_device(np.ones(each), "bf16") if name == "out" else each for name, each in options.items()}
    with pytest.raises(kernelctl.InputError) as raised:
        ops.gemm(to_device(np.ones(a), "bf16"), to_device(np.ones(b), "bf16"), **options)
    assert message in str(raised.value)
    assert not fake.launches


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_fp32_is_exact_unless_tf32_is_asked_for_and_that_rounds_without_bias(layout):
    a, b = operands(np.random.default_rng(8), 200, 264, 1024, "f32")
    want, on_device = a @ b.T, laid_out(a, b, layout, "f32")
    exact, fast = to_host(ops.gemm(*on_device)), to_host(ops.gemm(*on_device, tf32=True))
    assert_close(exact, want, 1024, "f32")
    assert_close(fast, want, 1024, "tf32")
    with pytest.raises(AssertionError):
        assert_close(fast, want, 1024, "f32")
    assert abs(np.sum(fast * want) / np.sum(want**2) - 1) < 1e-4  # cutting the low bits off would give 7e-4
    assert np.any(fast.view(np.uint32) & 0xFFF), "the output must not be rounded"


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
