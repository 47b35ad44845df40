"""The fake driver runs these in place of the kernels, which the gpu tests hold to the same expectations."""

import ctypes
import math
import re
import struct
import threading

import numpy as np

from kernelctl.device.host_arrays import decode, encode
from kernelctl.spec.dtypes import DTYPES

TENSOR_MAP = "<QBBB5Q5Q5I"  # address, type, rank, swizzle and promotion, extents, strides, box
TYPES = list(DTYPES.values())
KERNELS = {}


class Trap(Exception):
    pass


def run(launch):
    for pattern, (formats, function) in KERNELS.items():
        if re.search(pattern, launch.name):
            values = [struct.unpack_from(form, arg) for form, arg in zip(formats, launch.args, strict=False)]
            function(launch, *(value[0] if len(value) == 1 else value for value in values))
            return


def kernel(pattern, formats):
    return lambda function: KERNELS.setdefault(pattern, (formats.split(), function))


def at(address, count, dtype="<f4"):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype) if size else np.empty(0, dtype)


def matrix(address, rows, columns, stride, dtype="<f4"):
    flat = at(address, (rows - 1) * stride + columns if rows and columns else 0, dtype)
    return np.lib.stride_tricks.as_strided(flat, (rows, columns), (stride * flat.itemsize, flat.itemsize))


def values(address, count, code):
    return decode(at(address, count, TYPES[code].storage), TYPES[code]).astype(
        "c16" if TYPES[code].is_complex else "f8"
    )


def bits(address, count, code):
    """Return the bits of each element, or of both its parts in turn if it is complex."""
    parts = 1 + TYPES[code].is_complex
    return at(address, count * parts, f"<u{TYPES[code].size // parts}")


def note(finding, faulty):
    if faulty.any():
        at(finding, 2, "<u8")[:] = faulty.sum(), ~np.uint64(faulty.argmax())


@kernel("^fill$", "Q Q i ? d d Q")
def fill(launch, data, count, code, normal, a, b, seed):
    rng = np.random.default_rng(seed)
    drawn = rng.normal(a, b, count) if normal else rng.uniform(a, b, count)
    drawn = drawn + 1j * rng.permutation(drawn) if TYPES[code].is_complex else drawn
    at(data, count, TYPES[code].storage)[:] = encode(drawn if TYPES[code].is_float else np.floor(drawn), TYPES[code])


@kernel("^poison$", "Q Q i Q i")
def poison(launch, data, count, code, expected, expected_code):
    target = bits(data, count, code)
    target[:] = np.iinfo(target.dtype).max
    if code == expected_code:
        target[bits(expected, count, code) == target] = 0


@kernel("^sum_squares$", "Q Q i Q d Q")
def sum_squares(launch, data, count, code, marks, large, totals):
    found = values(data, count, code)
    found = found[np.isfinite(found) & (at(marks, count, "u1") == 0 if marks else True)]
    sizes = abs(found).astype(float)
    below, above = sizes[sizes < large], sizes[sizes >= large]
    of_below = (below**2).sum(), below.size, below.max(initial=0)
    at(totals, 6, "<f8")[:] = *of_below, (above**2).sum(), above.size, (1 / above).max(initial=0)


@kernel("^compare$", "Q Q Q i ? Q i Q Q d d Q")
def compare(launch, data, before, count, code, poisoned, expected, wanted, marks, scale, relative, of_scale, findings):
    mark = at(marks, count, "u1") if marks else np.zeros(count)
    same = (bits(data, count, code) == bits(before, count, code)).reshape(count, 1 + TYPES[code].is_complex).all(1)
    with np.errstate(invalid="ignore"):
        got, want = values(data, count, code), values(expected, count, wanted)
        good = (got == want) | (abs(got - want) <= relative * abs(want) + of_scale * (at(scale, count) if scale else 1))
    good = good if TYPES[code].is_float else bits(data, count, code) == bits(expected, count, wanted)
    bad = (mark == 0) & ~np.where(np.isnan(want), np.isnan(got) & ~(poisoned & same), good)
    note(findings, bad & same & poisoned)
    note(findings + 16, (bad & ~(same & poisoned)) | ((mark == 2) & ~same))


@kernel("^differ$", "Q Q Q i Q")
def differ(launch, data, original, size, value, finding):
    note(finding, at(data, size, "u1") != (at(original, size, "u1") if original else value))


@kernel("transpose", "Q Q i i")
def transpose(launch, y, x, m, n):
    matrix(y, n, m, m)[:] = matrix(x, m, n, n).T


@kernel("planted", "Q Q i")
def planted(launch, y, x, n):
    faults = ["wrong", "unwritten", "before", "after", "input", "trap", "spin", "syntax", "registers", "none"]
    fault = faults[int(re.search(r"Fault(\d)E", launch.name)[1])]
    source, target, middle = at(x, n + 1), at(y - 4, n + 2), n // 2 + 1
    kept = target[middle : middle + 1].copy()
    target[1:-1] = 2 * source[:-1]
    if fault == "wrong":
        target[middle] = np.nextafter(target[middle], np.float32(1e9))
    elif fault == "unwritten":
        target[middle : middle + 1] = kept
    elif fault == "before":
        target[0] = 0
    elif fault == "after":
        target[-1:] = source[-1:]
    elif fault == "input":
        source[n // 2] = 0
    elif fault == "trap":
        raise Trap
    elif fault == "spin":
        threading.Event().wait()


@kernel("partial_sums", "iQqi Q Q Q")
def partial_sums(launch, x, parts, blocks_done, flag):
    (rows, data, stride, each), splits = x, launch.grid[1]
    weights = at(ctypes.addressof(launch.module.symbols["weights"]), each * splits)
    products = matrix(data, rows, each * splits, stride) * weights
    matrix(parts, splits, rows, rows)[:] = products.reshape(rows, splits, each).sum(2).T
    for counter in (blocks_done, flag):
        at(counter, 1, "<u4")[:] += math.prod(launch.grid)


@kernel("finish", "Q Q Q i i f Q Q ?")
def finish(launch, sums, parts, bias, m, splits, alpha, blocks_done, flag, resets):
    total = matrix(parts, splits, m, m).sum(0)
    total[0] += 0 if at(blocks_done, 1, "<u4") == at(flag, 1, "<u4") == launch.grid[0] * splits else 1000
    at(flag, 1, "<u4")[:] *= not resets
    at(sums, m)[:] = alpha * total + (at(bias, m) if bias else 0)


def stack(shape, address, *strides, dtype="<u2"):
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    flat = at(address, span, dtype)
    return np.lib.stride_tricks.as_strided(flat, shape, [stride * flat.itemsize for stride in strides])


def product(a, b, d, out=DTYPES["bf16"]):
    """Multiply as bf16, since the fake knows no macros. It sums in f64, as NumPy's order depends on the batch."""
    d[:] = encode(decode(a, DTYPES["bf16"]).astype("f8") @ decode(b, DTYPES["bf16"]).swapaxes(1, 2), out)


@kernel("^gemm_wgmma$", f"{TENSOR_MAP} " * 5 + "i i i i")
def gemm_wgmma(launch, a, b, d, a_tail, b_tail, batch, m, n, k):
    """Run a GEMM on tensor maps. An operand is transposed if its map's extents are, and a square one is not."""

    def operand(tensor_map, rows, columns):
        found = stack(tensor_map[6:3:-1], tensor_map[0], tensor_map[10] // 2, tensor_map[9] // 2, 1)
        found = found if found.shape[1:] == (rows, columns) else found.swapaxes(1, 2)
        assert found.shape == (batch, rows, columns)
        return found

    product(operand(a, m, k), operand(b, n, k), operand(d, m, n))


@kernel("^gemm_(mma|simt)$", "Qqqq Qqqq Qqqq i i i")
def gemm_by_pointers(launch, a, b, d, m, n, k):
    """Nor does it know the tile, without which the grid does not tell the batch. It computes the first member."""
    product(stack((1, m, k), *a), stack((1, n, k), *b), stack((1, m, n), *d))


@kernel("^gemm_reference$", "Qqqq Qqqq Q q q q")
def gemm_reference(launch, a, b, d, m, n, k):
    batch = launch.grid[0] // (math.ceil(m / 64) * math.ceil(n / 64))
    expected = stack((batch, m, n), d, m * n, n, 1, dtype="<f4")
    product(stack((batch, m, k), *a), stack((batch, n, k), *b), expected, DTYPES["f32"])


@kernel("accumulate", "Q Q i")
def accumulate(launch, total, order, spills):
    count = launch.block[0]
    at(total, 2 * count - 1, "<i4")[::2] += at(order, count, "<i4")
    at(total, 2, "<i4")[1] += spills
