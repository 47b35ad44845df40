"""This script measures how much a range's entries lose to an exhaustive tune, at random untuned sizes.

kernelctl tune KERNEL -p m=1..16384 -p ... --tables TABLES --json > RANGE.json
python tests/benchmarks/range_quality.py RANGE.json [--sizes 30] [--seed 0] [--uniform]

At each size the two configs are timed in turn, unless they are the same. It needs a GPU.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path

from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.measure.worker.timer import FINAL
from kernelctl.runtime.loading import open_store
from kernelctl.spec.plan import make_plan
from kernelctl.spec.workload import resolve_tasks
from kernelctl.tuner.candidates import compiled
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.evaluators.measuring import MeasuringBackend
from kernelctl.tuner.journal import Journal
from kernelctl.tuner.options import TuneOptions
from kernelctl.tuner.progress import Progress
from kernelctl.tuner.tuner import Tuner

ROUNDS = 3


def task_for(row, **changed):
    return resolve_tasks([row["kernel"]], [f"{name}={value}" for name, value in (row["problem"] | changed).items()])[0]


def untuned_sizes(row, size_range, count, seed, is_uniform):
    rng, sizes = random.Random(seed), set()
    while len(sizes) < count:
        log_uniform = int(size_range.first * ((size_range.last + 1) / size_range.first) ** rng.random())
        sizes |= {rng.randint(size_range.first, size_range.last) if is_uniform else log_uniform} - set(row["sizes"])
    return sorted(sizes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--sizes", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--uniform", action="store_true", help="instead of uniform on a log scale")
    args = parser.parse_args()
    (row,) = json.loads(args.results.read_text())["rows"]
    size_range, store = task_for(row).size_range, open_store(row["kernel"], [Path(row["table"]).parents[1]], None)
    sizes, losses = untuned_sizes(row, size_range, args.sizes, args.seed, args.uniform), []
    with RunnerPool([LocalRunner()], print) as runner_pool, CompilerPool() as pool, Journal(fresh=True) as journal:
        gpu, scratch = runner_pool.card.gpu, tempfile.TemporaryDirectory()
        backend = MeasuringBackend(runner_pool, journal, pool)
        tuner = Tuner(TuneContext(gpu, TuneOptions(Path(scratch.name)), pool, backend, Progress()))
        for size, result in zip(sizes, tuner.run([task_for(row, **{size_range.axis: n}) for n in sizes]), strict=True):
            case, best = result.case, result.entry.candidate
            choice, cubins = store.choose(case, gpu, None)
            assert choice.source == "exact", choice.reason
            losses.append(1.0)
            if choice.candidate != best:
                pair = {
                    "range": CompiledConfig(choice.plan, cubins),
                    "best": compiled(pool, case, make_plan(case, best)),
                }
                times = runner_pool.compare(case, pair, ROUNDS, FINAL)
                losses[-1] = times["range"].us / times["best"].us
            print(size, result.entry.tried, f"{losses[-1]:.3f}", choice.candidate, best, sep=" | ", flush=True)
    print(f"geometric mean {statistics.geometric_mean(losses):.4f}, worst {max(losses):.4f}")
