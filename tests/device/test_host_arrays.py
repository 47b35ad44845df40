"""These tests cover the rounding of the float types that NumPy lacks."""

import numpy as np
import pytest

from kernelctl.device.host_arrays import decode, encode
from kernelctl.spec.dtypes import DTYPES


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
