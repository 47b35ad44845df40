"""`--max-kernels`: the few configs that lose least over all of a kernel's problems."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, zip_longest

import numpy as np
from numpy.typing import NDArray

from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import KernelctlError
from kernelctl.measure.results import Timing
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.tuner.candidates import compiled
from kernelctl.tuner.race import Race

SHORTLIST = 48  # configs that are timed on every problem
UNSERVED = 1e6  # the loss on a problem that a config cannot run, whatever the problem's weight


def choose_shared_configs(
    races: Sequence[Race], winners: Sequence[Candidate], weights: Sequence[float], count: int, pool: CompilerPool
) -> list[tuple[Candidate, float]]:
    """For each of one kernel's problems: its config among `count`, and that config's time over the winner's."""
    if len(set(winners)) <= count:
        return [(winner, 1.0) for winner in winners]
    _cross(races, winners, weights, count, pool)
    shares = np.array(weights) / sum(weights)
    while True:
        configs = list(dict.fromkeys(chain(winners, *(race.ranking() for race in races))))
        times = np.array([[_us(race, config) for config in configs] for race in races])
        losses = np.log(times / times.min(axis=1, keepdims=True, initial=np.finfo(float).max))
        kept = pick(np.where(np.isinf(times), UNSERVED, losses * shares[:, None]), count)
        for race, row in zip(races, times[:, kept], strict=True):
            if np.isinf(row).all():
                raise KernelctlError(
                    f"--max-kernels {count}: found no {count} config(s) that run every problem, as {race.case} "
                    "needs another; no entry is written"
                )
        chosen = [configs[kept[column]] for column in times[:, kept].argmin(axis=1)]
        # The losses that are reported come from timing each pair again, in turn.
        slowdowns = []
        for race, config, winner in zip(races, chosen, winners, strict=True):
            race.duel(config, winner)
            slowdowns.append(_us(race, config) / _us(race, winner if winner in race.ranking() else config))
        if all(map(math.isfinite, slowdowns)):
            return list(zip(chosen, slowdowns, strict=True))


def pick(losses: NDArray[np.floating], count: int) -> list[int]:
    """At most `count` columns with a low sum of the rows' minima: added greedily, then swapped while that helps."""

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


def _cross(
    races: Sequence[Race], winners: Sequence[Candidate], weights: Sequence[float], count: int, pool: CompilerPool
) -> None:
    """Time the best configs of each problem on the others, even where `consider` or a budget had left them out."""
    heaviest = sorted(range(len(races)), key=lambda index: -weights[index])
    places = zip_longest(*([winners[index], *races[index].ranking()[:3]] for index in heaviest))
    best = list(dict.fromkeys(config for place in places for config in place if config))[: max(SHORTLIST, count)]
    plans: list[tuple[Race, Candidate, Plan]] = []
    for race in races:
        for config in best:
            if config not in race.results:
                with suppress(IllegalConfig):
                    plans.append((race, config, make_plan(race.case, config)))
                    pool.start(plans[-1][2])
    for race, config, plan in plans:
        race.screen(config, compiled(pool, race.case, plan))


def _us(race: Race, config: Candidate) -> float:
    result = race.results.get(config)
    return result.us if isinstance(result, Timing) else math.inf
