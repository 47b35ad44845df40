"""An output may share no memory with another tensor of its call, except as the manifest's `may_alias` allows."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROW_SUMS, TRANSPOSE, to_device, to_host
from support.views import SCALE, DLPack, Interface, view

import kernelctl
from kernelctl import ops
from kernelctl.runtime.overlap import overlap, overlaps_itself
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.problem import Layout


@st.composite
def tensors(draw):
    dtype = DTYPES[draw(st.sampled_from(["u8", "f16", "f32"]))]
    axes = draw(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=1, max_size=3))
    return 256 + dtype.size * draw(st.integers(0, 20)), Layout(dtype, *zip(*axes, strict=True))


def bytes_of(address, layout):
    size = layout.dtype.size
    offsets = [int(np.dot(index, layout.strides)) for index in itertools.product(*map(range, layout.shape))]
    return [address + offset * size + byte for offset in offsets for byte in range(size)]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(tensors(), tensors())
def test_overlap_agrees_with_listing_every_byte(first, second):
    own = bytes_of(*first)
    assert overlap(*first, *second) == bool(set(own) & set(bytes_of(*second)))
    assert overlaps_itself(first[1]) == (len(set(own)) < len(own))


def test_the_halves_of_a_cache_of_many_gigabytes_are_told_apart():
    page = 16 * 8 * 128
    half = Layout(DTYPES["bf16"], (1 << 20, 16, 8, 128), (2 * page, 1024, 128, 1))
    assert not overlap(1 << 40, half, (1 << 40) + 2 * page, half)
    assert overlap(1 << 40, half, (1 << 40) + 2 * page - 2, half)
    assert not overlaps_itself(half)


@pytest.mark.parametrize("wrap", [Interface, DLPack])
@pytest.mark.parametrize("offset", [0, 15])
def test_an_output_on_its_input_is_refused_even_after_a_good_call_of_that_shape(fake, wrap, offset):
    transpose, buffer = kernelctl.load(TRANSPOSE), to_device(np.zeros(128))
    x = wrap(view(buffer, (4, 4), (4, 1)))
    transpose(x=x, y=wrap(view(buffer, (4, 4), (4, 1), 64 + offset)))
    for _ in range(2):
        with pytest.raises(kernelctl.InputError, match="the output y overlaps x"):
            transpose(x=x, y=wrap(view(buffer, (4, 4), (4, 1), offset)))
    assert len(fake.launches) == 1


def test_may_alias_allows_the_same_view_and_no_other(any_driver):
    scale, buffer, c = kernelctl.load(SCALE), to_device([1, 2, 3, 4, 5]), to_device([2])
    x = view(buffer, (4,), (1,))
    scale(x=x, c=c, y=x)
    with pytest.raises(kernelctl.InputError, match="only if both have the same address"):
        scale(x=x, c=c, y=view(buffer, (4,), (1,), 1))
    with pytest.raises(kernelctl.InputError, match="y overlaps c"):
        scale(x=x, c=view(buffer, (1,), (1,)), y=x)
    assert to_host(buffer).tolist() == [2, 4, 6, 8, 5]


def test_column_slices_of_one_buffer_are_separate_tensors(any_driver):
    values = np.random.default_rng(0).integers(-2, 3, (16, 48)).astype("f8")
    buffer = to_device(values, "bf16")
    a, b, d = (view(buffer, (16, 16), (48, 1), column) for column in (0, 16, 32))
    ops.gemm(a, b, out=d)
    assert np.array_equal(to_host(buffer)[:, 32:], values[:, :16] @ values[:, 16:32].T)
    with pytest.raises(kernelctl.InputError, match="d overlaps b"):
        ops.gemm(a, b, out=view(buffer, (16, 16), (48, 1), 24))


def test_an_epilogue_may_write_its_matrix_input_but_not_an_operand_or_its_other_output(fake):
    a, b, r = (to_device(np.ones((8, 8))) for _ in range(3))
    ops.gemm(a, b, epilogue="acc + r", r=r, out=r)
    with pytest.raises(kernelctl.InputError, match="d overlaps a"):
        ops.gemm(a, b, epilogue="acc + r", r=a, out=a)
    with pytest.raises(kernelctl.InputError, match=r"(d overlaps y1|y1 overlaps d)"):
        ops.gemm(a, b, epilogue="p = acc + r; q = acc", r=r, out=(r, r))
    assert len(fake.launches) == 1


def test_attention_appends_to_interleaved_caches_but_not_to_one_cache_twice(fake):
    pool, qkv = to_device(np.zeros((2, 2, 16, 1, 64)), "f16"), to_device(np.zeros((2, 6, 64)), "f16")
    k, v = (view(pool, (2, 16, 1, 64), (2048, 64, 64, 1), offset) for offset in (0, 1024))
    q, k_new, v_new = (view(qkv, (2, heads, 64), (384, 64, 1), at) for heads, at in ((4, 0), (1, 256), (1, 320)))
    rope = {"rope": "neox", "rope_table": to_device(np.zeros((16, 64))), "k_new": k_new, "v_new": v_new}
    assert ops.attention_decode(q, k, v, to_device([1, 1], "i32"), **rope).shape == (2, 4, 64)
    with pytest.raises(kernelctl.InputError, match=r"_append overlaps ._append"):
        ops.attention_decode(q, k, k, to_device([1, 1], "i32"), **rope)


def test_an_output_whose_rows_overlap_inside_a_padded_batch_is_refused(fake):
    a, out = to_device(np.ones((2, 8, 8))), view(to_device(np.zeros(400)), (2, 8, 8), (200, 4, 1))
    with pytest.raises(kernelctl.InputError, match="its elements overlap"):
        ops.gemm(a, a, out=out)


def test_a_workspace_that_holds_an_operand_is_refused(fake):
    buffer = to_device(np.zeros(1 << 15))
    with pytest.raises(kernelctl.InputError, match="the workspace overlaps x"):
        kernelctl.load(ROW_SUMS)(x=view(buffer, (3, 4), (4, 1), 64), weights=to_device(np.ones(4)), workspace=buffer)


def test_a_null_pointer_is_refused(fake):
    with pytest.raises(kernelctl.InputError, match="x has no memory"):
        kernelctl.load(TRANSPOSE)(x=Interface(to_device(np.ones((3, 4))), data=(0, False)))


def test_a_read_only_array_may_be_an_input_but_not_an_output(fake):
    def read_only(values):
        array = to_device(values)
        return Interface(array, data=(array._address, True))

    transpose, x, y = kernelctl.load(TRANSPOSE), read_only(np.ones((3, 4))), read_only(np.zeros((4, 3)))
    assert to_host(transpose(x=x)).all()
    with pytest.raises(kernelctl.InputError, match="the output y is read-only"):
        transpose(x=x, y=y)
    assert not to_host(y.array).any()
