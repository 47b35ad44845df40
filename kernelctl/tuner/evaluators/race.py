"""This module picks a winner among screened configs, by timing the best again in turn."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from kernelctl.measure.results import Timing
from kernelctl.measure.worker.timer import FINAL, SEMIFINAL
from kernelctl.spec.manifest.model import Candidate
from kernelctl.tuner.evaluators.base import Evaluator, Stage, fastest_first

DROP_ABOVE = 1.2  # times the best so far; the power limit alone moves a brief timing by a tenth
SEMIFINALISTS, FINALISTS = 12, 4
MIN_MARGIN, MAX_MARGIN = 0.005, 0.03  # how much faster counts as beyond noise
INCUMBENT_MARGIN = 0.015  # the least: configs also trade places from run to run, which no one run's samples show

_THOROUGH = Stage("thorough", 2, FINAL)
_SEMIFINAL = Stage("semifinal", 2, SEMIFINAL)
_FINAL = Stage("final", 3, FINAL)
_REMATCH = Stage("rematch", 3, FINAL)


@dataclass(frozen=True)
class Race:
    """A `Race` narrows an evaluator's configs to twelve, then to four, and then to the winner."""

    evaluator: Evaluator
    thorough: bool = False  # time every config as fully as a finalist

    def decide(
        self, default: Candidate | None, incumbent: Candidate | None, order: list[Candidate]
    ) -> Candidate | None:
        """Return the winner, or None if no config works. The incumbent is the table's config. `order` breaks ties."""
        evaluator = self.evaluator
        while times := evaluator.times():
            ranked = fastest_first(times)
            if self.thorough:
                ranked = fastest_first(evaluator.compare(ranked, _THOROUGH))
            else:
                ranked = [c for c in ranked[:SEMIFINALISTS] if times[c] <= times[ranked[0]] * DROP_ABOVE]
                if len(ranked) > FINALISTS:
                    ranked = fastest_first(evaluator.compare(ranked, _SEMIFINAL))
            # The baselines are found only now, so that one which has failed in any stage gets no second chance.
            baselines = [c for c in (incumbent, default) if c and c in evaluator.times()]
            finalists = [c for c in order if c in ranked[:FINALISTS] or c in baselines]
            # If a finalist fails, the loop starts again, so that the next in line takes its place.
            if final := self._timings(finalists, _FINAL):
                winner = choose(final, baselines, incumbent)
                if incumbent is None or incumbent not in baselines or winner == incumbent:
                    return winner
                # The best of several is partly the luckiest, so it has to beat the incumbent once more.
                if rematch := self._timings([winner, incumbent], _REMATCH):
                    return choose(rematch, [incumbent], incumbent)
        return None

    def _timings(self, configs: list[Candidate], stage: Stage) -> dict[Candidate, Timing]:
        """Compare the configs, and return their samples, or nothing if any of them fails."""
        self.evaluator.compare(configs, stage)
        timings = {config: timing for config in configs if (timing := self.evaluator.timing(config))}
        return timings if len(timings) == len(configs) else {}


def choose(
    finalists: Mapping[Candidate, Timing], baselines: list[Candidate], incumbent: Candidate | None = None
) -> Candidate:
    """Return the first baseline (the incumbent, then the default) that is not beaten beyond noise.

    If both are, return the first finalist that is within the least margin of the fastest.
    """
    fastest = min(finalists.values(), key=lambda timing: timing.us)
    for candidate in baselines:
        least = INCUMBENT_MARGIN if candidate == incumbent else MIN_MARGIN
        if finalists[candidate].us <= fastest.us * (1 + max(least, margin(finalists[candidate], fastest))):
            return candidate
    return next(c for c, timing in finalists.items() if timing.us <= fastest.us * (1 + MIN_MARGIN))


def margin(a: Timing, b: Timing) -> float:
    """Return three standard errors of the difference between two times, as a fraction, up to a limit."""
    return min(3 * math.hypot(_standard_error(a), _standard_error(b)), MAX_MARGIN)


def _standard_error(timing: Timing) -> float:
    """Return a time's relative standard error: that of its samples, or that of its turns if they disagree more."""
    medians = [statistics.median(turn) for turn in timing.by_turn]
    of_turns = statistics.stdev(medians) / timing.us / math.sqrt(timing.turns) if timing.turns > 1 else 0
    return max(of_turns, 1.25 * timing.noise / math.sqrt(len(timing.samples)))
