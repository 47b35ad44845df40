"""This script measures how much cheaper ways of choosing a GEMM config lose to the tuner. It needs a GPU.

Usage: pick_quality.py WORKLOAD TABLES [OTHER_TABLES]

Times, interleaved, the winner in TABLES against the cost model's pick and the wave rule's, or against the winner in
OTHER_TABLES. Prints each one's time over the winner's.
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from kernelctl import pick_by_waves
from kernelctl.compiler.occupancy import occupancy
from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.results import Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.measure.worker.timer import FINAL
from kernelctl.runtime.loading import open_store
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans
from kernelctl.spec.workload import resolve_tasks
from kernelctl.tuner.candidates import compiled
from kernelctl.tuner.cost.estimate import rank

ROUNDS = 2


def by_waves(case: Case, builds: dict[Candidate, CompiledConfig]) -> CompiledConfig:
    """Return the wave rule's pick among the wgmma configs without clusters, which the rule does not model."""
    plain = {
        c: b for c, b in builds.items() if c.variant.name.startswith("wgmma") and b.plan.steps[0].cluster == (1, 1, 1)
    }
    tiles = [[int(c.config["TILE_M"]), int(c.config["TILE_N"]), 64, int(c.config["STAGES"])] for c in plain]
    resident = [occupancy(build.plan.steps[0], build.cubins[0].resources) for build in plain.values()]
    sizes = {name: int(case.problem[name]) for name in "mnk"}
    limits = {"split_k_limit": 4, "workspace_bytes": 1 << 30, "sm_count": case.gpu.sms}
    index, split = pick_by_waves(tiles, resident, **sizes, experts=1, weight_only=False, **limits)
    candidate, build = list(plain.items())[index]
    try:
        return CompiledConfig(
            make_plan(case, Candidate(candidate.variant, {**candidate.config, "SPLIT_K": split})), build.cubins
        )
    except IllegalConfig:  # the kernel splits K only within one wave
        return build


def main(workload: str, tables: str, other_tables: str | None = None) -> None:
    ratios = defaultdict(list)
    stores = {folder: open_store("gemm", [Path(folder)], None) for folder in (tables, other_tables) if folder}
    with LocalRunner() as runner, CompilerPool() as pool:
        for task in resolve_tasks([workload]):
            if task.manifest.name != "gemm":
                continue
            case = Case.nominal(task.manifest, task.problem, runner.card.gpu)
            chosen = {folder: store.choose(case, case.gpu, None) for folder, store in stores.items()}
            picks = {folder: CompiledConfig(choice.plan, cubins) for folder, (choice, cubins) in chosen.items()}
            if not other_tables:
                built = {candidate: compiled(pool, case, plan) for candidate, plan in candidate_plans(case).items()}
                builds = {candidate: build for candidate, build in built.items() if isinstance(build, CompiledConfig)}
                picks["model"] = builds[min(builds, key=lambda c: rank(case, c, builds[c]))]
                picks["waves"] = by_waves(case, builds)
            times = {
                name: r.us for name, r in runner.compare(case, picks, ROUNDS, FINAL).items() if isinstance(r, Timing)
            }
            row = {name: times[name] / times[tables] for name in picks if name != tables}
            print(json.dumps({**case.problem, **{name: round(ratio, 3) for name, ratio in row.items()}}))
            for name, ratio in row.items():
                ratios[name].append(ratio)
    print(json.dumps({name: round(statistics.geometric_mean(each), 3) for name, each in ratios.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
