"""This script measures the wall time of verifying and timing one compiled config, with the check for a busy GPU.

python tests/benchmarks/measurement_cost.py [KERNEL or WORKLOAD]... [name=values]...
"""

import math
import statistics
import sys
import time

from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.results import Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.spec.problem import Case
from kernelctl.spec.workload import resolve_tasks
from kernelctl.tuner.candidates import SpaceFilter, compiled

REPEATS = 30

words = sys.argv[1:]
with LocalRunner() as runner, CompilerPool() as pool:
    for task in resolve_tasks([word for word in words if "=" not in word], [word for word in words if "=" in word]):
        case = Case.nominal(task.manifest, task.problem, runner.card.gpu)
        plans = list(SpaceFilter(fast=True).plans(case).values())[:REPEATS]
        for plan in plans:
            pool.start(plan)
        builds = [build for plan in plans if isinstance(build := compiled(pool, case, plan), CompiledConfig)]
        runner.screen(case, builds[0], 0)  # makes the inputs and the reference
        costs, times = [], []
        for build in builds * math.ceil(REPEATS / len(builds)):
            started = time.perf_counter()
            result = runner.screen(case, build, math.inf)  # with no cutoff, each gets the second look too
            if isinstance(result, Timing) and result.us < 200:
                costs.append(1e3 * (time.perf_counter() - started))
                times.append(result.us)
        if costs:
            print(
                f"{case}: {len(costs)} measurements of {min(times):.0f} to {max(times):.0f} µs cost "
                f"{statistics.fmean(costs):.1f} ms on average and {max(costs):.1f} at most"
            )
    print(runner.log)
