"""Estimates how long a range's cubins take to compile one after another, from a random sample. Needs no GPU.

python tests/benchmarks/serial_compile.py SAMPLE_SIZE KERNEL m=1..16384 n=... k=...
"""

import random
import statistics
import sys
import time

from kernelctl.compiler.job import Jobs
from kernelctl.spec.target import find_target
from kernelctl.spec.workload import resolve_tasks
from kernelctl.tune.field import Subset
from kernelctl.tune.roster import Roster
from kernelctl.tune.terrain import Terrain

if __name__ == "__main__":
    (task,) = resolve_tasks(sys.argv[2:3], sys.argv[3:])
    roster = Roster(Terrain(task.manifest, task.problem, task.span, find_target("sm90").card), Subset())
    roster.admit_all()
    plans = [plan for config, top in roster.tops(()).items() for plan in roster.plans(top, [config]).values()]
    units, seconds = list(dict.fromkeys(step.unit for plan in plans for step in plan.steps)), []
    for unit in random.Random(0).sample(units, int(sys.argv[1]) + 1):
        started = time.perf_counter()
        Jobs()(unit).run()
        seconds.append(time.perf_counter() - started)
    del seconds[0]  # it also loads the compiler
    mean, error = statistics.fmean(seconds), statistics.stdev(seconds) / len(seconds) ** 0.5
    print(f"{len(units)} cubins at {mean:.2f} ± {error:.2f} s each: {len(units) * mean:.0f} s")
