"""This benchmark gives the CPU time of each command that reads tables, with the shipped `gemm` table and ten times it.

The larger table repeats each entry at nine other K, with the same configs, so nothing more is compiled. It needs no
GPU: calls and `bench` run on the tests' fake driver. Run it twice, as the first run fills the cubin cache.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import make_plan
from kernelctl.spec.tables.folders import SHIPPED, table_path
from kernelctl.spec.tables.table import load_table
from kernelctl.spec.tables.writer import TableWriter

TESTS = Path(__file__).parents[1]
PROBLEM = "-p m=24 -p n=4096 -p k=4096"
SMALL = "-p m=8 -p n=64 -p k=64"
CALL = "import kernelctl; kernelctl.load('gemm').explain(m=24, n=4096, k=4096)"
COMMANDS = {
    "load and first lookup in Python": ["-c", CALL],
    **{
        line.split(" -p")[0].split(" --out")[0]: ["-m", "kernelctl", *line.split()]
        for line in [
            f"lookup gemm {PROBLEM}",
            f"candidates gemm {PROBLEM} --fast --gpu h100-80gb-hbm3-132sm",
            f"bench gemm {SMALL} --no-peers",
            "doctor",
            "build gemm --check",
            "build gemm --out bundle",
            "lookup gemm --bundle bundle " + PROBLEM,
            "tune gemm --stale --timing model --gpu h100-80gb-hbm3-132sm",
            f"tune gemm {SMALL} --variant simt --timing model --gpu h100-80gb-hbm3-132sm",
        ]
    },
}


def write_table(folder, times):
    manifest = load_manifest("gemm")
    table, entries = load_table(manifest, table_path(SHIPPED, "h100-80gb-hbm3-132sm", "gemm")), []
    for entry in table.entries:
        for step in range(times):
            moved = replace(entry, problem={**entry.problem, "k": entry.problem["k"] + 64 * step})
            entries.append(replace(moved, launch=make_plan(moved.case(manifest), moved.candidate).hash))
    TableWriter(manifest, table_path(folder, table.gpu.name, "gemm"), table.gpu).merge(entries)
    return len(entries)


def cpu_seconds(arguments, folder):
    environment = {"PYTHONPATH": str(TESTS / "fake"), "FAKE_GPU": "{}", "KERNELCTL_TABLES": "tables"}
    before = sum(os.times()[2:4])
    subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, cwd=folder, env=os.environ | environment
    )
    return sum(os.times()[2:4]) - before


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        print(f"{write_table(Path(small, 'tables'), 1)} and {write_table(Path(large, 'tables'), 10)} entries")
        for name, arguments in COMMANDS.items():
            print(f"{name}: {cpu_seconds(arguments, small):.1f} s, {cpu_seconds(arguments, large):.1f} s", flush=True)
