"""These fake kernels serve the tests of streams and buffers."""

import ctypes

from fake_kernels import at, kernel


@kernel("^scale_by_constant$", "Q Q i")
def scale_by_constant(launch, y, x, n):
    at(y, n)[:] = at(x, n) * at(ctypes.addressof(launch.module.symbols["factor"]), 1)
