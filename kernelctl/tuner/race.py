"""From a field of configs to a winner: a brief look at each, then interleaved heats among the best."""

import math
import statistics
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernelctl.measure.local_runner import LocalRunner
from kernelctl.measure.results import Fault, Result, Timing
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.measure.worker.timer import FINAL, SEMIFINAL, SamplingPlan
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.problem import Case
from kernelctl.tuner.journal import CaseJournal

DROP_ABOVE = 1.2  # times the best so far; the power limit alone moves a brief timing by a tenth
SEMIFINALISTS, SEMIFINAL_ROUNDS = 12, 2
FINALISTS, FINAL_ROUNDS = 4, 3
MIN_MARGIN, MAX_MARGIN = 0.005, 0.03  # how much faster counts as beyond noise
INCUMBENT_MARGIN = 0.015  # the least: configs also trade places from run to run, which no one run's samples show


@dataclass
class Race:
    case: Case
    runner: LocalRunner | RunnerPool
    page: CaseJournal
    thorough: bool = False  # time every config as fully as a finalist
    dump_folder: Path | None = None
    builds: dict[Candidate, CompiledConfig] = field(default_factory=dict)
    results: dict[Candidate, Result] = field(default_factory=dict)  # from the last stage that each reached
    measured: int = 0  # configs that the journal did not have
    best_us: float | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)  # several GPUs may screen at once

    def screen(self, candidate: Candidate, build: CompiledConfig | Fault, is_brief: bool = False) -> Result:
        """A brief look stops at the first samples, however good they are."""
        if isinstance(build, Fault):
            self.results[candidate] = build
            return build

        def measure() -> dict[Candidate, Result]:
            with self._lock:
                self.measured += 1
            dump = self.dump_folder / f"{build.cubins[0].hash}-{build.plan.hash}.npz" if self.dump_folder else None
            cutoff = 0 if is_brief else (self.best_us or math.inf) * DROP_ABOVE
            return {candidate: self.runner.screen(self.case, build, cutoff, dump)}

        self.builds[candidate] = build
        result = self._stage("screen", [candidate], measure)[candidate]
        if isinstance(result, Timing):
            with self._lock:
                self.best_us = min(self.best_us or math.inf, result.us)
        return result

    def decide(
        self, default: Candidate | None, incumbent: Candidate | None, order: list[Candidate]
    ) -> Candidate | None:
        """`order` breaks ties. None if no config works."""
        while ranked := self._ranked(self.results):
            if self.thorough:
                ranked = self._ranked(self._heat("thorough", ranked, SEMIFINAL_ROUNDS, FINAL))
            else:
                best = self.timing(ranked[0]).us
                ranked = [c for c in ranked[:SEMIFINALISTS] if self.timing(c).us <= best * DROP_ABOVE]
                if len(ranked) > FINALISTS:
                    ranked = self._ranked(self._heat("semifinal", ranked, SEMIFINAL_ROUNDS, SEMIFINAL))
            # Only now, so that a config which has failed in any stage is never given another chance.
            baselines = [c for c in (incumbent, default) if c and isinstance(self.results.get(c), Timing)]
            finalists = [c for c in order if c in ranked[:FINALISTS] or c in baselines]
            final = self._heat("final", finalists, FINAL_ROUNDS, FINAL)
            # If one failed only now, the next in line deserves its place.
            if final and all(isinstance(result, Timing) for result in final.values()):
                winner = choose({c: self.timing(c) for c in finalists}, baselines, incumbent)
                if incumbent is None or incumbent not in baselines or winner == incumbent:
                    return winner
                # The best of several is partly the luckiest, so it has to beat the incumbent once more.
                pair = [winner, incumbent]
                if len(self._ranked(self._heat("rematch", pair, FINAL_ROUNDS, FINAL))) == len(pair):
                    return choose({c: self.timing(c) for c in pair}, [incumbent], incumbent)
        return None

    def duel(self, one: Candidate, other: Candidate) -> None:
        """Time two configs again in turn. One that has already failed stays out."""
        if one != other:
            self._heat("duel", [c for c in (one, other) if c in self.ranking()], FINAL_ROUNDS, FINAL)

    def sprint(self, candidates: list[Candidate]) -> None:
        """A short heat among a few that work."""
        self._heat("sprint", candidates, SEMIFINAL_ROUNDS, SEMIFINAL)

    def ranking(self) -> list[Candidate]:
        """The configs that work, the fastest first."""
        return self._ranked(self.results)

    def timing(self, candidate: Candidate) -> Timing:
        result = self.results[candidate]
        assert isinstance(result, Timing)
        return result

    def _ranked(self, results: Mapping[Candidate, Result]) -> list[Candidate]:
        timed = {candidate: result.us for candidate, result in results.items() if isinstance(result, Timing)}
        return sorted(timed, key=lambda candidate: (timed[candidate], str(candidate)))

    def _heat(
        self, stage: str, candidates: list[Candidate], rounds: int, sampling: SamplingPlan
    ) -> dict[Candidate, Result]:
        builds = {candidate: self.builds[candidate] for candidate in candidates}
        return self._stage(stage, candidates, lambda: self.runner.compare(self.case, builds, rounds, sampling))

    def _stage(
        self, stage: str, candidates: Iterable[Candidate], measure: Callable[[], dict[Candidate, Result]]
    ) -> dict[Candidate, Result]:
        builds = {candidate: self.builds[candidate] for candidate in candidates}
        results = self.page.read(stage, builds)
        if results is None:
            results = measure()
            self.page.write(stage, builds, results)
        self.results |= results
        return results


def choose(
    finalists: Mapping[Candidate, Timing], baselines: list[Candidate], incumbent: Candidate | None = None
) -> Candidate:
    """A seeded config (the incumbent, then the default) stays unless it is beaten beyond noise.

    Among the others, the first that is within the least margin of the fastest wins.
    """
    fastest = min(finalists.values(), key=lambda timing: timing.us)
    for candidate in baselines:
        least = INCUMBENT_MARGIN if candidate == incumbent else MIN_MARGIN
        if finalists[candidate].us <= fastest.us * (1 + max(least, margin(finalists[candidate], fastest))):
            return candidate
    return next(c for c, timing in finalists.items() if timing.us <= fastest.us * (1 + MIN_MARGIN))


def margin(a: Timing, b: Timing) -> float:
    """Three standard errors of the difference between two times, up to a limit."""
    return min(3 * math.hypot(_standard_error(a), _standard_error(b)), MAX_MARGIN)


def _standard_error(timing: Timing) -> float:
    """A turn's samples are alike, so where the turns disagree, it is they that count."""
    medians = [statistics.median(turn) for turn in timing.by_turn]
    of_turns = statistics.stdev(medians) / timing.us / math.sqrt(timing.turns) if timing.turns > 1 else 0
    return max(of_turns, 1.25 * timing.noise / math.sqrt(len(timing.samples)))
