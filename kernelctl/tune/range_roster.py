"""Which configs compete over a range, and at which of its points."""

from collections.abc import Collection, Iterable

import numpy as np

from kernelctl.errors import InputError
from kernelctl.measure.results import Fault
from kernelctl.spec.manifest import Candidate
from kernelctl.spec.plan import Illegal, Plan, make_plan
from kernelctl.spec.space import Space, defaults, stand_in
from kernelctl.tune.field import Subset
from kernelctl.tune.job import Admits
from kernelctl.tune.terrain import Mask, Terrain

MAX_CONFIGS = 5_000  # over a whole range, without a budget
SAMPLE_OF_A_SIZE = 30  # with one; enough to show which sizes have configs of their own


class Roster:
    def __init__(self, terrain: Terrain, subset: Subset) -> None:
        self._terrain, self._subset = terrain, subset
        self._defaults = defaults(terrain.manifest, terrain.cases[0].gpu.target)
        self._legal: dict[Candidate, Mask] = {}
        self.allowed: dict[Candidate, Mask] = {}  # where each competes
        self.faults: dict[Candidate, Fault] = {}  # one that fails anywhere is trusted nowhere
        self.reach = len(terrain.sizes)  # the points from here on are given up

    def admit_all(self, is_sample: bool = False) -> None:
        terrain, subset = self._terrain, self._subset
        found: dict[Candidate, None] = {}
        for case in (terrain.cases[point] for point in terrain.ladder(8)):
            space = Space(case, subset.fast, subset.variants_of(case))
            found |= dict.fromkeys(space.sieved(SAMPLE_OF_A_SIZE if is_sample else MAX_CONFIGS + 1))
            if len(found) > MAX_CONFIGS and not is_sample:
                raise InputError(f"{terrain}: more than {MAX_CONFIGS:,} configs are too many; give a --budget")
        self.admit(found)
        if not any(mask.any() for mask in self.allowed.values()):
            subset.space(terrain.cases[-1])  # says why

    def admit(self, configs: Iterable[Candidate]) -> None:
        """Each competes where the manifest's `consider` holds, and a default wherever it is legal."""
        always = [stand_in(each, self._subset.fast) for each in self._defaults]
        for config in configs:
            if config not in self._legal:
                self._legal[config], is_worthy = self._terrain.reach(config)
                self.allowed[config] = self._legal[config] & (is_worthy | (config in always))

    def hold(self, admits: Admits) -> None:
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
                    plans[config] = make_plan(self._terrain.cases[point], config)
            except Illegal:  # by a limit that the terrain does not know, such as TMA's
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
        rungs = self._terrain.ladder(1)
        while tops := self.tops({config for config, mask in self.allowed.items() if mask[rungs].any()}):
            rungs.append(self.debut(tops)[0])
        return sorted(rungs)

    def debut(self, tops: dict[Candidate, int]) -> tuple[int, list[Candidate]]:
        """The configs that reach about as high as any, and the smallest round size where nearly the most can meet."""
        sizes = self._terrain.sizes
        highest = sizes[max(tops.values())]
        front = [config for config, top in tops.items() if 2 * sizes[top] > highest]
        counts = np.sum([self.allowed[config][: self.reach] for config in front], axis=0)
        crowded = np.flatnonzero(counts >= 0.9 * counts.max())
        near = crowded[4 * sizes[crowded] >= sizes[crowded[-1]]].tolist()
        point = next((point for point in self._terrain.ladder(1) if point in near), near[-1])
        return point, [config for config in front if self.allowed[config][point]]
