"""These tests cover `ops.quantize_w8a8`."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import rounded, to_device, to_host
from support.gpu_checks import check_random_configs
from support.w8a8 import QUANTIZE

import kernelctl
from kernelctl import ops
from kernelctl.kernels.quantize_w8a8.reference import quantize

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=12), st.booleans())
def test_the_reference_is_within_half_a_step_and_keeps_zero_exact(row, zero_points):
    x = np.array([[0, *row]], "f4")
    found = quantize(x, "i8", 1, zero_points)
    zero = found.get("zeros", 0)
    error = (found["q"].astype("f8") - zero) * found["scales"] - x
    assert error[0, 0] == 0
    assert np.all(abs(error) <= 0.5001 * found["scales"])
    assert -128 <= zero <= 127


@pytest.mark.parametrize(("per_tensor", "symmetric"), list(itertools.product([False, True], repeat=2)))
def test_fitted_scales_span_the_codes_and_go_straight_into_the_gemm(any_driver, per_tensor, symmetric):
    rng = np.random.default_rng(0)
    x, w = rounded(rng.normal(0.5, 1, (37, 400)), "bf16"), rounded(rng.normal(size=(136, 400)), "bf16")
    a = ops.quantize_w8a8(to_device(x, "bf16", (408, 1)), "int8", per_tensor=per_tensor, symmetric=symmetric)
    b = ops.quantize_w8a8(to_device(w, "bf16"), "int8")
    assert [each.shape for each in a[1:]] == [(1 if per_tensor else 37, 1)] * (1 if symmetric else 2)
    q, axis = to_host(a[0]).astype(int), None if per_tensor else 1
    assert np.all(abs(q).max(axis) == 127 if symmetric else np.ptp(q, axis) >= 254)
    d = ops.gemm_w8a8(a, b, b_sums=to_device(to_host(b[0]).sum(1), "i32"))
    assert np.linalg.norm(to_host(d) - x @ w.T) < 0.015 * np.linalg.norm(x @ w.T)


def test_a_given_scale_and_zero_point_are_used_and_returned(any_driver):
    x = to_device([[0, 0.25, 0.75, -0.75, 1, 100, -100, 1e30]] * 2, "bf16")
    scale, zero_point, out = to_device(0.5), to_device([3], "i32"), to_device(np.zeros((2, 8)), "i8")
    assert ops.quantize_w8a8(x, "int8", scale=scale, zero_point=zero_point, out=out) == (out, scale, zero_point)
    assert to_host(out).tolist() == [[3, 3, 5, 1, 5, 127, -128, 127]] * 2
    q, _ = ops.quantize_w8a8(x, "int8", scale=to_device([0.25, 1]))
    assert to_host(q).tolist() == [[0, 1, 3, -3, 4, 127, -128, 127], [0, 0, 1, -1, 1, 100, -100, 127]]


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("int4", {}, "dtype must be i8 or e4m3, not int4"),
        ("fp8", {"symmetric": False}, "only int8 has zero points"),
        ("int8", {"zero_point": 1}, "a zero_point needs a scale"),
        ("int8", {"scale": 1, "symmetric": False}, "needs a zero_point too"),
        ("int8", {"scale": 4, "per_tensor": True}, "per_tensor needs a scale of one element"),
        ("int8", {"scale": 3}, r"scale must have shape .* = \[4, 1\], not \[3, 1\]"),
        ("int8", {"out": 4}, "out must be 2 tensors"),
    ],
)
def test_options_that_do_not_fit_together_are_refused(fake, dtype, options, message):
    options = {name: value if isinstance(value, bool) else to_device(np.ones(value)) for name, value in options.items()}
    with pytest.raises(kernelctl.InputError, match=message):
        ops.quantize_w8a8(to_device(np.ones((4, 16)), "bf16"), dtype, **options)
    assert not fake.launches


@pytest.mark.gpu
@pytest.mark.parametrize(("q_dtype", "dtype"), [("i8", "bf16"), ("e4m3", "f16"), ("i8", "f32")])
def test_every_mode_matches_the_reference_bit_for_bit(q_dtype, dtype):
    rng, problems = random.Random(dtype), []
    for per_row, is_given, zero_points in itertools.product((0, 1), (0, 1), range(1 + (q_dtype == "i8"))):
        mode = {"q_dtype": q_dtype, "dtype": dtype, "per_row": per_row, "given": is_given, "zero_points": zero_points}
        problems += [mode | {"m": rng.randint(500, 700), "k": 8 * rng.randint(1, 90)}, mode | {"m": 3, "k": 33000}]
    check_random_configs(QUANTIZE, "rows", problems, rng)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int8", "e4m3"])
def test_a_row_of_zeros_gives_zeros_and_a_nan_or_infinity_spoils_only_its_own_row(dtype):
    x = np.ones((5, 64))
    x[1], x[2, 7], x[3, 63], x[4] = 0, np.nan, -np.inf, 2.0**-40
    a, b = (ops.quantize_w8a8(to_device(each, "bf16"), dtype) for each in (x, np.ones((8, 64))))
    d = to_host(ops.gemm_w8a8(a, b))
    assert d[[0, 1, 4], 0].tolist() == [64, 0, 2.0**-34]
    assert not np.isfinite(d[2:4]).any()
