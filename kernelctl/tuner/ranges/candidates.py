"""This module says which configs compete over a range, and at which of its points."""

from collections.abc import Collection, Iterable

import numpy as np

from kernelctl.errors import InputError
from kernelctl.measure.results import Fault
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.spec.space import Space, defaults, fast_substitute
from kernelctl.tuner.candidates import SpaceFilter
from kernelctl.tuner.evaluators.base import ConfigFilter
from kernelctl.tuner.ranges.size_grid import Mask, SizeGrid

MAX_CONFIGS = 5_000  # over a whole range, without a budget
SAMPLE_OF_A_SIZE = 30  # with one; enough to show which sizes have configs of their own


class RangeCandidates:
    """`RangeCandidates` holds a mask for each config, of the points where it may win."""

    def __init__(self, grid: SizeGrid, space_filter: SpaceFilter) -> None:
        self._grid, self._space_filter = grid, space_filter
        self._defaults = defaults(grid.manifest, grid.cases[0].gpu.target)
        self._legal: dict[Candidate, Mask] = {}
        self.allowed: dict[Candidate, Mask] = {}
        self.faults: dict[Candidate, Fault] = {}  # a config that fails at any point is used at none
        self.end = len(grid.sizes)  # the points from here on are given up

    def admit_all(self, is_sample: bool = False) -> None:
        """Admit all sizes' configs, or a sample of each size's. Raise InputError if there are none or too many."""
        grid, space_filter = self._grid, self._space_filter
        found: dict[Candidate, None] = {}
        for case in (grid.cases[point] for point in grid.log_spaced(8)):
            space = Space(case, space_filter.fast, space_filter.variants_of(case))
            found |= dict.fromkeys(space.configs(SAMPLE_OF_A_SIZE if is_sample else MAX_CONFIGS + 1))
            if len(found) > MAX_CONFIGS and not is_sample:
                raise InputError(f"{grid}: more than {MAX_CONFIGS:,} configs are too many; give a --budget")
        self.admit(found)
        if not any(mask.any() for mask in self.allowed.values()):
            space_filter.space(grid.cases[-1])  # raises an error that says why

    def admit(self, configs: Iterable[Candidate]) -> None:
        """Let each config compete where the manifest's `consider` holds, and a default wherever it is legal."""
        always = [fast_substitute(each, self._space_filter.fast) for each in self._defaults]
        for config in configs:
            if config not in self._legal:
                self._legal[config], is_considered = self._grid.masks(config)
                self.allowed[config] = self._legal[config] & (is_considered | (config in always))

    def restrict(self, admits: ConfigFilter) -> None:
        self.allowed = {config: mask for config, mask in self.allowed.items() if admits(config)}

    def keep(self, configs: Collection[Candidate]) -> None:
        """Let only these configs compete, and wherever they are legal."""
        self.admit(configs)
        self.allowed = {config: self._legal[config].copy() for config in configs if config not in self.faults}

    def strike(self, config: Candidate, fault: Fault) -> None:
        self.faults.setdefault(config, fault)
        self.allowed.pop(config, None)

    def plans(self, point: int, configs: Iterable[Candidate]) -> dict[Candidate, Plan]:
        """Return the plans of those of the configs that still compete and are legal at the point."""
        plans = {}
        for config in configs:
            try:
                if config in self.allowed:
                    plans[config] = make_plan(self._grid.cases[point], config)
            except IllegalConfig:  # by a limit that the masks do not cover, such as TMA's
                self.allowed[config][point] = False
        return plans

    def default_at(self, point: int) -> Candidate | None:
        return next((config for config in self._defaults if config in self._legal and self._legal[config][point]), None)

    def last_points(self, but: Collection[Candidate]) -> dict[Candidate, int]:
        """Return the last point at which each config competes, the highest first, leaving out those in `but`."""
        points = {c: np.flatnonzero(mask[: self.end]) for c, mask in self.allowed.items() if c not in but}
        last = {config: int(own[-1]) for config, own in points.items() if len(own)}
        return dict(sorted(last.items(), key=lambda pair: -pair[1]))

    def search_points(self) -> list[int]:
        """Return a point at each doubling, and more for the configs that compete only between those."""
        points = self._grid.log_spaced(1)
        while left := self.last_points({config for config, mask in self.allowed.items() if mask[points].any()}):
            points.append(self.next_to_time(left)[0])
        return sorted(points)

    def next_to_time(self, last_points: dict[Candidate, int]) -> tuple[int, list[Candidate]]:
        """Return a point, and the configs to time there, of those that compete about as far up as any.

        The point is the smallest round size at which nearly the most of them compete.
        """
        sizes = self._grid.sizes
        highest = sizes[max(last_points.values())]
        configs = [config for config, last in last_points.items() if 2 * sizes[last] > highest]
        counts = np.sum([self.allowed[config][: self.end] for config in configs], axis=0)
        crowded = np.flatnonzero(counts >= 0.9 * counts.max())
        near = crowded[4 * sizes[crowded] >= sizes[crowded[-1]]].tolist()
        point = next((point for point in self._grid.log_spaced(1) if point in near), near[-1])
        return point, [config for config in configs if self.allowed[config][point]]
