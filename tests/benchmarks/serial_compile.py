"""This script estimates from a random sample how long a tune's cubins take to compile one after another.

python tests/benchmarks/serial_compile.py SAMPLE_SIZE KERNEL m=... n=... k=...
"""

import random
import statistics
import sys
import time

from kernelctl.compiler.request import RequestBuilder
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans
from kernelctl.spec.target import find_target
from kernelctl.spec.workload import resolve_tasks

if __name__ == "__main__":
    gpu, tasks = find_target("sm90").card, resolve_tasks(sys.argv[2:3], sys.argv[3:])
    plans = [
        plan for task in tasks for plan in candidate_plans(Case.nominal(task.manifest, task.problem, gpu)).values()
    ]
    units, seconds = list(dict.fromkeys(step.unit for plan in plans for step in plan.steps)), []
    for unit in random.Random(0).sample(units, int(sys.argv[1]) + 1):
        started = time.perf_counter()
        RequestBuilder()(unit).run()
        seconds.append(time.perf_counter() - started)
    del seconds[0]  # it also loads the compiler
    mean, error = statistics.fmean(seconds), statistics.stdev(seconds) / len(seconds) ** 0.5
    print(f"{len(units)} cubins at {mean:.2f} ± {error:.2f} s each: {len(units) * mean:.0f} s")
