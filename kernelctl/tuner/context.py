"""This module holds what all the jobs of a tuning run share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import Plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space, defaults
from kernelctl.spec.tables.folders import folder_to_write, table_folders
from kernelctl.spec.target import GpuModel
from kernelctl.tuner.candidates import MAX_EXPLAINED, SpaceFilter
from kernelctl.tuner.evaluators.base import Backend
from kernelctl.tuner.options import TuneOptions
from kernelctl.tuner.progress import Progress
from kernelctl.tuner.search.budget import Budget
from kernelctl.tuner.search.loop import SAMPLE, SearchLoop, Trial
from kernelctl.tuner.search.warm_start import WarmStart

MAX_EXHAUSTIVE = 1_000_000  # configs of one problem, without a budget


@dataclass(frozen=True)
class TuneContext:
    """A `TuneContext` has a run's GPU model, options and compilers, and the backend that measures or estimates."""

    gpu: GpuModel
    options: TuneOptions
    pool: CompilerPool
    backend: Backend
    progress: Progress
    budget: Budget | None = None
    read_with: tuple[Path, ...] = ()  # the folders of tables that lookup will read, if they are not the usual ones

    @cached_property
    def folder(self) -> Path:
        """Return the folder of tables that the run writes."""
        return folder_to_write(self.options.tables)

    @cached_property
    def warm_start(self) -> WarmStart:
        return WarmStart([self.folder, *(self.read_with or table_folders(to_create=self.folder))])

    @cached_property
    def space_filter(self) -> SpaceFilter:
        return SpaceFilter(self.options.fast, self.options.variants)

    def plans(self, case: Case) -> tuple[Space, dict[Candidate, Plan]]:
        """Return the case's space, and the plans of its configs. If the budget cannot reach all, they are a sample."""
        space, budget = self.space_filter.space(case), self.budget
        if not budget and space.size > MAX_EXHAUSTIVE:
            raise InputError(f"{case}: {space.size:,} configs are too many to try them all; give a --budget")
        limit = None if not budget or space.size <= budget.count <= MAX_EXHAUSTIVE else SAMPLE
        return space, dict(space.draw(limit)) or dict(space.draw(MAX_EXPLAINED))

    def search(
        self, case: Case, space: Space, plans: dict[Candidate, Plan], first: list[Candidate], trial: Trial, ends: float
    ) -> None:
        """Try every config, starting with `first`. Under a budget, try those that the search asks for until `ends`."""
        if self.budget:
            known = [*first, *self.warm_start.near(case, space), *defaults(case.manifest, case.gpu.target)]
            SearchLoop(case, space, plans, self.pool, self.budget, self.backend.each_config).run(known, trial, ends)
        else:
            list(self.backend.each_config(trial, sorted(plans, key=lambda candidate: candidate not in first)))
