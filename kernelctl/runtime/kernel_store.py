"""This module says where a kernel's configs and cubins come from: the compiler, or a bundle."""

import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.request import RequestBuilder, compiler_for
from kernelctl.errors import KernelctlError
from kernelctl.runtime.entry_check import check_entry, launchable
from kernelctl.runtime.select.lookup import Lookup
from kernelctl.runtime.select.selector import Selection
from kernelctl.spec.manifest.model import Candidate, Manifest, Problem, Variant
from kernelctl.spec.plan import CompileUnit
from kernelctl.spec.problem import Case
from kernelctl.spec.space import undecided
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import GpuModel

MAX_FAILED_BUILDS = 8  # in one lookup; past that, the source is at fault and not the config
RUNNERS_UP = 3
MAX_PRELOADED_CHOICES = 8  # combinations; past that, preload() covers the default and the tuned ones


class KernelStore(ABC):
    """A `KernelStore` gives one kernel's config for a case, together with its cubins."""

    def __init__(self, manifest: Manifest, tables: Sequence[Table], lookup: Lookup) -> None:
        self.manifest, self.tables, self.lookup = manifest, tables, lookup
        self._warned: set[str] = set()
        self._tuned = lookup.tables.gpus()

    @abstractmethod
    def usable_targets(self, gpu: GpuModel) -> Collection[str]:
        """Return the targets that there may be cubins for."""

    def as_run(self, gpu: GpuModel) -> GpuModel:
        """Return a GPU with the target whose cubins it gets, which for an sm86 card may be sm80."""
        return gpu.running(self.usable_targets(gpu), self._tuned)

    @abstractmethod
    def compiler(self, target: str, variant: Variant) -> str:
        """Return the version of the compiler that a variant's cubins come from."""

    @abstractmethod
    def cubin(self, unit: CompileUnit) -> Cubin | CompileFailure:
        """Return a unit's cubin, or the reason why there is none."""

    @abstractmethod
    def choices(self, gpu: GpuModel, given: Problem) -> Iterable[Problem]:
        """Return the sets of compile-time choices to preload, of those that agree with `given`."""

    def choose(self, case: Case, gpu: GpuModel, sms: int | None) -> tuple[Selection, list[Cubin]]:
        """Return the best choice that compiles and then fits the GPU, and its cubins."""
        failures: dict[Candidate, str] = {}
        if (gpu := self.as_run(gpu)).target != case.gpu.target:
            case = replace(case, gpu=replace(case.gpu, target=gpu.target))
        try:
            for choice in self.lookup.selections(case, gpu, sms):
                built = launchable(choice.plan, self.cubin, case.gpu)
                if not isinstance(built, str):
                    for candidate, reason in failures.items():
                        self._warn(str(candidate), f"{case}: passing over {candidate}: {reason}")
                    if choice.source == "borrowed" and choice.entry:
                        self._warn(gpu.name, f"{case}: using a config {choice.reason}; run `kernelctl tune` here")
                    plan, cubins = built
                    return replace(choice, plan=plan), cubins
                failures[choice.candidate] = built
                if len(failures) == MAX_FAILED_BUILDS:
                    break
        except KernelctlError:
            if not failures:
                raise
        candidate, reason = next(iter(failures.items()))
        raise KernelctlError(f"{case}: {candidate}: {reason}")

    def explain(self, problem: Problem, gpu: GpuModel, sms: int | None) -> dict[str, Any]:
        """Return what a call would run and why, as `kernelctl lookup --json` prints it."""
        case = Case.nominal(self.manifest, problem, gpu.capped(sms))
        case.check_contract()
        asked = {"kernel": self.manifest.name, "problem": dict(problem), "gpu": gpu.name}
        if case.is_empty:
            nothing = {"variant": None, "config": None, "source": "default", "reason": "empty outputs need no launch"}
            return {**asked, **nothing, "stale": False, "stale_reason": None, "workspace_bytes": 0}
        choice, _ = self.choose(case, gpu, sms)
        why = choice.entry and check_entry(self.manifest, choice.entry, self.cubin, self.compiler).fault
        size = choice.plan.workspace_bytes
        answer = {**asked, **choice.to_json(), "stale": why is not None, "stale_reason": why, "workspace_bytes": size}
        return answer | (self._prediction(case, gpu, sms, choice) if choice.predicted_us else {})

    def _prediction(self, case: Case, gpu: GpuModel, sms: int | None, choice: Selection) -> dict[str, Any]:
        """Return a fitted selector's predicted time for its choice, and the configs that it ranks next."""
        rows: list[dict[str, Any]] = []
        with suppress(KernelctlError):
            later = itertools.dropwhile(
                lambda each: each.candidate != choice.candidate, self.lookup.selections(case, gpu, sms)
            )
            for each in itertools.islice(later, RUNNERS_UP + 1):
                if not each.predicted_us or each.reason != choice.reason:
                    break
                rows.append({**each.candidate.to_json(), "predicted_us": float(f"{each.predicted_us:.4g}")})
        return {"predicted_us": rows[0]["predicted_us"], "runners_up": rows[1:]}

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class JitStore(KernelStore):
    """A `JitStore` compiles each config when it is first needed."""

    def __init__(
        self,
        manifest: Manifest,
        tables: Sequence[Table],
        compile_deadline: float | None = None,
        plain: Lookup | None = None,
    ) -> None:
        """`plain` is the lookup of the kernel that this one specialises."""
        super().__init__(manifest, tables, Lookup(manifest, tables, plain=plain))
        self._requests = RequestBuilder(deadline=compile_deadline)
        self._built: dict[CompileUnit, Cubin | CompileFailure] = {}
        if plain and not self._tuned:  # it borrows the plain kernel's configs, which are for one target
            self._tuned = plain.tables.gpus()

    def usable_targets(self, gpu: GpuModel) -> Collection[str]:
        return self.manifest.usable_targets(gpu)

    def compiler(self, target: str, variant: Variant) -> str:
        return compiler_for(target, variant)

    def choices(self, gpu: GpuModel, given: Problem) -> Iterator[Problem]:
        manifest = self.manifest
        lists = {name: [given[name]] if name in given else manifest.problem[name].choices for name in manifest.choices}
        if math.prod(map(len, lists.values())) <= MAX_PRELOADED_CHOICES:
            rows = list(itertools.product(*lists.values()))
        else:
            tuned = ({**manifest.choices_of(e.problem), **given} for table in self.tables for e in table.all_entries)
            rows = [tuple(values[0] for values in lists.values()), *(tuple(each.values()) for each in tuned)]
        for row in dict.fromkeys(rows):
            choices = dict(zip(lists, row, strict=True))
            if undecided(manifest.require, choices) is not None:
                yield choices

    def cubin(self, unit: CompileUnit) -> Cubin | CompileFailure:
        if unit not in self._built:
            self._built[unit] = self._requests.build(unit)
        return self._built[unit]
