"""These tests cover the FP8 GEMM, the grouped GEMM and the FP8 quantiser."""

import random

import numpy as np
import pytest
from support import copy_kernel, edit, entry, rounded, sizes, to_device, to_host, write_table
from support.disassembly import build
from support.gpu_checks import case_here, check_random_configs, ragged_sizes, reference_on_device, verdict_on

import kernelctl
from kernelctl import ops
from kernelctl.device import host_arrays
from kernelctl.device.streams import Graph, new_stream
from kernelctl.files import KERNELS
from kernelctl.kernels.gemm_fp8.inputs import scales
from kernelctl.kernels.gemm_grouped.inputs import grouping
from kernelctl.kernels.quantize_fp8.reference import quantize
from kernelctl.runtime.array import DeviceArray
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import cdiv, round_up
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Layout

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")
DENSE, GROUPED, QUANTIZE = (load_manifest(name) for name in ("gemm_fp8", "gemm_grouped", "quantize_fp8"))
LAYOUTS = GROUPED.problem["layout"].choices


class Operand:
    """Return random values [..., rows, k] with their scales, and what they stand for in float64."""

    def __init__(self, rng, shape, block_rows, dtype="e4m3"):
        self.dtype, (*layers, rows, k) = dtype, shape
        self.values = self.real = rounded(rng.normal(0, 128 if dtype == "e4m3" else 1, shape), dtype)
        if dtype == "e4m3":
            self.scales = scales((*layers, cdiv(rows, block_rows), cdiv(k, 128)), rng).astype("f4")
            self.real = self.values * self.scales.repeat(block_rows, -2).repeat(128, -1)[..., :rows, :k]

    def on_device(self, scale_strides=None):
        values = to_device(self.values, self.dtype)
        return (values, to_device(self.scales, "f32", scale_strides)) if self.dtype == "e4m3" else values


def within_bounds(got, a, b, dtype="e4m3"):
    tolerance, scope = GROUPED.tolerance["d"], {"dtype": dtype, "k": a.shape[1]}
    want, scale = a @ b.T, np.sqrt(a**2 @ (b**2).T)
    return bool(np.all(abs(got - want) <= tolerance.relative(scope) * abs(want) + tolerance.of_scale(scope) * scale))


def test_the_bound_fails_errors_that_a_global_measure_passes():
    rng = np.random.default_rng(0)
    a, b = Operand(rng, (4096, 256), 1).real, Operand(rng, (128, 256), 128).real
    want = a @ b.T
    assert DENSE.tolerance["d"].of_scale({}) == GROUPED.tolerance["d"].of_scale({"dtype": "e4m3"})
    assert within_bounds(rounded(want, "bf16"), a, b)
    typical = np.argsort(abs(want).sum(1))[len(want) // 2]
    for wrong in (want * 1.02, np.where(np.arange(len(want))[:, None] == typical, 0, want)):
        assert not within_bounds(rounded(wrong, "bf16"), a, b)
        assert 1 - 2 * (wrong * want).sum() / (wrong**2 + want**2).sum() < 0.001  # DeepGEMM's test
    assert not within_bounds(a[:, 128:] @ b[:, 128:].T, a, b)


PLANTED = pytest.mark.parametrize(
    ("old", "new"),
    [
        ("gemm::run(", "k -= 128, gemm::run("),
        ("gemm::run(", "a_scales.column_stride = 0, gemm::run("),
        ("gemm::run(", "b_scales.row_stride = 0, gemm::run("),
        ("gemm::run(", "m -= 1, gemm::run("),
    ],
    ids=["dropped K tile", "wrong scale of A", "wrong scale of B", "one zeroed row"],
)


def planted(old, new):
    folder = copy_kernel(KERNELS / "gemm_fp8")
    edit(folder / "wgmma.cu", old, new)
    return load_manifest(folder)


@PLANTED
def test_each_planted_fault_still_compiles(old, new):
    manifest = planted(old, new)
    chosen = entry(manifest, dict.fromkeys("mnk", 128), "wgmma")
    assert build(manifest, chosen.candidate, chosen.problem, "sm90").resources.registers


@pytest.mark.gpu
@PLANTED
def test_the_tuner_rejects_a_slightly_wrong_fp8_gemm(old, new):
    assert verdict_on(planted(old, new), {"m": 100, "n": 256, "k": 7168}, "wgmma").cause == "wrong_value"


@pytest.mark.gpu
def test_the_tuner_rejects_a_2_percent_scale_error():
    folder = copy_kernel(KERNELS / "gemm_fp8")
    edit(folder / "reference.cu", "d[at] = sum,", "d[at] = 1.02f * sum,")
    assert verdict_on(load_manifest(folder), {"m": 16, "n": 256, "k": 7168}, "wgmma").cause == "wrong_value"


@pytest.mark.gpu
def test_the_reference_matches_float64():
    rng = np.random.default_rng(1)
    a, b = Operand(rng, (67, 400), 1), Operand(rng, (200, 400), 128)
    inputs = {"a": a.values, "a_scales": a.scales, "b": b.values, "b_scales": b.scales}
    values, scale = reference_on_device(DENSE, {"m": 67, "n": 200, "k": 400}, inputs)
    np.testing.assert_allclose(scale, np.sqrt(a.real**2 @ (b.real**2).T), rtol=1e-5)
    assert np.all(abs(values - a.real @ b.real.T) <= 2e-5 * scale)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", DENSE.variants)
def test_random_dense_configs_on_random_ragged_shapes(variant):
    rng = random.Random(variant)
    check_random_configs(DENSE, variant, [ragged_sizes(rng, 8, 16) for _ in range(8)], rng)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", GROUPED.variants)
def test_random_grouped_configs_on_random_ragged_shapes(variant, layout):
    rng = random.Random(variant + layout)
    problems = [
        ragged_sizes(rng, 8, 16) | {"layout": layout, "dtype": dtype, "groups": rng.randint(1, 9)}
        for dtype in ("e4m3", "bf16") * 2
    ]
    check_random_configs(GROUPED, variant, problems, rng, each=4)


@pytest.mark.gpu
@pytest.mark.parametrize("block_rows", [1, 128])
def test_random_quantiser_configs_on_random_ragged_shapes(block_rows):
    rng = random.Random(block_rows)
    problems = [{"block_rows": block_rows, "m": rng.randint(1, 400), "k": 8 * rng.randint(1, 90)} for _ in range(4)]
    check_random_configs(QUANTIZE, "registers", problems, rng)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 16), (1, 8, 16), (13, 2112, 2048), (301, 520, 1040)])
def test_dense_matches_float64_with_either_layout_of_scales(m, n, k):
    case_here(DENSE, {"m": m, "n": n, "k": k})
    rng = np.random.default_rng(m)
    a, b = Operand(rng, (m, k), 1), Operand(rng, (n, k), 128)
    for a_strides, b_strides in [((1, round_up(m, 4)), None), (None, (1, cdiv(n, 128)))]:
        assert within_bounds(to_host(ops.gemm_fp8(a.on_device(a_strides), b.on_device(b_strides))), a.real, b.real)


@pytest.mark.gpu
def test_quantised_operands_go_straight_into_the_gemm():
    case_here(DENSE, {"m": 1, "n": 8, "k": 16})
    rng = np.random.default_rng(2)
    x, w = rounded(rng.normal(size=(37, 400)), "bf16"), rounded(rng.normal(size=(136, 400)), "bf16")
    x[5] = 0
    a, b = ops.quantize_fp8(to_device(x, "bf16")), ops.quantize_fp8(to_device(w, "bf16"), block_rows=128)
    assert a[1]._layout.strides == (1, 40)
    for (q, found), original, block_rows in ((a, x, 1), (b, w, 128)):
        want = quantize(original.astype("f4"), block_rows)
        assert np.array_equal(to_host(found), want["scales"])
        assert np.array_equal(to_host(q), rounded(want["q"], "e4m3"))
    assert np.linalg.norm(to_host(ops.gemm_fp8(a, b)) - x @ w.T) < 0.05 * np.linalg.norm(x @ w.T)


def fenced(shape):
    """Return an output of sevens, and the larger array of which it is the middle."""
    whole = to_device(np.full((3, *shape), 7), "bf16")
    layout = Layout(DTYPES["bf16"], shape, whole._layout.strides[1:])
    return DeviceArray(whole._context, layout, 0, whole._address + layout.nbytes), whole


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["e4m3", "bf16"])
@pytest.mark.parametrize("config", [{}, {"CLUSTER_M": 2}, {"variant": "wgmma_swapped"}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_empty_uneven_and_out_of_range_groups(layout, config, dtype):
    counts, n, k, rng = [0, 1, 300, 0, 17, 128], 264, 272, np.random.default_rng(3)
    problem = {"layout": layout, "dtype": dtype, "groups": 6, "m": 64, "n": n, "k": k}
    write_table(GROUPED, [entry(GROUPED, problem, gpu=case_here(GROUPED, problem).gpu, **config)])
    kernel, prefix = kernelctl.load("gemm_grouped", tables="tables"), "masked_" * (layout == "masked")
    starts = np.cumsum([0, *(round_up(count, 128 if layout == "contiguous" else 1) for count in counts)])
    rows = 300 if layout == "masked" else starts[-1] + 5
    a = Operand(rng, (6, rows, k) if layout == "masked" else (rows, k), 1, dtype)
    b = Operand(rng, (6, n, k), 128, dtype)
    spans = [(g, slice(c)) if layout == "masked" else slice(starts[g], starts[g] + c) for g, c in enumerate(counts)]
    row_groups = np.full(rows, -1)
    for group, span in enumerate(spans if layout == "contiguous" else []):
        row_groups[span] = group
    name, valid = {
        "contiguous": ("row_groups", row_groups),
        "masked": ("counts", counts),
        "offsets": ("offsets", starts),
    }[layout]
    tensors = {}
    for key, operand in ((f"{prefix}a", a), ("b", b)):
        there = operand.on_device()
        tensors |= {key: there[0], f"{key}_scales": there[1]} if dtype == "e4m3" else {key: there}

    def run(values):
        out, whole = fenced((*a.values.shape[:-1], n))
        kernel(layout=layout, m=64, **tensors, **{f"{prefix}d": out, name: to_device(values, "i32")})
        before, result, after = to_host(whole)
        assert np.all(before == 7)
        assert np.all(after == 7)
        return result

    result = run(valid)
    assert all(within_bounds(result[span], a.real[span], b.real[group], dtype) for group, span in enumerate(spans))
    if layout == "offsets":
        assert np.all(result[starts[-1] :] == 7)
    for _ in range(4):
        run(rng.choice([-(2**31), -5, 0, 3, 6, rows + 1, 10**6, 2**31 - 1], len(valid)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["e4m3", "bf16"])
@pytest.mark.parametrize("config", [{}, {"CLUSTER_M": 2}, {"TILE_M": 64}, {"variant": "wgmma_swapped"}], ids=str)
def test_contiguous_groups_may_start_on_any_row(config, dtype):
    rows, n, k, rng = 531, 264, 272, np.random.default_rng(7)
    problem = {"layout": "contiguous", "dtype": dtype, "groups": 5, "m": 107, "n": n, "k": k}
    write_table(GROUPED, [entry(GROUPED, problem, gpu=case_here(GROUPED, problem).gpu, **config)], "profiles/tables")
    a, b = Operand(rng, (rows, k), 1, dtype), Operand(rng, (5, n, k), 128, dtype)
    for row_groups in (np.repeat([-1, 0, 1, -1, 3, 4], [3, 100, 1, 155, 200, 72]), rng.integers(-1, 6, rows)):
        got = to_host(ops.gemm_grouped_contiguous(a.on_device(), b.on_device(), None, to_device(row_groups, "i32")))
        assert all(within_bounds(got[row_groups == g], a.real[row_groups == g], b.real[g], dtype) for g in range(5))


@pytest.mark.gpu
def test_a_captured_masked_gemm_follows_its_counts():
    case_here(GROUPED, {"groups": 3, "m": 16, "n": 128, "k": 256})
    rng = np.random.default_rng(4)
    a, b = Operand(rng, (3, 200, 256), 1), Operand(rng, (3, 128, 256), 128)
    operands, counts = (a.on_device(), b.on_device()), to_device([1, 1, 1], "i32")
    out = to_device(np.zeros((3, 200, 128)), "bf16")
    with counts._context.entered():
        stream = new_stream()
        graph = Graph(stream, lambda: ops.gemm_grouped_masked(*operands, out, counts, 16, stream=stream))
        host_arrays.upload(counts._address, counts._layout, np.array([200, 0, 131]))
        graph.launch(stream)
    result = to_host(out)
    assert within_bounds(result[0], a.real[0], b.real[0])
    assert within_bounds(result[2, :131], a.real[2, :131], b.real[2])
    assert not result[1].any()


def test_the_grouped_ops_reach_the_kernel_of_their_layout(fake):
    rng = np.random.default_rng(5)
    flat, stacked, b = (
        Operand(rng, *args).on_device() for args in [((256, 128), 1), ((2, 64, 128), 1), ((2, 8, 128), 128)]
    )
    assert ops.gemm_grouped_contiguous(flat, b, None, to_device(np.zeros(256), "i32")).shape == (256, 8)
    assert ops.gemm_grouped_offsets(flat, b, None, to_device([0, 3, 9], "i32")).shape == (256, 8)
    assert ops.gemm_grouped_masked(stacked, b, None, to_device([1, 2], "i32"), 2).shape == (2, 64, 8)
    assert len({launch.module.image for launch in fake.launches if "wgmma" in launch.name}) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"a_scales": (np.ones((4, 3)), "f32")},
            r"a_scales must have shape \[m, cdiv\(k, 128\)\] = \[4, 2\], not \[4, 3\]",
        ),
        ({"b_scales": (np.ones((136, 2)), "f32")}, r"b_scales must have shape .* = \[2, 2\], not \[136, 2\]"),
        ({"a_scales": (np.ones((4, 2)), "f16")}, "a_scales must be f32, not f16"),
        ({"b": (np.ones((136, 256)), "e5m2")}, "b must be e4m3, not e5m2"),
        ({"a": (np.ones((4, 256)), "e4m3", (264, 1))}, "rows must be a multiple of 16 bytes apart"),
    ],
)
def test_a_wrong_operand_is_refused_with_what_is_expected(fake, change, message):
    good = {"a": (np.ones((4, 256)), "e4m3"), "a_scales": (np.ones((4, 2)), "f32")}
    good |= {"b": (np.ones((136, 256)), "e4m3"), "b_scales": (np.ones((2, 2)), "f32")}
    a, a_scales, b, b_scales = (to_device(*each) for each in (good | change).values())
    with pytest.raises(kernelctl.InputError, match=message):
        ops.gemm_fp8((a, a_scales), (b, b_scales))
    assert not fake.launches


def test_a_misaligned_or_unpaired_operand_is_refused(fake):
    (a, a_scales), b = (Operand(np.random.default_rng(6), (8, 128), rows).on_device() for rows in (1, 128))
    with pytest.raises(kernelctl.InputError, match="a must be aligned to 16 bytes, but is aligned to 4"):
        ops.gemm_fp8((DeviceArray(a._context, a._layout, 0, a._address + 4), a_scales), b)
    with pytest.raises(kernelctl.InputError, match="a must be a pair of"):
        ops.gemm_fp8(a, b)


def test_a_target_with_no_fp8_variant_is_named(cli):
    problem = sizes(m=16, n=128, k=128)
    assert "on sm80: it needs sm90" in cli("lookup", "gemm_fp8", *problem, "--target", "a100", status=2).stderr
    assert (
        "builds for sm90" in cli("tune", "gemm_fp8", *problem, "--timing", "model", "--target", "a100", status=2).stderr
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_spread_of_rows_is_valid_and_uneven_only_when_tuning(layout):
    rng = random.Random(layout)
    for _ in range(100):
        problem = entry(
            GROUPED, {"layout": layout, "groups": rng.randint(1, 40), "m": rng.randint(1, 600), "n": 8, "k": 16}
        ).problem
        groups, m, rows = (problem[key] for key in ("groups", "m", "rows"))
        for benchmark in (True, False):
            [made] = grouping(layout, groups, m, rows, np.random.default_rng(1), benchmark, 0).values()
            counts = {"masked": made, "offsets": np.diff(made)}.get(layout)
            if layout == "contiguous":
                counts = np.bincount(made[made >= 0], minlength=groups)
                assert all(np.argmax(made == group) % 128 == 0 for group in range(groups))
            assert counts.min() >= 1
            assert counts.max() <= rows
            assert counts.sum() == groups * m or (
                layout == "contiguous" and not benchmark and counts.sum() > groups * m / 2
            )
            assert (counts.std() == 0) if benchmark else (counts.std() > 0 or groups < 4 or m < 8)


def test_the_draws_of_a_masked_problem_fit_and_average_its_rows():
    rng = random.Random(0)
    for _ in range(100):
        groups, m = rng.randint(2, 40), rng.randint(1, 600)
        rows = entry(GROUPED, {"layout": "masked", "groups": groups, "m": m, "n": 8, "k": 16}).problem["rows"]
        draws = [grouping("masked", groups, m, rows, np.random.default_rng(draw), False, draw) for draw in range(8)]
        counts = np.array([draw["counts"] for draw in draws])
        assert 1 <= counts.min() <= counts.max() <= rows
        assert counts.sum() == 8 * groups * m
        assert counts.sum(1).std() > 0 or m < 4
