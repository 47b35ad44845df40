"""These tests cover `ops.gemm_w8a8`: its arguments, its results and its defaults."""

import numpy as np
import pytest
from support import rounded, sizes, to_device, to_host
from support.w8a8 import Operand, within_bounds

import kernelctl
from kernelctl import ops

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")


@pytest.mark.parametrize(("per_token", "per_channel"), [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("zero_points", [False, True])
def test_int8_matches_float64_with_each_kind_of_scale(any_driver, per_token, per_channel, zero_points):
    rng = np.random.default_rng(0)
    a = Operand.random(rng, 37, 272, per_row=per_token, zero_points=zero_points)
    b, bias = Operand.random(rng, 136, 272, per_row=per_channel), rounded(rng.normal(size=136), "bf16")
    sums = b.values.sum(1).reshape((1, -1) if per_token else -1)  # vLLM keeps them as one row
    options = {"bias": to_device(bias, "bf16"), "b_sums": to_device(sums, "i32")}
    assert within_bounds(to_host(ops.gemm_w8a8(a.on_device(), b.on_device(), **options)), a, b, bias)


def test_scales_may_have_any_shape_and_stride_that_libraries_give_them(any_driver):
    rng = np.random.default_rng(1)
    a, b = Operand.random(rng, 8, 32, per_row=False), Operand.random(rng, 8, 32)
    values = to_device(a.values, "i8", (48, 1)), to_device(b.values, "i8", (64, 1))
    for single, (shape, strides) in zip(
        [(), (1,), (1, 1)], [((8,), (3,)), ((1, 8), None), ((8, 1), (2, 1))], strict=True
    ):
        scales = to_device(a.scales.reshape(single)), to_device(b.scales.reshape(shape), "f32", strides)
        assert within_bounds(to_host(ops.gemm_w8a8(*zip(values, scales, strict=True))), a, b)


def test_the_output_has_the_type_asked_for_or_that_of_out_or_the_bias(any_driver):
    rng = np.random.default_rng(2)
    a, b = Operand.random(rng, 5, 64), Operand.random(rng, 24, 64)
    out, bias = to_device(np.zeros((5, 24)), "f16", (32, 1)), to_device(np.zeros(24), "f16")
    for options in ({"out_dtype": "float16"}, {"out": out}, {"bias": bias}):
        d = ops.gemm_w8a8(a.on_device(), b.on_device(), **options)
        assert d.dtype == "float16"
        assert within_bounds(to_host(d), a, b, dtype="f16")
    assert ops.gemm_w8a8(a.on_device(), b.on_device()).dtype == "bfloat16"


@pytest.mark.parametrize("per_tensor", [False, True])
def test_no_tokens_launch_nothing(fake, per_tensor):
    a = ops.quantize_w8a8(to_device(np.zeros((0, 32)), "bf16"), "int8", per_tensor=per_tensor)
    assert ops.gemm_w8a8(a, Operand.random(np.random.default_rng(3), 8, 32).on_device()).shape == (0, 8)
    assert not fake.launches


def ones(shape, dtype):
    return np.ones(shape), dtype


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a_scales": ones((3, 1), "f32")}, r"a_scales must have shape .* = \[4, 1\], not \[3, 1\]"),
        ({"b_scales": ones((8, 2), "f32")}, r"b's scales must be one value or one for each row, .* shape \[8, 2\]"),
        ({"b_scales": ones((8, 1), "bf16")}, "b_scales must be f32, not bf16"),
        ({"b": ones((8, 32), "e4m3")}, "b must be i8, not e4m3"),
        ({"a": ones((4, 32), "bf16")}, "a must be i8 or e4m3, not bf16"),
        ({"a": ones((4, 24), "i8"), "b": ones((8, 24), "i8")}, "K must be a positive multiple of 16"),
        ({"a": ones((4, 2**17), "i8"), "b": ones((8, 2**17), "i8")}, "int8 sums could overflow"),
        ({"bias": ones(8, "f32")}, "bias must be bf16 or f16, not f32"),
        ({"a_zeros": ones((4, 1), "i32")}, "pass b_sums"),
        ({"b_zeros": ones((8, 1), "i32")}, "weights cannot have zero points"),
        ({"a_zeros": ones(1, "i32"), "b_sums": ones(8, "i32")}, r"a_zeros must have shape .* = \[4, 1\]"),
        (
            {
                "a": ones((4, 32), "e4m3"),
                "b": ones((8, 32), "e4m3"),
                "a_zeros": ones(4, "i32"),
                "b_sums": ones(8, "i32"),
            },
            "only int8 has zero points",
        ),
    ],
)
def test_a_wrong_operand_is_refused_with_what_is_expected(fake, change, message):
    good = {"a": ones((4, 32), "i8"), "a_scales": ones(4, "f32"), "b": ones((8, 32), "i8"), "b_scales": ones(8, "f32")}
    tensors = {name: to_device(*each) for name, each in (good | change).items()}
    a, b = ([tensors.pop(x + part) for part in ("", "_scales", "_zeros") if x + part in tensors] for x in "ab")
    with pytest.raises(kernelctl.InputError, match=message):
        ops.gemm_w8a8(a, b, **tensors)
    assert not fake.launches


def test_an_unpaired_operand_another_output_type_or_a_gated_epilogue_is_refused(fake):
    a = Operand.random(np.random.default_rng(4), 8, 32).on_device()
    with pytest.raises(kernelctl.InputError, match=r"a must be \(values, scales\)"):
        ops.gemm_w8a8(a[0], a)
    with pytest.raises(kernelctl.InputError, match="out_dtype must be bf16 or f16, not float32"):
        ops.gemm_w8a8(a, a, out_dtype="float32")
    with pytest.raises(kernelctl.InputError, match="not for gemm_w8a8"):
        ops.gemm_w8a8(a, a, epilogue="silu(gate) * up")


@pytest.mark.parametrize(("m", "variant"), [(1, "mma_few_rows"), (16, "mma_few_rows"), (4096, "mma")])
def test_a_gpu_with_no_table_gets_a_tile_that_suits_m(cli, m, variant):
    assert (
        cli("lookup", "gemm_w8a8", *sizes(m=m, n=4096, k=4096), "--target", "a100", "--json").json["variant"] == variant
    )


def test_fp8_on_a_gpu_without_it_is_refused_by_name(cli):
    problem = sizes(m=16, n=128, k=128, q_dtype="e4m3")
    assert "e4m3 needs sm89" in cli("lookup", "gemm_w8a8", *problem, "--target", "a100", status=2).stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 16), (13, 2112, 2064), (301, 520, 4112)])
def test_fp8_matches_float64(m, n, k):
    rng = np.random.default_rng(m)
    a, b, bias = (
        Operand.random(rng, m, k, "e4m3"),
        Operand.random(rng, n, k, "e4m3"),
        rounded(rng.normal(size=n), "bf16"),
    )
    assert within_bounds(to_host(ops.gemm_w8a8(a.on_device(), b.on_device(), bias=to_device(bias, "bf16"))), a, b, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["i8", "e4m3"])
def test_an_epilogue_sees_the_scaled_sum_and_the_bias_once(dtype):
    rng = np.random.default_rng(5)
    a, b = Operand.random(rng, 20, 256, dtype), Operand.random(rng, 72, 256, dtype)
    bias, residual = (rounded(rng.normal(size=shape), "bf16") for shape in [72, (20, 72)])
    for text in ("acc + r", "acc + bias + r"):
        r = to_device(residual, "bf16")
        ops.gemm_w8a8(a.on_device(), b.on_device(), bias=to_device(bias, "bf16"), epilogue=text, r=r, out=r)
        assert within_bounds(to_host(r), a, b, bias + residual)
