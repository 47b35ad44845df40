"""These tests round NumPy matrices and stacked experts to nearest. tests/pytorch has the same for torch's."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import rounded
from support.checkpoints import floats, matrices_of, matrix_of, random_mxfp4
from support.properties import examples

from kernelctl import InputError, ops


@examples(40)
@given(
    st.integers(1, 140),
    st.integers(1, 400),
    st.sampled_from([4, 8]),
    st.sampled_from([-1, 32, 64, 96, 128, 256, 1024]),
    st.booleans(),
    st.sampled_from(["bf16", "f16"]),
)
def test_no_weight_moves_by_more_than_half_a_step_of_its_own_group(n, k, bits, group, symmetric, dtype):
    rng, groups = np.random.default_rng(n), np.arange(k) // (k if group == -1 else group)
    matrix = (rng.normal(0.3, 1, (n, k)) * 2.0 ** rng.integers(-2, 6, (n, groups[-1] + 1))[:, groups]).astype("f4")
    weight = ops.quantize_weight(matrix, bits, group, symmetric=symmetric, dtype=dtype)
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    low, high = np.minimum.reduceat(matrix, starts, 1).clip(max=0), np.maximum.reduceat(matrix, starts, 1).clip(min=0)
    step = np.maximum(-low, high) / (2 ** (bits - 1) - 1) if symmetric else (high - low) / (2**bits - 1)
    # A scale that is rounded down leaves the ends of the range out by the same share.
    short = np.maximum(step - rounded(step, dtype), 0) * 2**bits
    assert np.all(abs(matrix_of(weight) - matrix) <= (rounded(step, dtype) * 0.5001 + short)[:, groups])
    assert (weight.shape, weight.problem["zeros"], weight.order) == ((n, k), not symmetric, None)


def test_a_row_worked_by_hand():
    matrix = np.array([[1.75, -0.6, 0.13, -1.75], [0, 0, 0, 0]], ml_dtypes.bfloat16)
    weight = ops.quantize_weight(matrix, bias=np.array([1.0, 2.0]))
    assert matrix_of(weight).tolist() == [[1.75, -0.5, 0.25, -1.75], [0] * 4]
    assert (weight.problem["dtype"], floats(weight.bias, "bf16").tolist()) == ("bf16", [1, 2])


def test_a_gated_matrix_of_several_passes_has_each_gate_before_its_up():
    matrix = np.random.default_rng(0).normal(size=(300, 4096)).astype("f2")
    plain, gated = (ops.quantize_weight(matrix, gated=gated) for gated in (False, True))
    assert np.array_equal(matrix_of(gated).reshape(150, 2, -1).swapaxes(0, 1).reshape(300, -1), matrix_of(plain))
    assert gated.problem == plain.problem | {"gated": 1}


@pytest.mark.parametrize("gate_order", ["gate_first", "up_first", "interleaved", "none"])
def test_experts_in_any_order_pack_as_their_matrices_do(gate_order):
    rng, rows = np.random.default_rng(1), np.arange(96 if gate_order == "none" else 192)
    first = {"up_first": np.roll(rows, 96), "interleaved": rows.reshape(-1, 2).T.ravel()}.get(gate_order, rows)
    w1, w2, bias = (rng.normal(size=s).astype("f2") for s in [(3, len(rows), 160), (3, 160, 96), (3, len(rows))])
    for bits, group, symmetric in [(8, -1, True), (4, 32, False)]:
        experts = ops.Experts(w1, w2, w1_bias=bias, gate_order=gate_order)
        got = matrices_of(ops.pack_experts(experts, bits, group, symmetric=symmetric), 160)
        for found, given_as in ((got[0], w1[:, first]), (got[2], w2)):
            alone = [matrix_of(ops.quantize_weight(each, bits, group, symmetric=symmetric)) for each in given_as]
            assert np.array_equal(found, alone)
        assert np.array_equal(got[1], bias[:, first])
    (blocks1, scales1, w1), (blocks2, scales2, w2) = random_mxfp4(rng, *w1.shape), random_mxfp4(rng, *w2.shape)
    got = matrices_of(ops.pack_experts(ops.Experts(blocks1, blocks2, scales1, scales2, gate_order=gate_order)), 160)
    assert np.array_equal(got[0], w1[:, first])
    assert np.array_equal(got[2], w2)


def test_bad_arguments_are_refused():
    matrix, w1, w2 = np.ones((6, 64), "f2"), np.ones((2, 64, 32), "f2"), np.ones((2, 32, 32), "f2")
    for call, message in [
        (lambda: ops.quantize_weight(matrix, 3), "bits must be 4 or 8, not 3"),
        (lambda: ops.quantize_weight(matrix, 4, 16), "group must be a multiple of 32"),
        (lambda: ops.quantize_weight(matrix.tolist()), "matrix must be floats .* not a list"),
        (lambda: ops.quantize_weight(matrix.astype("i1")), r"not int8 \[6, 64\]"),
        (lambda: ops.quantize_weight(matrix[:0]), r"not float16 \[0, 64\]"),
        (lambda: ops.quantize_weight(matrix.astype("f4")), "unknown dtype 'float32'"),
        (lambda: ops.quantize_weight(matrix * np.nan), "not finite"),
        (lambda: ops.quantize_weight(matrix.astype("f4") * 1e7, dtype="f16"), "too large for f16"),
        (lambda: ops.quantize_weight(matrix, bias=matrix[0]), r"bias must be floats \[6\]"),
        (lambda: ops.pack_experts(w1, 4), "must be an ops.Experts"),
        (lambda: ops.pack_experts(ops.Experts(w1, w2)), "bits must be 4 or 8, not None"),
        (lambda: ops.pack_experts(ops.Experts(w1, w1), 4), r"w1 must have E, N and K of \(2, 64, 64\)"),
        (lambda: ops.pack_experts(ops.Experts(w1, w2, gate_order="up"), 4), "unknown gate_order"),
        (lambda: ops.pack_experts(ops.Experts(w1, w2, w1, w2)), "must be MXFP4"),
        (lambda: ops.pack_experts(ops.Experts(w1, w2, w1, w2), 4), "quantised already"),
        (lambda: ops.pack_experts(ops.pack_experts(ops.Experts(w1, w2), 4), 4), "not packed yet"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
