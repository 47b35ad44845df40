"""These tests cover copies to and from NumPy, and the rounding of the float types that it lacks."""

import numpy as np
import pytest

from kernelctl.device import memory
from kernelctl.device.context import context_for
from kernelctl.device.host_arrays import decode, download, encode, upload
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.problem import Layout


@pytest.mark.parametrize("name", ["bf16", "e4m3", "e5m2"])
def test_every_finite_value_comes_back_and_a_tie_goes_to_the_even_code(name):
    dtype = DTYPES[name]
    codes = np.arange(256**dtype.size // 2).astype(dtype.storage)
    codes = codes[np.isfinite(decode(codes, dtype))]
    values = decode(codes, dtype).astype("f8")
    assert np.array_equal(encode(values, dtype), codes)
    assert np.array_equal(encode((values[1:] + values[:-1]) / 2, dtype), codes[:-1] + codes[:-1] % 2)


@pytest.mark.parametrize(("name", "largest"), [("e4m3", 448), ("e5m2", 57344)])
@pytest.mark.parametrize("source", ["f2", "f4", "f8"])
def test_fp8_saturates_and_keeps_nan(name, largest, source):
    rounded = decode(encode(np.array([65000, np.inf, -np.inf, np.nan], source), DTYPES[name]), DTYPES[name])
    assert np.array_equal(rounded, [largest, largest, -largest, np.nan], equal_nan=True)


@pytest.mark.parametrize("strides", [(4, 1), (6, 1), (1, 3)])
@pytest.mark.parametrize(("name", "source"), [("u8", "u1"), ("e4m3", "u1"), ("i32", "i8"), ("f32", "f4")])
def test_an_upload_keeps_the_values_whatever_their_type_and_order(fake, name, source, strides):
    layout, values = Layout(DTYPES[name], (3, 4), strides), np.arange(12, dtype=source).reshape(4, 3).T
    with context_for().entered():
        upload(address := memory.allocate(layout.nbytes), layout, values)
        assert np.array_equal(download(address, layout), values)
