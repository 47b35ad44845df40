"""Print what `build`, `build --check` and g++ -O2 cost as a table and a workload grow. It needs no GPU.

python tests/benchmarks/build_scale.py [ENTRIES...]

A workload has at most 10,000 rows, so ENTRIES does too.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelctl.compiler.backends.nvrtc import include_folders

KERNEL = Path(__file__).resolve().parents[1] / "kernels/transpose"
KERNELCTL = [sys.executable, "-m", "kernelctl"]


def cost(command, status=0):
    """Return the CPU time and the peak memory of a command and its children."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, code, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert os.waitstatus_to_exitcode(code) == status, log.read()[-2000:].decode()
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss >> 10} MiB"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        cost(
            [
                *KERNELCTL,
                "tune",
                KERNEL,
                *["-p", "m=1", "-p", "n=64", "--timing", "model", "--target", "sm90", "--tables", "tables"],
            ]
        )
        table = Path("tables/sm90/transpose.yaml")
        *head, row = table.read_text().splitlines(keepends=True)
        Path("kernels.cpp").write_text('#define KERNELCTL_IMPLEMENTATION\n#include "bundle/kernelctl.h"\n')
        build = [*KERNELCTL, "build", KERNEL, "--tables", "tables"]
        for count in map(int, sys.argv[1:] or [350, 3500]):
            sizes = range(1, count + 1)
            table.write_text("".join([*head, *(row.replace("m: 1,", f"m: {m},") for m in sizes)]))
            Path("workload.yaml").write_text("".join(f"- {{kernel: {KERNEL}, m: {m}, n: 64}}\n" for m in sizes))
            print(f"{count} entries and workload rows")
            print("  build:", cost([*build, "--out", "bundle"]))
            print("  build --check:", cost([*build, "--require-measured", "--workload", "workload.yaml"], status=1))
            print("  g++ -O2:", cost(["g++", "-std=c++17", "-O2", f"-I{include_folders()[0]}", "-c", "kernels.cpp"]))
