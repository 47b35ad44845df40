"""This is a Gaussian process over a finite space of configs, which predicts the scores of those not yet tried."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelctl.spec.expr.tree import Value

Floats = NDArray[np.floating]
Column = Sequence[Value | None]  # one tunable's value in each config; None where the config does not have it
Encoded = tuple[list[Value | None], NDArray[np.int32]]  # a column's distinct values, and each config's index

MAX_LEVELS = 32  # numbers with more values than this are not told apart one by one
PRIOR_WEIGHT = 0.5  # the sum of the features' weights, before anything is learnt
PRIOR_WIDTH = 1.5  # the standard deviation of the logarithm of each weight
NOISE, MIN_NOISE = 0.01, 1e-3  # as shares of the variance
FIT_STEPS, FIT_RATE = 12, 0.3
BLOCK = 1 << 15  # elements of the kernel that are worked out together, so that they stay in the cache


def encode(column: Column) -> Encoded:
    """Return a column's distinct values, and the index of each config's value among them."""
    index_of = {value: index for index, value in enumerate(dict.fromkeys(column))}
    return list(index_of), np.array([index_of[value] for value in column], np.int32)


def _features(levels: Sequence[Value | None]) -> list[Floats]:
    """Return the features of one tunable: which value it has, that value's rank, and whether it is a power of two.

    Each feature is a matrix with a row for each value, in which rows are at most 1 apart. Where the values have an
    order, merely being different counts for half as much.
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
    """This is a Gaussian process with a Matérn 3/2 kernel, which learns a weight for each feature of each tunable.

    The Cholesky factor grows with each batch, so adding one costs a single pass over the space. Call `fit` before
    `predict`.
    """

    def __init__(self, columns: Sequence[Encoded]) -> None:
        parts = [table.astype(np.float32)[codes] for levels, codes in columns for table in _features(levels)]
        parts = parts or [np.zeros((len(columns[0][1]), 1), np.float32)]
        self._points = np.ascontiguousarray(np.hstack(parts).T)
        self._widths = [part.shape[1] for part in parts]
        self._prior = np.log([*[PRIOR_WEIGHT / len(parts)] * len(parts), NOISE])
        self._log_weights = self._prior.copy()  # of the weights, then of the noise
        # The inverse of the Cholesky factor, and that times the kernel between its rows and every config.
        self._whiten: Floats
        self._basis: Floats = np.empty((0, self._points.shape[1]), np.float32)

    def fit(self, rows: Sequence[int], scores: Floats) -> None:
        """Learn the weights by Adam, from the marginal likelihood and a log-normal prior, and reset the posterior."""
        count = len(rows)
        parts = np.split(self._points[:, rows].astype(float), np.cumsum(self._widths)[:-1])
        squared = np.array([_squared_distances(part).ravel() for part in parts])
        log_weights, momentum, mean_square = (
            self._log_weights,
            np.zeros_like(self._log_weights),
            np.zeros_like(self._log_weights),
        )
        for step in range(1, FIT_STEPS + 1):
            weights = np.exp(log_weights)
            distance = np.sqrt(3 * weights[:-1] @ squared).reshape(count, count)
            decay = np.exp(-distance)
            inverse = np.linalg.inv((1 + distance) * decay + (weights[-1] + MIN_NOISE) * np.eye(count))
            ones = inverse.sum(axis=0)
            inverse -= np.outer(ones, ones) / ones.sum()  # integrates out the constant mean
            alpha = inverse @ scores
            slope = np.outer(alpha, alpha) * (count - 1) / max(float(alpha @ scores), 1e-9) - inverse
            gradient = 0.5 * weights * np.append(-1.5 * (squared @ (slope * decay).ravel()), np.trace(slope))
            gradient -= (log_weights - self._prior) / PRIOR_WIDTH**2
            momentum, mean_square = 0.7 * momentum + 0.3 * gradient, 0.9 * mean_square + 0.1 * gradient**2
            log_weights = log_weights + FIT_RATE * momentum / (1 - 0.7**step) / (
                np.sqrt(mean_square / (1 - 0.9**step)) + 1e-6
            )
        self._log_weights = log_weights
        self._reset_posterior()

    def predict(self, rows: Sequence[int], scores: Floats) -> tuple[Floats, float]:
        """Return each config's expected score, and the factor that turns the root of `variance` into a deviation.

        This also updates `variance`. `rows` must be those of the last call since `fit`, followed by at least one more.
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
        mean = float(whitened @ ones / (ones @ ones))
        whitened = (whitened - mean * ones).astype(np.float32)

        expected = np.full(len(self.variance), mean, np.float32)
        new_points, corner32, step = self._scaled[:, added], corner.astype(np.float32), BLOCK // len(added) + 1
        both = np.vstack([known, whitened[:old]])  # the time goes into reading the basis, so it is read once
        for part in (slice(start, start + step) for start in range(0, len(expected), step)):
            block = _matern(new_points, self._scaled[:, part], self._norms[part])
            if old:
                explained = both @ self._basis[:old, part]
                block -= explained[:-1]
                expected[part] += explained[-1]
            self._basis[old:new, part] = block = corner32 @ block
            expected[part] += whitened[old:] @ block
            self.variance[part] -= np.einsum("ij,ij->j", block, block)
        return expected, float(np.sqrt(np.mean(whitened**2)))

    def covariance(self, rows: Sequence[int]) -> Floats:
        """Return the posterior covariance of these configs, in float64 so that rounding cannot make it indefinite."""
        points, known = self._scaled[:, rows].astype(float), self._basis[: len(self._whiten), rows].astype(float)
        covariance: Floats = _matern(points, points, (points * points).sum(axis=0)) - known.T @ known
        return covariance

    def _reset_posterior(self) -> None:
        """Apply the current weights, and drop the rows that `predict` has taken in."""
        self.noise = float(np.exp(self._log_weights[-1])) + MIN_NOISE
        scale = np.repeat(np.sqrt(3 * np.exp(self._log_weights[:-1])), self._widths)
        self._scaled = self._points * scale.astype(np.float32)[:, None]
        self._norms = np.einsum("ij,ij->j", self._scaled, self._scaled)
        self._whiten = np.zeros((0, 0))
        self.variance: Floats = np.ones(len(self._norms), np.float32)


def _matern(some: Floats, others: Floats, norms_of_others: Floats) -> Floats:
    """Return the Matérn 3/2 kernel between two sets of scaled points, which are columns."""
    distance: Floats = (-2 * some.T) @ others
    distance += norms_of_others
    distance += (some * some).sum(axis=0)[:, None]
    np.sqrt(np.abs(distance, out=distance), out=distance)
    decay = np.exp(-distance)
    distance += 1
    distance *= decay
    return distance


def _squared_distances(points: Floats) -> Floats:
    """Return the squared distance between every two columns."""
    norms = (points * points).sum(axis=0)
    distances: Floats = np.maximum(norms[:, None] + norms - 2 * points.T @ points, 0)
    return distances
