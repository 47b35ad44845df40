"""These fake kernels stand in for those in tests/features/kernels."""

import struct

import numpy as np
from fake_kernels import at, kernel


@kernel("^echo$", "Q b B h H e H ? Q 3I 2f b15x4i2e12x2d")
def echo(launch, y, a, b, c, d, e, f, g, h, i, j, params):
    (brain,) = struct.unpack("f", struct.pack("I", f << 16))
    at(y, 22, "<f8")[:] = [a, b, c, d, e, brain, g, h, *i, *j, *params]


@kernel(r"7squaresI\d(float|double)2E", "Q Q Q Q i i")
def squares(launch, y, positive, x, mask, n, fault):
    dtype = "<c8" if "float2" in launch.name else "<c16"
    z = at(x, n, dtype)
    result = np.where(at(mask, n, "?"), z * z, z)
    result[-1] = result[-1].conjugate() if fault == 1 else result[-1]
    at(positive, n - (fault == 2), "?")[:] = z.real[: n - (fault == 2)] > 0
    at(y, n - (fault == 3), dtype)[:] = result[: n - (fault == 3)]


@kernel("10block_sumsI", "Q Q i ?")
def block_sums(launch, sums, x, n, skips_last):
    assert launch.shared == 60000 + 4 * launch.block[0] + 16
    count = launch.grid[0] - skips_last
    at(sums, count)[:] = np.add.reduceat(at(x, n).astype("f8"), range(0, n, launch.block[0]))[:count]


@kernel("^center$", "Q Q Q i")
def center(launch, y, x, sums, n):
    assert launch.cooperative
    at(sums, launch.grid[0], "<f8")[:] = 0
    at(y, n)[:] = at(x, n) - at(x, n).mean(dtype="f8")
