"""This is the search strategy: Bayesian optimisation in batches.

It knows a config only as a row of a table with a column for each tunable, and knows its time only when told.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelctl.tuner.search.gaussian_process import Column, Floats, GaussianProcess, encode

BATCH = 4  # the fewest configs that are worth proposing at once
INITIAL_CONFIGS = 8  # configs that are tried before the model is used
# The model's weights are learnt again whenever the results have grown by a factor, which is larger once they settle.
EARLY_GROWTH, SETTLED, LATE_GROWTH = 1.3, 50, 2.0
MAX_MODELLED = 320  # results that the model holds; its cost grows with their cube
EXPLORATION = 1.5  # widens the model's deviations, which are too narrow for the peaks of alignment and occupancy
SHORTLIST = 96  # the most promising configs, which a batch is chosen from
# The model can be confident and wrong, so now and then a config must differ from the best in just one tunable.
NEIGHBOURS_FROM, NEIGHBOUR_EVERY = 24, 4


class BayesianSearch:
    """This chooses which configs to measure next, from the times of those measured so far.

    Every row that `ask` returns must be passed to `tell` before the next `ask`. The same seed and times give the same
    rows.
    """

    def __init__(
        self, columns: Sequence[Column], seed: int = 0, starts: Sequence[int] = (), guide: Column | None = None
    ) -> None:
        """Start a search that tries the rows `starts` first.

        `guide` is an estimate of each row's time, which is trusted as far as the measurements bear it out.
        """
        self._random = np.random.default_rng(seed)
        self._times: dict[int, float | None] = {}
        self._asked: list[int] = []
        self._modelled: list[int] = []
        self.extend(columns, guide)
        shuffled = self._random.permutation(self._size)[:INITIAL_CONFIGS].tolist()
        self._initial = list(dict.fromkeys([*starts, *shuffled]))[: max(INITIAL_CONFIGS, len(starts))]

    def extend(self, columns: Sequence[Column], guide: Column | None = None) -> None:
        """Replace the space with one that has the same rows as before, followed by more."""
        encoded = [encode(column) for column in columns]
        self._codes = np.array([codes for _, codes in encoded])
        self._size = len(columns[0])
        self._model = GaussianProcess([*encoded, encode(guide)] if guide else encoded)
        self._refit_at = 0.0

    def ask(self, count: int) -> list[int]:
        """Return at most `count` rows that were not yet tried, or none once the space is exhausted."""
        before = len(self._asked)
        count = min(count, self._size - before)
        if before < len(self._initial):
            self._asked += self._initial[before : before + count]
            self._modelled = self._asked.copy()
        elif count > 0:
            self._propose(count)
        return self._asked[before:]

    def tell(self, row: int, time: float | None) -> None:
        """Record a row's time, which is positive and in any unit, or None for a config that failed."""
        self._times[row] = time

    def _propose(self, count: int) -> None:
        """Add `count` rows to those asked for, refitting the model first if that is due."""
        if len(self._modelled) > MAX_MODELLED:
            fastest_first = sorted(self._asked, key=lambda row: self._times[row] or math.inf)
            kept = MAX_MODELLED // 4
            self._modelled = (
                fastest_first[:kept] + self._random.choice(fastest_first[kept:], kept, replace=False).tolist()
            )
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
        """Return the `count` rows with the greatest expected improvement.

        Each pick lowers the variance of similar configs, which spreads the batch out.
        """
        expected, unit = self._model.predict(self._modelled, scores)

        def log_improvement(rows: NDArray[np.intp], variance: Floats) -> Floats:
            deviation = EXPLORATION * unit * np.sqrt(np.maximum(variance, 1e-6))
            return _log_expected_improvement(expected[rows] - float(scores.max()), deviation)

        untried = self._untried()
        improvement = log_improvement(untried, self._model.variance[untried])
        is_neighbour = (self._codes != self._codes[:, self._modelled[scores.argmax()], None]).sum(
            axis=0, dtype=np.int16
        ) == 1
        near = is_neighbour[untried]
        shortlist = np.union1d(
            _top(untried, improvement, SHORTLIST + count), _top(untried[near], improvement[near], SHORTLIST)
        )
        covariance, available, picks = self._model.covariance(shortlist.tolist()), np.ones(len(shortlist), bool), []
        for position in range(len(self._asked), len(self._asked) + count):
            neighbours = available & is_neighbour[shortlist]
            allowed = (
                neighbours
                if position >= NEIGHBOURS_FROM
                and position % NEIGHBOUR_EVERY == NEIGHBOUR_EVERY - 1
                and neighbours.any()
                else available
            )
            index = int(np.where(allowed, log_improvement(shortlist, covariance.diagonal()), -np.inf).argmax())
            shared = covariance[index]
            covariance = covariance - np.outer(shared, shared / (max(shared[index], 0) + self._model.noise))
            available[index] = False
            picks.append(int(shortlist[index]))
        return picks

    def _untried(self) -> NDArray[np.intp]:
        return np.delete(np.arange(self._size), self._asked)


def _top(rows: NDArray[np.intp], values: Floats, count: int) -> NDArray[np.intp]:
    """Return the `count` rows with the largest values, in no particular order."""
    return rows if len(rows) <= count else rows[np.argpartition(-values, count)[:count]]


def _scores(times: Sequence[float | None]) -> Floats:
    """Return the speeds, standardised. Failures and the slower half score alike, as only good configs matter."""
    speeds = np.array([1 / time if time else 0.0 for time in times])
    working = speeds[speeds > 0]
    if len(working) and (median := np.median(working)) < working.max():
        speeds = np.maximum(speeds, median)
    if speeds.min() == speeds.max():
        return np.zeros_like(speeds)
    speeds /= speeds.max()
    scores: Floats = (speeds - speeds.mean()) / speeds.std()
    return scores


def _log_expected_improvement(mean: Floats, deviation: Floats) -> Floats:
    """Return log E[max(0, X)] for a normal X with this mean and standard deviation.

    NumPy has no erf, so the tail is a rational approximation with the right limits.
    """
    z = mean / deviation
    size = np.abs(z)
    tail = -0.5 * z * z - np.log(math.sqrt(2 * math.pi) * (1 + size * (math.sqrt(math.pi / 2) + size)))
    gain: Floats = np.log(deviation) + np.where(z < 0, tail, np.log(size + np.exp(tail)))
    return gain
