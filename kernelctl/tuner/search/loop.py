"""This module spends a budget on one case. It compiles and tries the configs that the search asks for, in batches."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait

from kernelctl.compiler.pool import CompilerPool
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space, neighbours
from kernelctl.tuner.cost.estimate import guessed_us
from kernelctl.tuner.search.bayesian import BayesianSearch
from kernelctl.tuner.search.budget import Budget
from kernelctl.tuner.search.gaussian_process import Column

SAMPLE = 12_000  # configs; a larger space is sampled, and the sample grows around each new best
FROM_COST_MODEL = 3

Trial = Callable[[Candidate], float | None]  # a config's time, or None if it fails
MapFunction = Callable[
    [Callable[[Candidate], object], Iterable[Candidate]], Iterable[object]
]  # `map`, maybe on many GPUs


class SearchLoop:
    """A `SearchLoop` connects a `BayesianSearch`, which knows only numbers, to the compilers and an evaluator."""

    def __init__(
        self,
        case: Case,
        space: Space,
        plans: dict[Candidate, Plan],
        pool: CompilerPool,
        budget: Budget,
        map_configs: MapFunction = map,
    ) -> None:
        """`plans` is the space or a sample of it, and gains every config that is added to the sample."""
        self._case, self._space, self._plans, self._pool, self._budget = case, space, plans, pool, budget
        self._map_configs = map_configs
        self._guesses: list[float | None] = []
        self._times: dict[Candidate, float | None] = {}

    def run(self, starts: Sequence[Candidate], trial: Trial, ends: float) -> None:
        """Search until `ends`. If no config works by then, go on until one does or the whole budget is spent."""
        self._plans |= self._space.among(starts)
        starts = [candidate for candidate in dict.fromkeys(starts) if candidate in self._plans]
        is_sample = self._space.size > SAMPLE
        if (self._space.size if is_sample else len(self._plans)) <= self._budget.count < math.inf:
            self._try(list(dict.fromkeys([*starts, *self._plans])), trial, ends)
            return
        configs = list(self._plans)
        columns, guide = self._describe(configs)
        cheapest = sorted((guess, row) for row, guess in enumerate(self._guesses) if guess is not None)
        opening = [*map(configs.index, starts), *(row for _, row in cheapest[:FROM_COST_MODEL])]
        search = BayesianSearch(columns, starts=opening, guide=guide)
        while rows := search.ask(int(min(self._budget.batch, self._budget.count - len(self._times)))):
            if not self._try([configs[row] for row in rows], trial, ends):
                return
            for row in rows:
                search.tell(row, self._times[configs[row]])
            if is_sample:
                best = min(self._times, key=lambda candidate: self._times[candidate] or math.inf)
                self._plans |= dict(self._space.among(c for c in neighbours(best) if c not in self._plans))
                if len(self._plans) > len(configs):
                    configs = list(self._plans)
                    search.extend(*self._describe(configs))

    def _try(self, batch: list[Candidate], trial: Trial, ends: float) -> bool:
        """Try a batch of configs, and return False if the time ran out."""
        compiling = [[self._pool.submit(step.unit) for step in self._plans[c].steps] for c in batch]

        def in_time() -> Iterator[Candidate]:
            for candidate, cubins in zip(batch, compiling, strict=True):
                left = (ends if any(list(self._times.values())) else self._budget.ends) - time.monotonic()
                if left <= 0 or wait(cubins, None if math.isinf(left) else left).not_done:
                    return
                yield candidate

        def record(candidate: Candidate) -> None:
            self._times[candidate] = trial(candidate)

        return len(list(self._map_configs(record, in_time()))) == len(batch)

    def _describe(self, configs: list[Candidate]) -> tuple[list[Column], Column]:
        """Return a column for the variant and for each name of a param, and the cost model's guesses."""
        self._guesses += [guessed_us(self._case, c, self._plans[c]) for c in configs[len(self._guesses) :]]
        names = dict.fromkeys(name for variant in dict.fromkeys(c.variant for c in configs) for name in variant.params)
        columns: list[Column] = [[candidate.config.get(name) for candidate in configs] for name in names]
        return [[candidate.variant.name for candidate in configs], *columns], self._guesses
