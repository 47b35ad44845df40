"""A Gaussian process over a finite space of configs: what the search believes about those it has not tried."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelctl.spec.expr import Value

Floats = NDArray[np.floating]
Column = Sequence[Value | None]  # one tunable's value in each config; None where the config does not have it
Encoded = tuple[list[Value | None], NDArray[np.int32]]  # a column's distinct values, and each config's among them

MAX_LEVELS = 32  # numbers with more values than this are not told apart one by one
PRIOR_WEIGHT = 0.5  # of all the aspects together, before anything is learnt
PRIOR_WIDTH = 1.5  # of the logarithm of each weight
NOISE, MIN_NOISE = 0.01, 1e-3  # as shares of the variance
FIT_STEPS, FIT_RATE = 12, 0.3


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


class Surrogate:
    """A Matérn 3/2 kernel, with a weight for each aspect of each tunable that is learnt from the scores.

    The Cholesky factor grows by a row with each config, so that adding one costs a single pass over the space.
    """

    def __init__(self, columns: Sequence[Encoded]) -> None:
        parts = [table.astype(np.float32)[codes] for levels, codes in columns for table in _aspects(levels)]
        parts = parts or [np.zeros((len(columns[0][1]), 1), np.float32)]
        self._points = np.ascontiguousarray(np.hstack(parts).T)
        self._widths = [part.shape[1] for part in parts]
        self._prior = np.log([*[PRIOR_WEIGHT / len(parts)] * len(parts), NOISE])
        self._logs = self._prior.copy()  # of the weights, then of the noise
        self._basis: Floats  # the inverse of the Cholesky factor, times the kernel between its rows and every config
        self._whiten: Floats  # that inverse
        self._condition([])

    def fit(self, rows: Sequence[int], scores: Floats) -> None:
        """Learn the weights, by Adam on the marginal likelihood and a log-normal prior, and start again from `rows`."""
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
        self._condition(rows)

    def add(self, row: int) -> None:
        """That a config will be measured lowers the doubt around it, before its score is known."""
        count = self._count
        if count == len(self._basis):
            self._basis = np.vstack([self._basis, np.empty_like(self._basis)])
            self._whiten = np.pad(self._whiten, (0, count))
        known = self._basis[:count, row]
        pivot = float(np.sqrt(max(self.variance[row], 0) + self._noise))
        self._basis[count] = (self._kernel([row])[0] - known @ self._basis[:count]) / pivot
        self._whiten[count, :count] = -(known @ self._whiten[:count, :count]) / pivot
        self._whiten[count, count] = 1 / pivot
        self.variance -= self._basis[count] ** 2
        self._count += 1

    def predict(self, scores: Floats) -> tuple[Floats, float]:
        """From the scores of the rows so far: each config's expected score, and the unit of `variance`'s root."""
        count = len(scores)
        whitened, ones = self._whiten[:count, :count] @ scores, self._whiten[:count, :count].sum(axis=1)
        level = float(whitened @ ones / (ones @ ones))
        whitened -= level * ones
        return level + whitened.astype(np.float32) @ self._basis[:count], float(np.sqrt(np.mean(whitened**2)))

    def _condition(self, rows: Sequence[int]) -> None:
        count, size = len(rows), self._points.shape[1]
        self._noise = float(np.exp(self._logs[-1])) + MIN_NOISE
        stretch = np.repeat(np.sqrt(3 * np.exp(self._logs[:-1])), self._widths)
        self._scaled = self._points * stretch.astype(np.float32)[:, None]
        self._norms = np.einsum("ij,ij->j", self._scaled, self._scaled)
        kernel = self._kernel(rows)
        room = count + count // 4 + 16
        self._count, self._basis, self._whiten = count, np.empty((room, size), np.float32), np.zeros((room, room))
        # Worked out again in float64, where rounding cannot make it indefinite.
        reach = np.sqrt(_squared_distances(self._scaled[:, rows].astype(float)))
        factor = np.linalg.cholesky((1 + reach) * np.exp(-reach) + self._noise * np.eye(count))
        self._whiten[:count, :count] = np.linalg.inv(factor)
        np.matmul(self._whiten[:count, :count].astype(np.float32), kernel, out=self._basis[:count])
        self.variance: Floats = 1 - np.einsum("ij,ij->j", self._basis[:count], self._basis[:count])

    def _kernel(self, rows: Sequence[int]) -> Floats:
        reach: Floats = (-2 * self._scaled[:, rows].T) @ self._scaled
        reach += self._norms
        reach += self._norms[rows, None]
        np.sqrt(np.abs(reach, out=reach), out=reach)
        decay = np.exp(-reach)
        reach += 1
        reach *= decay
        return reach


def _squared_distances(points: Floats) -> Floats:
    norms = (points * points).sum(axis=0)
    distances: Floats = np.maximum(norms[:, None] + norms - 2 * points.T @ points, 0)
    return distances
