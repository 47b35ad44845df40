"""This script draws the `untuned` suite: random problems of four kernels, none of which is in a shipped table.

python tests/benchmarks/draw_untuned.py SEED [KERNEL...] > profiles/workloads/untuned.yaml

A published score must come from a seed that was first used for that run, so that no work was fitted to its problems.
"""

import random
import sys

from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.tree import cdiv
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case, read_problem
from kernelctl.spec.tables.folders import find_tables, table_folders
from kernelctl.spec.target import find_target

COUNT = 40  # of each kernel
PAGE = 64
MAX_US, MAX_BYTES = 3000, 8 << 30
# The time is estimated from an H100's bandwidth and from the best rates that the peers reach on it, each per µs.
BYTES_PER_US = 3.13e6
FLOPS_PER_US = {"gemm": 834e6, "gemm_fp8": 1464e6, "gemm_quant": 834e6, "attention_decode": 834e6}


def log_uniform(rng, least, most):
    return int(least * ((most + 1) / least) ** rng.random())


def draw_gemm(rng):
    n, k = (128 * log_uniform(rng, 1024 // 128, 32768 // 128) for _ in range(2))
    return {"m": log_uniform(rng, 1, 8192), "n": n, "k": k}


def draw_attention(rng):
    """Return a problem with uneven lengths, which the inputs have if `max_pages` is more than the mean needs."""
    batch, length = log_uniform(rng, 1, 256), log_uniform(rng, 128, 32768)
    kv_heads, group = 1 + int(16 * rng.random()), 1 + int(8 * rng.random())
    # Each request wastes less than one page, so no page need be used twice.
    pages = {"max_pages": 4 * cdiv(length, PAGE), "pages": batch * (length + PAGE - 1) // PAGE}
    return {"batch": batch, "length": length, "heads": group * kv_heads, "kv_heads": kv_heads, **pages}


def is_too_large(case):
    flops, nbytes = case.work()
    us = max(flops / FLOPS_PER_US[case.manifest.name], nbytes / BYTES_PER_US)
    return us > MAX_US or sum(layout.nbytes for layout in case.layouts.values()) > MAX_BYTES


def draw(seed, *kernels):
    """Yield the workload's lines for these kernels, or for all four."""
    yield f"# Random problems that are in no table, from `draw_untuned.py {' '.join([seed, *kernels])}`."
    for kernel in kernels or FLOPS_PER_US:
        rng, drawn, manifest = random.Random(f"{seed} {kernel}"), [], load_manifest(kernel)
        entries = [entry for table in find_tables(manifest, table_folders()) for entry in table.entries]
        while len(drawn) < COUNT:
            values = draw_attention(rng) if kernel == "attention_decode" else draw_gemm(rng)
            case = Case.nominal(manifest, read_problem(manifest, DocValue(values, kernel)), find_target("sm90").card)
            sizes = {name: size for name, size in values.items() if "pages" not in name}
            is_tuned = any(all(entry.serves(*size) for size in sizes.items()) for entry in entries)
            if not (values in drawn or is_too_large(case) or is_tuned):
                drawn.append(values)
                yield f"- {{kernel: {kernel}, {', '.join(f'{name}: {value}' for name, value in values.items())}}}"


if __name__ == "__main__":
    print(*draw(*sys.argv[1:]), sep="\n")
