"""This module chooses, for --max-kernels, the few configs that lose least over all of a kernel's problems."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, zip_longest

import numpy as np
from numpy.typing import NDArray

from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import KernelctlError
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.tuner.evaluators.base import FULL_COMPARISON, Evaluator
from kernelctl.tuner.job import WeightedProblem
from kernelctl.wording import agreeing

SHORTLIST = 48  # configs that are timed on every problem
UNSERVED = 1e6  # the loss on a problem that a config cannot run, whatever the problem's weight


def choose_shared_configs(
    problems: Sequence[WeightedProblem], count: int, pool: CompilerPool
) -> list[tuple[Candidate, float]]:
    """Return, for each of one kernel's problems, its config among `count` and that config's time over the winner's."""
    evaluators, winners, weights = zip(*problems, strict=True)
    if len(set(winners)) <= count:
        return [(winner, 1.0) for winner in winners]
    _time_on_all(problems, count, pool)
    shares = np.array(weights) / sum(weights)
    while True:
        configs = list(dict.fromkeys(chain(winners, *(evaluator.ranking() for evaluator in evaluators))))
        rows = (evaluator.times() for evaluator in evaluators)
        times = np.array([[row.get(config, math.inf) for config in configs] for row in rows])
        losses = np.log(times / times.min(axis=1, keepdims=True, initial=np.finfo(float).max))
        kept = pick(np.where(np.isinf(times), UNSERVED, losses * shares[:, None]), count)
        for evaluator, row in zip(evaluators, times[:, kept], strict=True):
            if np.isinf(row).all():
                configs_that_run = agreeing(count, "one config that runs", f"{count} configs that run")
                raise KernelctlError(
                    f"--max-kernels {count}: found no {configs_that_run} every problem, as {evaluator.case} "
                    "needs another; no entry is written"
                )
        chosen = [configs[kept[column]] for column in times[:, kept].argmin(axis=1)]
        slowdowns = list(map(_slowdown, evaluators, chosen, winners))
        if all(map(math.isfinite, slowdowns)):
            return list(zip(chosen, slowdowns, strict=True))


def pick(losses: NDArray[np.floating], count: int) -> list[int]:
    """Return at most `count` columns with a low sum of the rows' minima, added greedily and then swapped."""

    def best_addition(kept: list[int]) -> tuple[float, int]:
        totals = np.minimum(losses, losses[:, kept].min(axis=1, keepdims=True, initial=np.inf)).sum(axis=0)
        return float(totals.min()), int(totals.argmin())

    def descend(first: int) -> tuple[float, list[int]]:
        total, kept = float(losses[:, first].sum()), [first]
        while True:
            bases = [kept] if len(kept) < count else [kept[:i] + kept[i + 1 :] for i in range(count)]
            (lower, column), base = min((best_addition(base), base) for base in bases)
            if lower >= total - 1e-9:
                return total, kept
            total, kept = lower, [*base, column]

    return min(descend(int(first)) for first in np.argsort(losses.sum(axis=0), kind="stable")[:SHORTLIST])[1]


def _time_on_all(problems: Sequence[WeightedProblem], count: int, pool: CompilerPool) -> None:
    """Time the best configs of each problem on the others, even where `consider` or a budget had left them out."""
    heaviest = sorted(problems, key=lambda problem: -problem.weight)
    places = zip_longest(*([problem.winner, *problem.evaluator.ranking()[:3]] for problem in heaviest))
    best = list(dict.fromkeys(config for place in places for config in place if config))[: max(SHORTLIST, count)]
    plans: list[tuple[Evaluator, Candidate, Plan]] = []
    for evaluator, _, _ in problems:
        for config in best:
            if config not in evaluator.results:
                with suppress(IllegalConfig):
                    plans.append((evaluator, config, make_plan(evaluator.case, config)))
                    pool.start(plans[-1][2])
    for evaluator, config, plan in plans:
        evaluator.screen(config, plan)


def _slowdown(evaluator: Evaluator, config: Candidate, winner: Candidate) -> float:
    """Return the config's time over the winner's, from timing the two again in turn, or infinity if it fails then."""
    if config == winner:
        return 1.0
    times = evaluator.compare([each for each in (config, winner) if each in evaluator.times()], FULL_COMPARISON)
    return times[config] / times.get(winner, times[config]) if config in times else math.inf
