"""A Gaussian process over a finite space of configs: what the search believes about those it has not tried."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelctl.spec.expr.tree import Value

Floats = NDArray[np.floating]
Column = Sequence[Value | None]  # one tunable's value in each config; None where the config does not have it
Encoded = tuple[list[Value | None], NDArray[np.int32]]  # a column's distinct values, and each config's among them

MAX_LEVELS = 32  # numbers with more values than this are not told apart one by one
PRIOR_WEIGHT = 0.5  # of all the aspects together, before anything is learnt
PRIOR_WIDTH = 1.5  # of the logarithm of each weight
NOISE, MIN_NOISE = 0.01, 1e-3  # as shares of the variance
FIT_STEPS, FIT_RATE = 12, 0.3
BLOCK = 1 << 15  # elements of the kernel that are worked out together, so that they stay in the cache


def encode(column: Column) -> Encoded:
    index_of = {value: index for index, value in enumerate(dict.fromkeys(column))}
    return list(index_of), np.array([index_of[value] for value in column], np.int32)


def _aspects(levels: Sequence[Value | None]) -> list[Floats]:
    """The ways in which two values can differ: at all, in order, and in being a power of two.

    Each is a matrix with a row for each value, in which rows are at most 1 apart. Where values have an order, merely
    differing counts for half as much.
    """
    numbers = sorted(value for value in levels if isinstance(value, int | float))
    tables: list[Floats] = []
    if len(levels) > 1 and len(numbers) <= MAX_LEVELS:
        tables.append(np.eye(len(levels)) / np.sqrt(8 if len(numbers) > 2 else 2))
    if len(numbers) > 2:
        order: dict[Value | None, float] = {value: index / (len(numbers) - 1) for index, value in enumerate(numbers)}
        tables.append(np.array([[order.get(value, 0.5)] for value in levels]))
        powers = {value for value in numbers if isinstance(value, int) and value & (value - 1) == 0}
        if 0 < len(powers) < len(numbers):
            tables.append(np.array([[float(value in powers)] for value in levels]))
    return tables


class GaussianProcess:
    """A Matérn 3/2 kernel, with a weight for each aspect of each tunable that is learnt from the scores.

    The Cholesky factor grows with each batch, so that adding one costs a single pass over the space. `fit` comes first.
    """

    def __init__(self, columns: Sequence[Encoded]) -> None:
        parts = [table.astype(np.float32)[codes] for levels, codes in columns for table in _aspects(levels)]
        parts = parts or [np.zeros((len(columns[0][1]), 1), np.float32)]
        self._points = np.ascontiguousarray(np.hstack(parts).T)
        self._widths = [part.shape[1] for part in parts]
        self._prior = np.log([*[PRIOR_WEIGHT / len(parts)] * len(parts), NOISE])
        self._logs = self._prior.copy()  # of the weights, then of the noise
        # The inverse of the Cholesky factor, and that times the kernel between its rows and every config.
        self._whiten: Floats
        self._basis: Floats = np.empty((0, self._points.shape[1]), np.float32)

    def fit(self, rows: Sequence[int], scores: Floats) -> None:
        """Learn the weights, by Adam on the marginal likelihood and a log-normal prior, and forget the rows so far."""
        count = len(rows)
        parts = np.split(self._points[:, rows].astype(float), np.cumsum(self._widths)[:-1])
        gaps = np.array([_squared_distances(part).ravel() for part in parts])
        logs, first, second = self._logs, np.zeros_like(self._logs), np.zeros_like(self._logs)
        for step in range(1, FIT_STEPS + 1):
            weights = np.exp(logs)
            reach = np.sqrt(3 * weights[:-1] @ gaps).reshape(count, count)
            decay = np.exp(-reach)
            inverse = np.linalg.inv((1 + reach) * decay + (weights[-1] + MIN_NOISE) * np.eye(count))
            ones = inverse.sum(axis=0)
            inverse -= np.outer(ones, ones) / ones.sum()  # integrates out the constant mean
            pull = inverse @ scores
            slope = np.outer(pull, pull) * (count - 1) / max(float(pull @ scores), 1e-9) - inverse
            gradient = 0.5 * weights * np.append(-1.5 * (gaps @ (slope * decay).ravel()), np.trace(slope))
            gradient -= (logs - self._prior) / PRIOR_WIDTH**2
            first, second = 0.7 * first + 0.3 * gradient, 0.9 * second + 0.1 * gradient**2
            logs = logs + FIT_RATE * first / (1 - 0.7**step) / (np.sqrt(second / (1 - 0.9**step)) + 1e-6)
        self._logs = logs
        self._forget()

    def predict(self, rows: Sequence[int], scores: Floats) -> tuple[Floats, float]:
        """Each config's expected score, and the unit of the root of `variance`, which is brought up to date.

        `rows` are those of the last call since `fit`, and then at least one more.
        """
        old, new, added = len(self._whiten), len(rows), rows[len(self._whiten) :]
        if new > len(self._basis):
            grown = np.empty((max(2 * new, 256), len(self.variance)), np.float32)  # untouched rows take no memory
            grown[:old] = self._basis[:old]
            self._basis = grown
        known = self._basis[:old, added].T
        corner = np.linalg.inv(np.linalg.cholesky(self.covariance(added) + self.noise * np.eye(len(added))))
        self._whiten = np.block([[self._whiten, np.zeros((old, len(added)))], [-corner @ known @ self._whiten, corner]])

        whitened, ones = self._whiten @ scores, self._whiten.sum(axis=1)
        level = float(whitened @ ones / (ones @ ones))
        whitened = (whitened - level * ones).astype(np.float32)

        expected = np.full(len(self.variance), level, np.float32)
        across, narrow, step = self._scaled[:, added], corner.astype(np.float32), BLOCK // len(added) + 1
        both = np.vstack([known, whitened[:old]])  # the time goes into reading the basis, so it is read once
        for part in (slice(start, start + step) for start in range(0, len(expected), step)):
            block = _matern(across, self._scaled[:, part], self._norms[part])
            if old:
                explained = both @ self._basis[:old, part]
                block -= explained[:-1]
                expected[part] += explained[-1]
            self._basis[old:new, part] = block = narrow @ block
            expected[part] += whitened[old:] @ block
            self.variance[part] -= np.einsum("ij,ij->j", block, block)
        return expected, float(np.sqrt(np.mean(whitened**2)))

    def covariance(self, rows: Sequence[int]) -> Floats:
        """Of what is still unknown about these configs. In float64, so that rounding does not make it indefinite."""
        points, known = self._scaled[:, rows].astype(float), self._basis[: len(self._whiten), rows].astype(float)
        covariance: Floats = _matern(points, points, (points * points).sum(axis=0)) - known.T @ known
        return covariance

    def _forget(self) -> None:
        self.noise = float(np.exp(self._logs[-1])) + MIN_NOISE
        stretch = np.repeat(np.sqrt(3 * np.exp(self._logs[:-1])), self._widths)
        self._scaled = self._points * stretch.astype(np.float32)[:, None]
        self._norms = np.einsum("ij,ij->j", self._scaled, self._scaled)
        self._whiten = np.zeros((0, 0))
        self.variance: Floats = np.ones(len(self._norms), np.float32)


def _matern(some: Floats, others: Floats, norms_of_others: Floats) -> Floats:
    reach: Floats = (-2 * some.T) @ others
    reach += norms_of_others
    reach += (some * some).sum(axis=0)[:, None]
    np.sqrt(np.abs(reach, out=reach), out=reach)
    decay = np.exp(-reach)
    reach += 1
    reach *= decay
    return reach


def _squared_distances(points: Floats) -> Floats:
    norms = (points * points).sum(axis=0)
    distances: Floats = np.maximum(norms[:, None] + norms - 2 * points.T @ points, 0)
    return distances
