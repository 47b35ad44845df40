"""This module is tuning as a function. It checks the options, opens the GPUs, journal and compilers, and tunes."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kernelctl.api.gpus import open_runner_pools, parse_devices
from kernelctl.api.named_gpu import named_gpu, named_or_local_gpu
from kernelctl.api.tuning_target import group_by_target
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError
from kernelctl.measure.devices import GpuFilter
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.spec.manifest.model import Manifest
from kernelctl.spec.tables.folders import folder_to_write, table_folders
from kernelctl.spec.target import GpuModel
from kernelctl.spec.workload import Task, resolve_kernels, resolve_tasks
from kernelctl.threads import parallel_all
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.evaluators.base import Backend
from kernelctl.tuner.evaluators.estimating import EstimatingBackend
from kernelctl.tuner.evaluators.measuring import MeasuringBackend
from kernelctl.tuner.journal import Journal
from kernelctl.tuner.options import TuneOptions
from kernelctl.tuner.progress import Progress
from kernelctl.tuner.result import TuneResult, restriction_costs
from kernelctl.tuner.search.budget import Budget
from kernelctl.tuner.stale import stale_tasks
from kernelctl.tuner.table_update import TableUpdate
from kernelctl.tuner.tuner import Tuner
from kernelctl.wording import counted

_MEASURES_ALL = "--max-kernels measures every problem, so --stale, estimates and a time budget do not apply"


@dataclass
class TuneRun:
    """A `TuneRun` holds the results of tuning on one GPU model, and the tables that they went into."""

    gpu: GpuModel
    options: TuneOptions
    is_measured: bool
    results: list[TuneResult]
    tables: list[TableUpdate]
    effort: dict[str, Any] = field(default_factory=dict)  # counts of cubins, the seconds, and each GPU's share

    def to_json(self) -> dict[str, Any]:
        run = {"gpu": self.gpu.name, "target": self.gpu.target, "timing": "gpu" if self.is_measured else "model"}
        costs = {"cap": restriction_costs(self.results)} if self.options.max_kernels else {}
        if invariant := [result for result in self.results if result.batch_invariant]:
            costs["batch_invariant"] = restriction_costs(invariant)
        rejected = [{"kernel": t.manifest.name, **row} for t in self.tables for row in t.findings.to_json()]
        rows = [result.to_json() for result in self.results]
        return {**run, **self.effort, **costs, "rejected": rejected, "rows": rows}


def tune(
    subjects: Sequence[str],
    problems: Sequence[str] = (),
    options: TuneOptions | None = None,
    progress: Progress | None = None,
    resolved: tuple[list[Manifest], list[Task]] | None = None,
    read_with: Sequence[Path] = (),
) -> list[TuneRun]:
    """Find the best config for each problem, and merge it into the tables. Return a run for each model of GPU.

    A subject is a kernel or a workload. A kernel takes its problems from `problems`, such as ["m=1,16", "n=4096"].
    Only a cluster can have several models of GPU. `resolved` has the kernels of a `stale` run and the tasks of any
    other, if the caller has made them from the subjects itself. `read_with` has the folders of tables that the
    kernel is known to read, which decide the fallbacks to verify.
    """
    started, options, progress = time.monotonic(), options or TuneOptions(), progress or Progress()
    budget = None if options.budget is None else Budget.parse(options.budget, started, options.jobs)
    _check(subjects, problems, options)
    folder = folder_to_write(options.tables)
    folders = [folder, *table_folders(to_create=folder)]
    manifests, tasks = resolved or (
        (resolve_kernels(subjects, table_folders([folder])), [])
        if options.stale
        else ([], resolve_tasks(subjects, problems))
    )
    if options.max_kernels and budget and math.isinf(budget.count) and not all(task.region for task in tasks):
        raise InputError(_MEASURES_ALL)
    named = named_gpu(options.target, options.gpu, folders)

    with ExitStack() as stack:
        wanted, devices = GpuFilter(named, bool(options.gpu)), parse_devices(options.devices)
        runner_pools = open_runner_pools(
            options.timing,
            wanted,
            options.cluster,
            devices,
            options.deadline,
            progress.message,
            stack,
            options.allow_unencrypted,
        )
        journal = stack.enter_context(Journal(options.fresh)) if runner_pools else None
        pool = stack.enter_context(CompilerPool(options.jobs, options.debug, options.compile_deadline))

        def tune_on(runners: RunnerPool | None) -> list[TuneRun]:
            backend: Backend
            if runners and journal:
                gpu, backend = runners.card.gpu, MeasuringBackend(runners, journal, pool, options.thorough)
            else:
                gpu, backend = (
                    named or named_or_local_gpu(None, None, folders, progress.message),
                    EstimatingBackend(pool),
                )
                gpu = gpu if options.gpu else replace(gpu, name=gpu.target)
            groups = group_by_target(gpu, [*manifests, *(task.manifest for task in tasks)], folder, options.target)
            runs = []
            for model, kernels in groups.items():
                context = TuneContext(model, options, pool, backend, progress, budget, tuple(read_with))
                tuner, to_refresh = Tuner(context), [manifest for manifest in manifests if manifest in kernels]
                its_tasks = stale_tasks(context, to_refresh) or [task for task in tasks if task.manifest in kernels]
                if options.stale:
                    progress.message(f"{counted(len(its_tasks), 'stale entry', 'stale entries')} for {model.name}")
                results = tuner.run(its_tasks)
                tuner.verify_tables(to_refresh)
                runs.append(TuneRun(model, options, bool(runners), results, list(tuner.tables.values())))
            return runs

        runs_by_pool = (
            parallel_all(tune_on, runner_pools) if len(runner_pools) > 1 else [tune_on(next(iter(runner_pools), None))]
        )

    effort = {"compiled": pool.compiled, "cubins": pool.distinct(), "seconds": round(time.monotonic() - started, 2)}
    for index, runs in enumerate(runs_by_pool):
        for run in runs:
            run.effort = effort | {"workers": runner_pools[index].to_json() if runner_pools else []}
    return [run for runs in runs_by_pool for run in runs]


def _check(subjects: Sequence[str], problems: Sequence[str], options: TuneOptions) -> None:
    """Raise InputError for options that do not go together."""
    if not subjects and not options.stale:
        raise InputError("name a kernel or a workload, as in `kernelctl tune gemm -p m=16 -p n=4096 -p k=4096`")
    if options.stale and problems:
        raise InputError("--stale takes its problems from the tables, so -p does not apply")
    if options.max_kernels and (options.stale or options.timing != "gpu"):
        raise InputError(_MEASURES_ALL)
    if options.devices and options.timing == "model":
        raise InputError("--timing model uses no GPU, so --devices does not apply")
    if options.cluster is not None and (options.devices or options.timing != "gpu"):
        raise InputError("--cluster measures on all of the cluster's GPUs, so --devices and --timing do not apply")
