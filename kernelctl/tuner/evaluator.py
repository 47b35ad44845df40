"""One case and what its configs came to there, whether they are measured or estimated."""

from kernelctl.measure.results import Fault, Result, Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.tuner.candidates import compiled, resource_usage
from kernelctl.tuner.cost import estimate
from kernelctl.tuner.job import ConfigFilter, TuneContext


class Evaluator:
    def __init__(self, context: TuneContext, case: Case) -> None:
        self.case, self.race, self._pool = case, context.race(case), context.pool
        self.builds: dict[Candidate, CompiledConfig] = self.race.builds if self.race else {}
        self._results: dict[Candidate, Result] = self.race.results if self.race else {}
        self._estimates: dict[Candidate, float] = {}
        self._barred: dict[Candidate, Timing] = {}

    @property
    def best_us(self) -> float | None:
        return self.race.best_us if self.race else None

    @property
    def measured(self) -> int:
        return self.race.measured if self.race else 0

    @property
    def tried(self) -> set[Candidate]:
        return {*self.builds, *self._results}

    @property
    def results(self) -> dict[Candidate, Result]:
        return {**self._results, **self._barred}

    def notes(self) -> dict[Candidate, list[str]]:
        """From the compiler."""
        return {c: found for c, build in self.builds.items() if (found := resource_usage(build)["notes"])}

    def times(self) -> dict[Candidate, float]:
        """Of the configs that work, and may win."""
        return self._estimates | {c: result.us for c, result in self._results.items() if isinstance(result, Timing)}

    def trial(self, candidate: Candidate, plan: Plan, is_brief: bool = False) -> float | None:
        """The config's time, or None if it fails."""
        build = compiled(self._pool, self.case, plan)
        if self.race:
            result = self.race.screen(candidate, build, is_brief)
            return result.us if isinstance(result, Timing) else None
        if isinstance(build, Fault):
            self._results[candidate] = build
            return None
        self.builds[candidate] = build
        return self._estimates.setdefault(candidate, estimate.score(self.case, candidate, build))

    def sprint(self, configs: list[Candidate]) -> None:
        """Time a few that work again, in turn."""
        if self.race and configs:
            self.race.sprint(configs)

    def hold(self, admits: ConfigFilter) -> None:
        """Take the others out of the running."""
        self._estimates = {config: us for config, us in self._estimates.items() if admits(config)}
        for config, result in list(self._results.items()):
            if isinstance(result, Timing) and not admits(config):
                self._barred[config] = result
                del self._results[config]

    def price(self, winner: Candidate) -> float | None:
        """The winner's time over the fastest of those that `hold` took out, or 1. None if it fails only now."""
        assert self.race
        for rival in sorted(self._barred, key=lambda config: self._barred[config].us):
            if self._barred[rival].us >= self.race.timing(winner).us:
                break
            self._results[rival] = self._barred.pop(rival)
            self.race.duel(winner, rival)
            times = self.times()
            self.hold(rival.__ne__)
            if winner not in times:
                return None
            if rival in times:
                return max(times[winner] / times[rival], 1)
        return 1
