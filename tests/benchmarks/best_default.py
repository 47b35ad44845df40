"""This script finds the config that is fastest over a whole workload, to be a variant's default. It needs a GPU.

Usage: best_default.py WORKLOAD VARIANT

Every config that competes anywhere in the workload is timed on a few problems, and the best of those on them all.
"""

import json
import math
import statistics
import sys
from contextlib import suppress

from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.results import Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans
from kernelctl.spec.workload import resolve_tasks
from kernelctl.tuner.candidates import compiled

PROBES, FINALISTS = 3, 10


def main(workload: str, variant: str) -> None:
    with LocalRunner() as runner, CompilerPool() as pool:
        cases = [Case.nominal(task.manifest, task.problem, runner.card.gpu) for task in resolve_tasks([workload])]
        cases.sort(key=lambda case: case.work()[0] or 0)
        plans: dict[Candidate, list[Plan]] = {}
        for candidate in dict.fromkeys(c for case in cases for c in candidate_plans(case) if c.variant.name == variant):
            with suppress(IllegalConfig):
                plans[candidate] = [make_plan(case, candidate) for case in cases]
                pool.start(plans[candidate][0])

        def ranked(candidates: list[Candidate], indices: range) -> dict[Candidate, float]:
            times: dict[Candidate, list[float]] = {candidate: [] for candidate in candidates}
            for index in indices:
                for candidate in candidates:
                    build = compiled(pool, cases[index], plans[candidate][index])
                    result = (
                        runner.screen(cases[index], build, cutoff=0) if isinstance(build, CompiledConfig) else build
                    )
                    times[candidate].append(result.us if isinstance(result, Timing) else math.inf)
            means = {candidate: statistics.geometric_mean(each) for candidate, each in times.items()}
            return dict(sorted(means.items(), key=lambda pair: pair[1]))

        step = len(cases) // PROBES
        finalists = list(ranked(list(plans), range(step // 2, len(cases), step)))[:FINALISTS]
        for candidate, us in ranked(finalists, range(len(cases))).items():
            print(json.dumps({"geometric_mean_us": round(us, 2), "config": candidate.config}))


if __name__ == "__main__":
    main(*sys.argv[1:])
