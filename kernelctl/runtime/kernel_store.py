"""Where a kernel's configs and cubins come from: sources and tables here, or a bundle."""

import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.request import RequestBuilder, compiler_for
from kernelctl.errors import KernelctlError
from kernelctl.runtime.entry_check import check_entry, launchable
from kernelctl.runtime.select.lookup import Lookup, Selection
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem
from kernelctl.spec.plan import CompileUnit
from kernelctl.spec.problem import Case
from kernelctl.spec.space import defaults, legal_for_some_size, open_requirements, undecided
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import GpuModel

MAX_FAILED_BUILDS = 8  # in one lookup; past that, the source is at fault and not the config
MAX_PRELOADED_CHOICES = 8  # combinations; past that, preload() covers the default and the tuned ones


class KernelStore(ABC):
    def __init__(self, manifest: Manifest, tables: Sequence[Table]) -> None:
        self.manifest, self.tables = manifest, tables
        self.lookup = Lookup(manifest, tables, lambda case: self.fallbacks(case.problem, case.gpu), self._spares)
        self._warned: set[str] = set()

    @abstractmethod
    def compiler(self, target: str) -> str:
        """The version that the cubins come from."""

    @abstractmethod
    def cubin(self, unit: CompileUnit) -> Cubin | CompileFailure: ...

    @abstractmethod
    def fallbacks(self, problem: Problem, gpu: GpuModel) -> Iterable[Candidate]:
        """Configs of which one is legal for any size that any config is legal for, the defaults first."""

    @abstractmethod
    def choices(self, gpu: GpuModel, given: Problem) -> Iterable[Problem]:
        """The sets of compile-time choices to preload, of those that agree with `given`."""

    def _spares(self, case: Case) -> Iterable[Candidate]:
        return ()

    def choose(self, case: Case, gpu: GpuModel, sms: int | None) -> tuple[Selection, list[Cubin]]:
        """The best choice that builds, and fits the GPU once built."""
        failures: dict[Candidate, str] = {}
        try:
            for choice in self.lookup.choices(case, gpu, sms):
                built = launchable(choice.plan, self.cubin, case.gpu)
                if not isinstance(built, str):
                    for candidate, reason in failures.items():
                        self._warn(str(candidate), f"{case}: passing over {candidate}: {reason}")
                    if choice.source == "borrowed" and choice.entry:
                        self._warn(gpu.name, f"{case}: using a config {choice.reason}; run `kernelctl tune` here")
                    return choice, built
                failures[choice.candidate] = built
                if len(failures) == MAX_FAILED_BUILDS:
                    break
        except KernelctlError:
            if not failures:
                raise
        candidate, reason = next(iter(failures.items()))
        raise KernelctlError(f"{case}: {candidate}: {reason}")

    def explain(self, problem: Problem, gpu: GpuModel, sms: int | None) -> dict[str, Any]:
        case = Case.nominal(self.manifest, problem, gpu.capped(sms))
        case.check_contract()
        asked = {"kernel": self.manifest.name, "problem": dict(problem), "gpu": gpu.name}
        if case.is_empty:
            nothing = {"variant": None, "config": None, "source": "default", "reason": "empty outputs need no launch"}
            return {**asked, **nothing, "stale": False, "stale_reason": None, "workspace_bytes": 0}
        choice, _ = self.choose(case, gpu, sms)
        verdict = (
            check_entry(self.manifest, choice.entry, self.cubin, self.compiler(gpu.target)) if choice.entry else None
        )
        why = verdict.fault if verdict else None
        size = choice.plan.workspace_bytes
        return {**asked, **choice.to_json(), "stale": why is not None, "stale_reason": why, "workspace_bytes": size}

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class JitStore(KernelStore):
    """Compiles a config when it is first needed."""

    def __init__(self, manifest: Manifest, tables: Sequence[Table], compile_deadline: float | None = None) -> None:
        super().__init__(manifest, tables)
        self._jobs = RequestBuilder(deadline=compile_deadline)
        self._built: dict[CompileUnit, Cubin | CompileFailure] = {}

    def compiler(self, target: str) -> str:
        return compiler_for(target)

    def choices(self, gpu: GpuModel, given: Problem) -> Iterator[Problem]:
        manifest = self.manifest
        lists = {name: [given[name]] if name in given else manifest.problem[name].choices for name in manifest.choices}
        if math.prod(map(len, lists.values())) <= MAX_PRELOADED_CHOICES:
            rows = list(itertools.product(*lists.values()))
        else:
            tuned = ({**manifest.choices_of(e.problem), **given} for table in self.tables for e in table.entries)
            rows = [tuple(values[0] for values in lists.values()), *(tuple(each.values()) for each in tuned)]
        for row in dict.fromkeys(rows):
            choices = dict(zip(lists, row, strict=True))
            if undecided(manifest.require, choices) is not None:
                yield choices

    def cubin(self, unit: CompileUnit) -> Cubin | CompileFailure:
        if unit not in self._built:
            self._built[unit] = self._jobs.build(unit)
        return self._built[unit]

    def fallbacks(self, problem: Problem, gpu: GpuModel) -> Iterator[Candidate]:
        # A config is needed only if it asks less of a call than each one before it does.
        covered: list[frozenset[object]] = []
        for candidate in itertools.chain(*self._by_preference(problem, gpu)):
            if self.lookup.batch_invariant and candidate.order is None:
                continue
            asks = open_requirements(self.manifest, candidate, problem, gpu)
            if asks is not None and not any(earlier <= asks for earlier in covered):
                yield candidate
                covered.append(asks)
                if not asks:
                    return

    def _spares(self, case: Case) -> Iterable[Candidate]:
        """With a compiler at hand, any config can step in when a fallback does not build or its grid is too large."""
        return itertools.chain(*self._by_preference(case.problem, case.gpu))

    def _by_preference(self, problem: Problem, gpu: GpuModel) -> list[Iterable[Candidate]]:
        return [defaults(self.manifest, gpu.target), legal_for_some_size(self.manifest, problem, gpu)]
