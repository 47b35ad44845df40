"""Which configs compete over a range, and at which of its points."""

from collections.abc import Collection, Iterable

import numpy as np

from kernelctl.errors import InputError
from kernelctl.measure.results import Fault
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import IllegalConfig, Plan, make_plan
from kernelctl.spec.space import Space, defaults, fast_substitute
from kernelctl.tuner.candidates import SpaceFilter
from kernelctl.tuner.job import ConfigFilter
from kernelctl.tuner.ranges.size_grid import Mask, SizeGrid

MAX_CONFIGS = 5_000  # over a whole range, without a budget
SAMPLE_OF_A_SIZE = 30  # with one; enough to show which sizes have configs of their own


class RangeCandidates:
    def __init__(self, size_grid: SizeGrid, space_filter: SpaceFilter) -> None:
        self._size_grid, self._space_filter = size_grid, space_filter
        self._defaults = defaults(size_grid.manifest, size_grid.cases[0].gpu.target)
        self._legal: dict[Candidate, Mask] = {}
        self.allowed: dict[Candidate, Mask] = {}  # where each competes
        self.faults: dict[Candidate, Fault] = {}  # one that fails anywhere is trusted nowhere
        self.reach = len(size_grid.sizes)  # the points from here on are given up

    def admit_all(self, is_sample: bool = False) -> None:
        size_grid, space_filter = self._size_grid, self._space_filter
        found: dict[Candidate, None] = {}
        for case in (size_grid.cases[point] for point in size_grid.ladder(8)):
            space = Space(case, space_filter.fast, space_filter.variants_of(case))
            found |= dict.fromkeys(space.sieved(SAMPLE_OF_A_SIZE if is_sample else MAX_CONFIGS + 1))
            if len(found) > MAX_CONFIGS and not is_sample:
                raise InputError(f"{size_grid}: more than {MAX_CONFIGS:,} configs are too many; give a --budget")
        self.admit(found)
        if not any(mask.any() for mask in self.allowed.values()):
            space_filter.space(size_grid.cases[-1])  # says why

    def admit(self, configs: Iterable[Candidate]) -> None:
        """Each competes where the manifest's `consider` holds, and a default wherever it is legal."""
        always = [fast_substitute(each, self._space_filter.fast) for each in self._defaults]
        for config in configs:
            if config not in self._legal:
                self._legal[config], is_worthy = self._size_grid.reach(config)
                self.allowed[config] = self._legal[config] & (is_worthy | (config in always))

    def hold(self, admits: ConfigFilter) -> None:
        self.allowed = {config: mask for config, mask in self.allowed.items() if admits(config)}

    def keep(self, configs: Collection[Candidate]) -> None:
        """Only these compete, and they do wherever they are legal."""
        self.admit(configs)
        self.allowed = {config: self._legal[config].copy() for config in configs if config not in self.faults}

    def strike(self, config: Candidate, fault: Fault) -> None:
        self.faults.setdefault(config, fault)
        self.allowed.pop(config, None)

    def plans(self, point: int, configs: Iterable[Candidate]) -> dict[Candidate, Plan]:
        plans = {}
        for config in configs:
            try:
                if config in self.allowed:
                    plans[config] = make_plan(self._size_grid.cases[point], config)
            except IllegalConfig:  # by a limit that the terrain does not know, such as TMA's
                self.allowed[config][point] = False
        return plans

    def default_at(self, point: int) -> Candidate | None:
        return next((config for config in self._defaults if config in self._legal and self._legal[config][point]), None)

    def tops(self, but: Collection[Candidate]) -> dict[Candidate, int]:
        """The last point of each of the others, the highest first."""
        points = {c: np.flatnonzero(mask[: self.reach]) for c, mask in self.allowed.items() if c not in but}
        tops = {config: int(own[-1]) for config, own in points.items() if len(own)}
        return dict(sorted(tops.items(), key=lambda pair: -pair[1]))

    def rungs(self) -> list[int]:
        """Each doubling, and further points for the configs that compete only between."""
        rungs = self._size_grid.ladder(1)
        while tops := self.tops({config for config, mask in self.allowed.items() if mask[rungs].any()}):
            rungs.append(self.debut(tops)[0])
        return sorted(rungs)

    def debut(self, tops: dict[Candidate, int]) -> tuple[int, list[Candidate]]:
        """The configs that reach about as high as any, and the smallest round size where nearly the most can meet."""
        sizes = self._size_grid.sizes
        highest = sizes[max(tops.values())]
        front = [config for config, top in tops.items() if 2 * sizes[top] > highest]
        counts = np.sum([self.allowed[config][: self.reach] for config in front], axis=0)
        crowded = np.flatnonzero(counts >= 0.9 * counts.max())
        near = crowded[4 * sizes[crowded] >= sizes[crowded[-1]]].tolist()
        point = next((point for point in self._size_grid.ladder(1) if point in near), near[-1])
        return point, [config for config in front if self.allowed[config][point]]
