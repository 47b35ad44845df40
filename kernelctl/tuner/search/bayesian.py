"""The search strategy: Bayesian optimisation in batches. It knows configs only as rows, and times only when told."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelctl.tuner.search.gaussian_process import Column, Floats, GaussianProcess, encode

BATCH = 4  # the fewest configs that are worth proposing at once
OPENING = 8  # configs that are tried before the model has a say
# The model's weights are learnt again whenever the evidence has grown by a factor, which is larger once they settle.
EARLY_GROWTH, SETTLED, LATE_GROWTH = 1.3, 50, 2.0
MAX_MODELLED = 320  # results that the model holds; its cost grows with their cube
BOLDNESS = 1.5  # widens the model's doubt, which is too narrow for the sharp peaks of alignment and occupancy
SHORTLIST = 96  # the most promising configs, which a batch is chosen from
# The model can be sure and wrong, so now and then a config must differ from the best in just one tunable.
STEPS_FROM, STEP_EVERY = 24, 4


class BayesianSearch:
    """Every row that `ask` gives must be told before the next `ask`. The same seed and times give the same rows."""

    def __init__(
        self, columns: Sequence[Column], seed: int = 0, starts: Sequence[int] = (), guide: Column | None = None
    ) -> None:
        """`starts` are tried first. `guide` is an estimate of each row's time, trusted as far as it proves right."""
        self._random = np.random.default_rng(seed)
        self._times: dict[int, float | None] = {}
        self._asked: list[int] = []
        self._modelled: list[int] = []
        self.extend(columns, guide)
        shuffled = self._random.permutation(self._size)[:OPENING].tolist()
        self._opening = list(dict.fromkeys([*starts, *shuffled]))[: max(OPENING, len(starts))]

    def extend(self, columns: Sequence[Column], guide: Column | None = None) -> None:
        """Take a space that has the same rows as before, and then more."""
        encoded = [encode(column) for column in columns]
        self._codes = np.array([codes for _, codes in encoded])
        self._size = len(columns[0])
        self._model = GaussianProcess([*encoded, encode(guide)] if guide else encoded)
        self._refit_at = 0.0

    def ask(self, count: int) -> list[int]:
        """At most `count` rows that are new; none once the space is exhausted."""
        before = len(self._asked)
        count = min(count, self._size - before)
        if before < len(self._opening):
            self._asked += self._opening[before : before + count]
            self._modelled = self._asked.copy()
        elif count > 0:
            self._propose(count)
        return self._asked[before:]

    def tell(self, row: int, time: float | None) -> None:
        """A positive time in any unit, or None for a config that failed."""
        self._times[row] = time

    def _propose(self, count: int) -> None:
        if len(self._modelled) > MAX_MODELLED:
            leaders = sorted(self._asked, key=lambda row: self._times[row] or math.inf)
            kept = MAX_MODELLED // 4
            self._modelled = leaders[:kept] + self._random.choice(leaders[kept:], kept, replace=False).tolist()
            self._refit_at = 0.0
        scores = _scores([self._times[row] for row in self._modelled])
        if not scores.any():  # nothing tells one config from another yet
            rows = self._random.choice(self._untried(), count, replace=False).tolist()
            self._asked, self._modelled, self._refit_at = self._asked + rows, self._modelled + rows, 0.0
            return
        if len(self._modelled) >= self._refit_at:
            self._model.fit(self._modelled, scores)
            self._refit_at = len(self._modelled) * (EARLY_GROWTH if len(self._modelled) < SETTLED else LATE_GROWTH)
        rows = self._pick(count, scores)
        self._asked += rows
        self._modelled += rows

    def _pick(self, count: int, scores: Floats) -> list[int]:
        """By expected improvement. Each pick lowers the doubt around it, which spreads the batch out."""
        expected, unit = self._model.predict(self._modelled, scores)

        def gains(rows: NDArray[np.intp], variance: Floats) -> Floats:
            doubt = BOLDNESS * unit * np.sqrt(np.maximum(variance, 1e-6))
            return _log_expected_gain(expected[rows] - float(scores.max()), doubt)

        untried = self._untried()
        promise = gains(untried, self._model.variance[untried])
        is_step = (self._codes != self._codes[:, self._modelled[scores.argmax()], None]).sum(
            axis=0, dtype=np.int16
        ) == 1
        near = is_step[untried]
        short = np.union1d(_top(untried, promise, SHORTLIST + count), _top(untried[near], promise[near], SHORTLIST))
        covariance, is_open, picks = self._model.covariance(short.tolist()), np.ones(len(short), bool), []
        for turn in range(len(self._asked), len(self._asked) + count):
            steps = is_open & is_step[short]
            allowed = steps if turn >= STEPS_FROM and turn % STEP_EVERY == STEP_EVERY - 1 and steps.any() else is_open
            index = int(np.where(allowed, gains(short, covariance.diagonal()), -np.inf).argmax())
            shared = covariance[index]
            covariance = covariance - np.outer(shared, shared / (max(shared[index], 0) + self._model.noise))
            is_open[index] = False
            picks.append(int(short[index]))
        return picks

    def _untried(self) -> NDArray[np.intp]:
        return np.delete(np.arange(self._size), self._asked)


def _top(rows: NDArray[np.intp], merits: Floats, count: int) -> NDArray[np.intp]:
    return rows if len(rows) <= count else rows[np.argpartition(-merits, count)[:count]]


def _scores(times: Sequence[float | None]) -> Floats:
    """Standardised speeds. Failures and the slower half all score alike: how bad a bad config is does not matter."""
    speeds = np.array([1 / time if time else 0.0 for time in times])
    working = speeds[speeds > 0]
    if len(working) and (median := np.median(working)) < working.max():
        speeds = np.maximum(speeds, median)
    if speeds.min() == speeds.max():
        return np.zeros_like(speeds)
    speeds /= speeds.max()
    scores: Floats = (speeds - speeds.mean()) / speeds.std()
    return scores


def _log_expected_gain(lead: Floats, doubt: Floats) -> Floats:
    """log E[max(0, N(lead, doubt²))]. NumPy has no erf, so the tail is a rational fit with the right limits."""
    z = lead / doubt
    size = np.abs(z)
    tail = -0.5 * z * z - np.log(math.sqrt(2 * math.pi) * (1 + size * (math.sqrt(math.pi / 2) + size)))
    gain: Floats = np.log(doubt) + np.where(z < 0, tail, np.log(size + np.exp(tail)))
    return gain
