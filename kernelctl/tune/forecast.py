"""Every config's time at every point of a range, from its outline and the few points where it was timed.

All times are logarithms. What a config's outline misses is taken to drift like a random walk, so it is interpolated
between its measurements, and doubt grows with the distance from them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kernelctl.spec.manifest import Candidate
from kernelctl.tune.terrain import Curve, Mask, Terrain

DRIFT = 0.03  # how far a config may stray from its outline while the size doubles
HORIZON = 3.0  # in doublings; further away, other things may limit a config, and doubt grows much faster
PADDING_WAY = 8.0  # the doublings that it counts for when a tile goes from full to empty
WORTH_A_LOOK = 0.02  # a gain that is possible and larger than this is measured
# What a further entry must save, in squared loss times doublings: 1% over half a doubling, or 4% over a 32nd of one.
ENTRY_PRICE = 5e-5
INCUMBENT_EDGE = 0.015  # so that noise alone does not rewrite a table
WIDEST_POINT = 1 / 8  # in doublings; or else noise would give each of the smallest sizes an entry


@dataclass
class Track:
    """One config."""

    outline: Curve
    way: Curve  # rising; how far each point is from the first, in doublings
    misses: dict[int, float] = field(default_factory=dict)  # at the points where it was timed
    time: Curve = field(init=False)
    variance: Curve = field(init=False)

    def learn(self, point: int, time: float) -> None:
        self.misses[point] = time - self.outline[point]
        points = sorted(self.misses)
        known = self.way[points]
        self.time = self.outline + np.interp(self.way, known, [self.misses[each] for each in points])
        fenced, place = np.concatenate([[-np.inf], known, [np.inf]]), np.searchsorted(known, self.way)
        with np.errstate(divide="ignore"):
            gap = 1 / (1 / (self.way - fenced[place]) + 1 / (fenced[place + 1] - self.way))
        self.variance = DRIFT**2 * gap * (1 + (gap / HORIZON) ** 3)


class Piece(NamedTuple):
    first: int
    last: int
    config: Candidate


class Forecast:
    def __init__(self, terrain: Terrain, incumbents: Mapping[Candidate, Mask]) -> None:
        """`incumbents` says where the table has each config now."""
        self._terrain, self._incumbents = terrain, incumbents
        self.tracks: dict[Candidate, Track] = {}
        self.weights = np.minimum(np.diff(np.log2(terrain.sizes), prepend=-np.inf), WIDEST_POINT)

    def learn(self, point: int, times: Mapping[Candidate, float], occupancy: Callable[[Candidate], int]) -> None:
        """Microseconds that were measured together, of which only the ratios count: the card's speed drifts."""
        logs = {config: math.log(us) for config, us in times.items()}
        known = sorted((c for c in logs if c in self.tracks), key=logs.__getitem__)[:8]
        level = np.median([logs[c] - self.tracks[c].time[point] for c in known]) if known else 0
        for config, time in logs.items():
            if config not in self.tracks:
                self.tracks[config] = Track(self._terrain.outline(config, occupancy(config)), self._way(config))
            self.tracks[config].learn(point, time - level)

    def _way(self, config: Candidate) -> Curve:
        """Doublings of the size count, and so does each change in how much of the tiles is padding."""
        sizes = self._terrain.sizes
        padding = 1 - sizes / self._terrain.padded(config)
        steps = np.diff(np.log2(sizes), prepend=0) + PADDING_WAY * np.abs(np.diff(padding**2, prepend=0))
        return np.cumsum(steps)

    def outlook(self, allowed: Mapping[Candidate, Mask], points: slice) -> "Outlook":
        configs = [config for config in self.tracks if config in allowed]
        tracks = [self.tracks[config] for config in configs]
        # A last row that is allowed nowhere saves treating the lack of configs apart.
        times, variances = np.full((2, len(configs) + 1, len(self.weights)), [[[np.inf]], [[0]]])
        for row, (config, track) in enumerate(zip(configs, tracks, strict=True)):
            np.copyto(times[row, points], track.time[points], where=allowed[config][points])
            if config in self._incumbents:
                times[row, self._incumbents[config]] -= INCUMBENT_EDGE
            variances[row] = track.variance
        return Outlook(configs, times, variances, self.weights)


class Outlook:
    """The forecast for some configs, each where it is allowed. Rows are configs, and columns are points."""

    def __init__(self, configs: list[Candidate], times: Curve, variances: Curve, weights: Curve) -> None:
        self.configs, self._weights = configs, weights
        best = times.argmin(axis=0), np.arange(times.shape[1])
        self.is_served = np.isfinite(times[best])
        self.losses = times - np.where(self.is_served, times[best], 0)
        # How much faster than the favourite each might be.
        self._hopes = 2 * np.sqrt(variances + variances[best]) - self.losses
        self._hopes[best] = np.where(self.is_served, 0, -np.inf)
        self.doubts: Curve = self._hopes.max(axis=0)

    def loss_with(self, configs: Sequence[Candidate]) -> float:
        wanted = set(configs)
        least = self.losses[[*(config in wanted for config in self.configs), True]].min(axis=0)
        return float(np.average(least[self.is_served], weights=self._weights[self.is_served]))

    def rivals(self, point: int) -> list[Candidate]:
        """The favourite, and then those that might beat it, the likeliest first."""
        rows = np.flatnonzero(self._hopes[:, point] >= 0)
        ranks = {row: (self.losses[row, point] > 0, -self._hopes[row, point]) for row in rows.tolist()}
        return [self.configs[row] for row in sorted(ranks, key=ranks.__getitem__)]

    def pieces(self) -> list[Piece]:
        """The division that costs least, in losses and entries. Points that no config serves are left out."""
        costs = self.losses**2 * self._weights
        totals, starts = np.full(len(costs), np.inf), np.zeros(len(costs), int)
        endings: list[Piece | None] = []  # for each point, the last piece of the best division that ends there
        for point, is_served in enumerate(self.is_served):
            anew = (totals.min() if endings and endings[-1] else 0) + ENTRY_PRICE
            starts[totals > anew] = point
            totals = np.minimum(totals, anew) + costs[:, point]
            row = int(totals.argmin())
            endings.append(Piece(int(starts[row]), point, self.configs[row]) if is_served else None)
        pieces, point = [], len(endings) - 1
        while point >= 0:
            piece = endings[point]
            pieces += [piece] if piece else []
            point = (piece.first if piece else point) - 1
        return pieces[::-1]
