"""This benchmark gives the host time that lookup takes to choose a config for a new shape of `gemm`. It needs no GPU.

python tests/benchmarks/selector_time.py [TABLES]

The time includes the chosen config's plan. For C++, it builds a bundle and links the tests' fake driver.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import H100
from support.cpp import compile_cpp, fake_libcuda, implementation

from kernelctl.runtime.loading import open_store
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.folders import SHIPPED

MAIN = r"""
#include <chrono>
#include <iostream>
#include "kernelctl.h"
void fake_use_card(const char*, int, int, int, int, unsigned long long);
int main() {
    fake_use_card("NVIDIA H100 80GB HBM3", 9, 0, 132, 232448, 1);
    for (kernelctl::gemm_args args; std::cin >> args.m >> args.n >> args.k;) {
        kernelctl::Selection chosen;
        const auto start = std::chrono::steady_clock::now();
        if (!kernelctl::gemm_select(args, chosen).ok()) return 1;
        const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
        std::cout << took.count() << " " << chosen.variant << " " << chosen.config << "\n";
    }
}
"""


def summary(times):
    return f"median {statistics.median(times):.1f} µs, 90th percentile {statistics.quantiles(times, n=10)[-1]:.1f} µs"


if __name__ == "__main__":
    tables, rng = Path(sys.argv[1] if sys.argv[1:] else SHIPPED).resolve(), random.Random(0)
    shapes = [[int(2 ** rng.uniform(0, 13)), *(128 * int(2 ** rng.uniform(3, 8)) for _ in "nk")] for _ in range(2000)]
    store, times, chosen = open_store("gemm", [tables], None), [], []
    for m, n, k in shapes:
        case = Case.nominal(store.manifest, {"batch": 1, "m": m, "n": n, "k": k, "dtype": "bf16", "layout": "nt"}, H100)
        started = time.thread_time()
        chosen.append(str(next(store.lookup.selections(case, H100, None)).candidate))
        times.append((time.thread_time() - started) * 1e6)
    print(f"Python: {summary(times)}; the first took {times[0] / 1e3:.0f} ms", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        subprocess.run(
            [sys.executable, "-m", "kernelctl", "build", "gemm", "--tables", tables, "--out", "bundle"], check=True
        )
        Path("main.cpp").write_text(MAIN)
        compile_cpp("-O2", implementation(), *fake_libcuda(), "main.cpp", "-o", "main")
        text = "\n".join(" ".join(map(str, shape)) for shape in shapes)
        lines = subprocess.run("./main", input=text, capture_output=True, text=True, check=True).stdout.splitlines()
    agree = sum(line.partition(" ")[2] == config for line, config in zip(lines, chosen, strict=True))
    print(f"C++: {summary([float(line.split()[0]) for line in lines])}; {agree} of {len(lines)} choices are Python's")
