"""This script measures the time and memory spent on ten million combinations before the first config is compiled.

python tests/benchmarks/large_space.py
"""

import resource
import shutil
import tempfile
import time
from pathlib import Path

import yaml

from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space
from kernelctl.spec.target import find_target
from kernelctl.tuner.search.loop import SAMPLE

NAMES = "ABCDEFG"
RULES = {
    "no rules": [],
    "rules like a GEMM's": ["A * B <= 64", "(C * D) % A == 0", "(A + B) * C * E * 512 <= max_shared", "F <= G"],
    "rules that read every param": ["(A * B + C * D + E * F) % G == 0", "cdiv(A * B * C * D, E * F * G) > 2"],
    "hardly any survivors": ["A + B + C + D + E + F + G <= 10"],
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(Path(__file__).parents[1] / "kernels/transpose", Path(scratch, "kernel"))
        document = yaml.safe_load((folder / "kernel.yaml").read_text())
        params = {"TILE": [32], "ROWS": [8], "PAD": [1]} | {name: list(range(1, 11)) for name in NAMES}
        for label, rules in RULES.items():
            default = {name: values[0] for name, values in params.items()}
            document["variants"]["tiled"] |= {"params": params, "default": default, "require": rules}
            (folder / "kernel.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
            started = time.process_time()
            space = Space(Case.nominal(load_manifest(folder), {"m": 4096, "n": 4096}, find_target("sm90").card))
            drawn = len(dict(space.draw(SAMPLE)))
            seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(f"{label}: {space.size:,} legal, {drawn:,} planned, {seconds:.2f} s of CPU, peak so far {peak} MiB")
