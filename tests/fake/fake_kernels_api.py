"""These are the fakes of the kernels in support/defined.py. A template's arguments are read off its symbol."""

import re
import threading

import numpy as np
from fake_kernels import Trap, at, kernel, matrix

from kernelctl.device.host_arrays import decode, encode
from kernelctl.spec.dtypes import DTYPES


@kernel("rms_norm", "Q Q Q i")
def rms_norm(launch, y, x, w, n):
    bf16, m = DTYPES["bf16"], launch.grid[0]
    rows = decode(matrix(x, m, n, n, "<u2"), bf16)
    scale = 1 / np.sqrt((rows**2).mean(1, keepdims=True) + 1e-6)
    matrix(y, m, n, n, "<u2")[:] = encode(rows * scale * decode(at(w, n, "<u2"), bf16), bf16)


@kernel("times", "Q Q f i")
def times(launch, y, x, alpha, n):
    mode = int(re.search(r"ILi(\d+)E", launch.name)[1])
    count = min(n, launch.grid[0] * launch.block[0])
    at(y, count)[:] = np.float32(alpha) * at(x, count) + (mode == 1) * (np.arange(count) % 64 == 5)
    if mode == 2:
        raise Trap
    if mode == 3:
        threading.Event().wait()
    if mode == 4:
        at(y, n + 1)[n] = 0


@kernel("take_rows", "Q Q Q i")
def take_rows(launch, y, table, ids, n):
    for row, index in enumerate(at(ids, launch.grid[0], "<i8")):
        matrix(y, launch.grid[0], n, n)[row] = at(table + 4 * n * int(index), n)
