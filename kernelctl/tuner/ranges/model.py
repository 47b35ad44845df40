"""This module predicts every config's time over a range, from a prior and the few points where it was timed.

All times are logarithms. A prior is the curve that the manifest's arithmetic gives. Its residual is a Gaussian process.
That is alike where tiles and waves are equally full, so one time also tells about the same place in the next wave.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernelctl.spec.manifest.model import Candidate
from kernelctl.tuner.ranges.size_grid import Curve, Mask, SizeGrid

NOISE = 0.004  # of one brief timing
SCATTER = 0.05  # how far a config differs from its prior at unlike points
UNLIKENESS = np.array([0.1, 1.2, 0.8])  # for each doubling of the size, share of padding, and log of the time per row
TREND, TREND_DOUBLINGS = 0.3, 7  # a slow drift on top, as what limits a config changes
COMMON_DRIFT = 0.1  # the most, for each doubling, that is put down to an error that all priors share
DEVIATIONS = 3  # what counts as possible; the errors have long tails
WORTH_MEASURING = 0.07  # a gain that is possible and larger than this is measured
# What a further entry must save, in squared loss times doublings: 1% over half a doubling, or 4% over a 32nd of one.
ENTRY_PRICE = 5e-5
CLOSE = 0.01  # a config that is within this of the favourite is a rival, however sure its time
INCUMBENT_EDGE = 0.015  # so that noise alone does not rewrite a table
WIDEST_POINT = 1 / 8  # in doublings; or else noise would give each of the smallest sizes an entry


class ConfigModel:
    """A `ConfigModel` predicts one config's `time` and its `variance` at each point, once it has learnt a time."""

    def __init__(self, prior: Curve, sizes: Curve, padding: Curve) -> None:
        self._prior, self._doublings = prior, np.log2(sizes)
        self._traits = (UNLIKENESS[:, None] * [self._doublings, padding, prior - np.log(sizes)]).astype(np.float32)
        self.residuals: dict[int, float] = {}  # at the points where it was timed

    def learn(self, point: int, time: float) -> None:
        self.residuals[point] = time - self._prior[point]
        points, residuals = list(self.residuals), np.array(list(self.residuals.values()))
        unlike = np.abs(self._traits[:, points, None] - self._traits[:, None]).sum(axis=0)
        apart = (self._doublings[points, None] - self._doublings) / TREND_DOUBLINGS
        # The 1 is for the prior's unknown factor.
        covariance = 1 + SCATTER**2 * np.exp(-unlike, dtype=float) + TREND**2 * np.exp(-(apart**2) / 2)
        weights = np.linalg.solve(covariance[:, points] + NOISE**2 * np.eye(len(points)), covariance)
        self.time: Curve = self._prior + residuals.mean() + (residuals - residuals.mean()) @ weights
        self.variance: Curve = (1 + SCATTER**2 + TREND**2 - (weights * covariance).sum(axis=0)).clip(0)
        self.variance[points] = 0  # there is no more to learn there


class Segment(NamedTuple):
    """A `Segment` is a run of points with one winner."""

    first: int
    last: int
    config: Candidate


class RangeModel:
    """A `RangeModel` has a `ConfigModel` for each config that has been timed."""

    def __init__(self, grid: SizeGrid, incumbents: Mapping[Candidate, Mask]) -> None:
        """`incumbents` says where the table has each config now."""
        self._grid, self._incumbents = grid, incumbents
        self.config_models: dict[Candidate, ConfigModel] = {}
        self._levels: dict[int, float] = {}  # by point
        self.weights = np.minimum(np.diff(np.log2(grid.sizes), prepend=-np.inf), WIDEST_POINT)

    def learn(self, point: int, times: Mapping[Candidate, float], occupancy: Callable[[Candidate], int]) -> None:
        """Learn times, in microseconds, that were measured together at one point."""
        logs, sizes = {config: math.log(us) for config, us in times.items()}, self._grid.sizes
        if logs and point not in self._levels:
            self._levels[point] = self._level(point, logs)
        for config, time in logs.items():
            if config not in self.config_models:
                prior, padded = self._grid.prior(config, occupancy(config)), self._grid.padded(config)
                self.config_models[config] = ConfigModel(prior, sizes, 1 - sizes / padded)
            self.config_models[config].learn(point, time - self._levels[point])

    def _level(self, point: int, logs: Mapping[Candidate, float]) -> float:
        """Return the error that all priors share at a point, which changes only slowly.

        A sudden surprise is the timed configs' own, even if they agree, since favourites tend to be alike.
        """
        if not self._levels:
            return 0
        doublings, points = np.log2(self._grid.sizes), sorted(self._levels)
        expected = np.interp(doublings[point], doublings[points], [self._levels[each] for each in points])
        leeway = NOISE + COMMON_DRIFT * np.abs(doublings[points] - doublings[point]).min()
        errors = [
            time - self.config_models[config].time[point]
            for config, time in logs.items()
            if config in self.config_models
        ]
        return float(np.clip(np.median(errors or [expected]), expected - leeway, expected + leeway))

    def predictions(self, allowed: Mapping[Candidate, Mask], points: slice) -> "Predictions":
        configs = [config for config in self.config_models if config in allowed]
        config_models = [self.config_models[config] for config in configs]
        # A last row that is allowed nowhere saves treating the lack of configs apart.
        times, variances = np.full((2, len(configs) + 1, len(self.weights)), [[[np.inf]], [[0]]])
        for row, (config, config_model) in enumerate(zip(configs, config_models, strict=True)):
            np.copyto(times[row, points], config_model.time[points], where=allowed[config][points])
            if config in self._incumbents:
                times[row, self._incumbents[config]] -= INCUMBENT_EDGE
            variances[row] = config_model.variance
        return Predictions(configs, times, variances, self.weights)


class Predictions:
    """`Predictions` holds some configs' predicted losses, with a row for each config and a column for each point."""

    def __init__(self, configs: list[Candidate], times: Curve, variances: Curve, weights: Curve) -> None:
        self.configs, self._weights = configs, weights
        best = times.argmin(axis=0), np.arange(times.shape[1])
        self.is_served = np.isfinite(times[best])
        self.losses = times - np.where(self.is_served, times[best], 0)
        # How much faster than the favourite each might be.
        self._possible_gains = DEVIATIONS * np.sqrt(variances + variances[best]) - self.losses
        self._possible_gains[best] = np.where(self.is_served, 0, -np.inf)
        self.doubts: Curve = self._possible_gains.max(axis=0)

    def loss_with(self, configs: Sequence[Candidate]) -> float:
        """Return the mean loss over the range if only these configs may win."""
        wanted = set(configs)
        least = self.losses[[*(config in wanted for config in self.configs), True]].min(axis=0)
        return float(np.average(least[self.is_served], weights=self._weights[self.is_served]))

    def rivals(self, point: int) -> list[Candidate]:
        """Return the favourite, and then those that might beat it, the likeliest first."""
        rows = np.flatnonzero((self._possible_gains[:, point] > WORTH_MEASURING / 3) | (self.losses[:, point] < CLOSE))
        ranks = {row: (self.losses[row, point] > 0, -self._possible_gains[row, point]) for row in rows.tolist()}
        return [self.configs[row] for row in sorted(ranks, key=ranks.__getitem__)]

    def segments(self) -> list[Segment]:
        """Return the division that costs least in losses and entries. Points that no config serves are left out."""
        costs = self.losses**2 * self._weights
        totals, starts = np.full(len(costs), np.inf), np.zeros(len(costs), int)
        endings: list[Segment | None] = []  # for each point, the last segment of the best division that ends there
        for point, is_served in enumerate(self.is_served):
            anew = (totals.min() if endings and endings[-1] else 0) + ENTRY_PRICE
            starts[totals > anew] = point
            totals = np.minimum(totals, anew) + costs[:, point]
            row = int(totals.argmin())
            endings.append(Segment(int(starts[row]), point, self.configs[row]) if is_served else None)
        segments, point = [], len(endings) - 1
        while point >= 0:
            segment = endings[point]
            segments += [segment] if segment else []
            point = (segment.first if segment else point) - 1
        return segments[::-1]
