"""Timing configs at the sizes of a range. The forecast learns the times, and the roster the failures."""

import time
from collections.abc import Iterable
from dataclasses import replace

from kernelctl.measure.results import Fault
from kernelctl.measure.ring import TooLarge
from kernelctl.spec.manifest import Candidate
from kernelctl.spec.plan import Plan, make_plan
from kernelctl.spec.problem import Case
from kernelctl.tune.explore import SAMPLE
from kernelctl.tune.field import resource_usage
from kernelctl.tune.forecast import Forecast
from kernelctl.tune.job import Workshop
from kernelctl.tune.outcome import Check
from kernelctl.tune.range_roster import Roster
from kernelctl.tune.stop import Stop
from kernelctl.tune.terrain import Terrain

FINALISTS = 3
MIN_CHECKS, MAX_CHECKS = 3, 8  # of one range


class Visits:
    def __init__(self, shop: Workshop, axis: str, terrain: Terrain, roster: Roster, forecast: Forecast) -> None:
        self._shop, self._axis, self._terrain, self._roster, self._forecast = shop, axis, terrain, roster, forecast
        self.stops: dict[int, Stop] = {}  # by point
        self.checked: list[Stop] = []  # at sizes that were not tuned
        self.shortfall: str | None = None  # why points were given up
        self.is_cut = False  # a search has left configs untried

    def stop(self, point: int) -> Stop:
        if point not in self.stops:
            self.stops[point] = Stop(self._shop, self._terrain.cases[point])
        return self.stops[point]

    def visit(self, point: int, configs: Iterable[Candidate], is_final: bool = False) -> None:
        """Time the configs briefly. If it is final, the fastest of them and the first then meet in a heat."""
        stop, plans = self.stop(point), self._roster.plans(point, dict.fromkeys(configs))
        try:
            with self._shop.attending(stop.case):
                new = [config for config in plans if config not in stop.tried]
                list(self._shop.spread(lambda config: self._trial(stop, config, plans[config]), new))
                if is_final:
                    stop.sprint(_leaders(stop, list(plans)))
        except TooLarge as error:
            self._back_off(point, error)
            return
        self.learn(point, plans)

    def search(self, point: int, ends: float) -> None:
        """A visit that the budget's search leads."""
        stop, roster = self.stop(point), self._roster
        rivals = self._forecast.outlook(roster.allowed, slice(0, roster.reach)).rivals(point)
        space, field = self._shop.field(stop.case)
        try:
            with self._shop.attending(stop.case):
                self._shop.search(
                    stop.case, space, field, rivals[:FINALISTS], lambda c: self._trial(stop, c, field[c]), ends
                )
        except TooLarge as error:
            self._back_off(point, error)
            return
        self.is_cut |= not field.keys() <= stop.tried or len(stop.tried) < space.size > SAMPLE
        tried = [config for config in field if config in stop.tried]
        roster.admit(tried)
        self.learn(point, tried)

    def learn(self, point: int, configs: Iterable[Candidate]) -> None:
        stop = self.stops[point]
        self._note_faults(stop)
        times = stop.times()
        timed = {config: times[config] for config in configs if config in times}
        self._forecast.learn(point, timed, lambda config: resource_usage(stop.builds[config])["occupancy"])

    def give_up(self, point: int, reason: str) -> None:
        if point < self._roster.reach:
            self._roster.reach, self.shortfall = point, reason

    def check(self, case: Case, config: Candidate, ends: float) -> Check | None:
        """The config against all that compete, at a size that was not tuned."""
        stop, plan, (space, field) = Stop(self._shop, case), make_plan(case, config), self._shop.field(case)
        self.checked.append(stop)
        stop.trial(config, plan)
        search_ends = time.monotonic() + (ends - time.monotonic()) / MIN_CHECKS

        def trial(each: Candidate) -> float | None:
            self._shop.progress.advance(case, stop.best_us, 0)
            return stop.trial(each, field[each], is_brief=not self._shop.settings.thorough)

        self._shop.search(case, space, field, [config], trial, search_ends)
        stop.sprint(leaders := _leaders(stop, [config, *field]))
        self._note_faults(stop)
        times = {each: us for each, us in stop.times().items() if each in leaders}
        if config not in times:
            return None
        return Check(int(case.problem[self._axis]), times[config], min(times.values()), len(stop.tried))

    def _trial(self, stop: Stop, config: Candidate, plan: Plan) -> float | None:
        is_new = bool(self._shop.settings.budget) or config not in self._forecast.tracks
        us = stop.trial(config, plan, is_brief=not self._shop.settings.thorough)
        self._shop.progress.advance(stop.case, stop.best_us, int(is_new))
        return us

    def _note_faults(self, stop: Stop) -> None:
        for config, result in stop.results.items():
            if isinstance(result, Fault):
                size = f"{self._axis}={stop.case.problem[self._axis]}"
                self._roster.strike(config, replace(result, detail=f"at {size}: {result.detail}"))

    def _back_off(self, point: int, error: TooLarge) -> None:
        below = max((rung for rung in self._terrain.ladder(4) if rung < point), default=-1)
        self.give_up(below + 1, f"too large for the card: {error}")


def _leaders(stop: Stop, configs: list[Candidate]) -> list[Candidate]:
    """The first, and the fastest. All work."""
    times = stop.times()
    working = [config for config in configs if config in times]
    return list(dict.fromkeys([*working[:1], *sorted(working, key=times.__getitem__)]))[:FINALISTS]
