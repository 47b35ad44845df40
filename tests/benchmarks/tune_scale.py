"""This benchmark gives the CPU time of `tune` for more and more problems, which should grow in proportion.

It needs no GPU: it estimates, or with `--timing gpu` measures on the tests' fake driver.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1]


def cpu_seconds(count, timing, folder):
    workload = Path(folder, "workload.yaml")
    workload.write_text(f"- {{kernel: {TESTS / 'kernels/transpose'}, m: {[*range(1, count + 1)]}, n: 8}}")
    options = ["--timing", timing, "--target", "sm90", "--fast", "--fresh", "--tables", f"{folder}/tables{count}"]
    environment = os.environ | {"PYTHONPATH": str(TESTS / "fake"), "FAKE_GPU": "{}", "KERNELCTL_CACHE": folder}
    before = sum(os.times()[2:4])
    command = [sys.executable, "-m", "kernelctl", "tune", workload, *options]
    subprocess.run(command, check=True, capture_output=True, env=environment)
    return sum(os.times()[2:4]) - before


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[300, 3000])
    parser.add_argument("--timing", choices=["model", "gpu"], default="model")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cpu_seconds(1, args.timing, folder)  # compiles
        for count in args.counts:
            print(f"{count} problems: {cpu_seconds(count, args.timing, folder):.1f} s", flush=True)
