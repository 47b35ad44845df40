"""This script records a space for `kernelctl replay`, and how long each measurement takes. It needs a GPU.

python tests/benchmarks/record_space.py OUT.csv.gz KERNEL VARIANT m=SIZE n=... k=...

The space is every config of the variant that is legal for the problem, and that shares its cubins with one that the
manifest considers for some m up to 16,384. Each is verified, and timed without dropping losers.
"""

import csv
import gzip
import math
import statistics
import sys
import time

from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.results import Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import SizeRange
from kernelctl.spec.space import combinations
from kernelctl.spec.workload import resolve_tasks
from kernelctl.tuner.candidates import SpaceFilter, compiled
from kernelctl.tuner.ranges.candidates import RangeCandidates
from kernelctl.tuner.ranges.size_grid import SizeGrid


def space(case, variant):
    def compile_time_part(config):
        return [value for name, value in config.config.items() if variant.params[name].scope != "runtime"]

    candidates = RangeCandidates(
        SizeGrid(case.manifest, case.problem, SizeRange("m", 1, 16384), case.gpu), SpaceFilter(False, (variant.name,))
    )
    candidates.admit_all()
    wanted = {tuple(compile_time_part(config)) for config in candidates.last_points(())}
    for config in combinations(variant):
        try:
            if tuple(compile_time_part(config)) in wanted:
                yield config, make_plan(case, config)
        except IllegalConfig:
            continue


def main(out, kernel, variant, *values):
    (task,) = resolve_tasks([kernel], values)
    with LocalRunner() as runner, CompilerPool() as pool, gzip.open(out, "wt", newline="") as file:
        case, rows, walls = Case.nominal(task.manifest, task.problem, runner.card.gpu), csv.writer(file), []
        plans = dict(space(case, task.manifest.variants[variant]))
        for plan in plans.values():
            pool.start(plan)
        builds = {config: compiled(pool, case, plan) for config, plan in plans.items()}
        rows.writerow([*task.manifest.variants[variant].params, "time_ms"])
        for config, build in builds.items():
            started = time.perf_counter()
            result = runner.screen(case, build, math.inf) if isinstance(build, CompiledConfig) else build
            if isinstance(result, Timing) and result.us < 200:
                walls.append((time.perf_counter() - started) * 1e3)
            rows.writerow([*config.config.values(), f"{result.us / 1e3:.6f}" if isinstance(result, Timing) else ""])
    # The first also makes the inputs and the reference.
    median, top = (statistics.quantiles(walls[1:], n=100)[rank] for rank in (49, 98))
    figures = f"median {median:.1f}, mean {statistics.fmean(walls[1:]):.1f}, 99th percentile {top:.1f}"
    print(f"{case}: {len(builds)} configs; ms for each of the {len(walls)} under 200 µs: {figures}")


if __name__ == "__main__":
    main(*sys.argv[1:])
