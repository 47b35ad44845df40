import math
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click

from kernelctl.api.gpus import open_runner_pools, parse_devices
from kernelctl.cli import options
from kernelctl.cli.output import note, print_json
from kernelctl.cli.tune_display import Display, failures_by_cause, summarise
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError, KernelctlError
from kernelctl.measure.devices import GpuFilter
from kernelctl.measure.local_runner import DEADLINE
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.spec.target import GpuModel
from kernelctl.spec.workload import resolve_kernels, resolve_tasks
from kernelctl.threads import parallel_all
from kernelctl.tuner.candidates import SpaceFilter
from kernelctl.tuner.job import OUT_OF_TIME, TuneOptions
from kernelctl.tuner.journal import Journal
from kernelctl.tuner.result import TuneResult, costs
from kernelctl.tuner.search.budget import Budget
from kernelctl.tuner.stale import stale_tasks
from kernelctl.tuner.tuner import Tuner


class _Run(NamedTuple):
    """For one model of GPU. Only a cluster has several."""

    gpu: GpuModel
    runner_pool: RunnerPool | None
    outcomes: list[TuneResult]

    def to_json(self, pool: CompilerPool, seconds: float, is_capped: bool) -> dict[str, object]:
        gpu, runner_pool, outcomes = self
        run = {
            "gpu": gpu.name,
            "target": gpu.target,
            "timing": "gpu" if runner_pool else "model",
            "compiled": pool.compiled,
        }
        effort = {
            "cubins": pool.distinct(),
            "seconds": round(seconds, 2),
            "workers": runner_pool.to_json() if runner_pool else [],
        }
        capped = {"cap": costs(outcomes)} if is_capped else {}
        if invariant := [outcome for outcome in outcomes if outcome.batch_invariant]:
            capped["batch_invariant"] = costs(invariant)
        return {**run, **effort, **capped, "rows": [outcome.to_json() for outcome in outcomes]}


@click.command("tune")
@click.argument("subjects", nargs=-1, metavar="[KERNEL or WORKLOAD]...")
@options.problem
@click.option(
    "--tables",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the winners go.  [default: $KERNELCTL_TABLES, or profiles/tables]",
)
@click.option(
    "--timing",
    type=click.Choice(["gpu", "model", "auto"], case_sensitive=False),
    default="gpu",
    show_default=True,
    help="Measure on the GPU, estimate without one, or measure if there is one.",
)
@options.target
@options.gpu
@options.fast
@options.variants
@click.option(
    "--budget",
    "allowance",
    metavar="N or TIME",
    help="Search, trying at most N configs for each problem, or for a total time such as 90s, 5m or 1h.",
)
@click.option(
    "--max-kernels",
    type=click.IntRange(min=1),
    metavar="N",
    help="Use at most N configs for each kernel: those that lose least over its problems.",
)
@click.option(
    "--batch-invariant",
    is_flag=True,
    help="Keep to one order of summation, so that a row's bits do not depend on the batch.",
)
@click.option("--fresh", is_flag=True, help="Measure again what the journal already has.")
@click.option("--stale", is_flag=True, help="Tune only the entries whose cubin or launch has changed.")
@click.option("--thorough", is_flag=True, help="Time every config in full, instead of dropping losers early.")
@click.option(
    "--deadline",
    type=click.FloatRange(0, 86400, min_open=True),
    default=DEADLINE,
    show_default=True,
    help="Seconds that one config may take.",
)
@click.option("--devices", metavar="all or LIST", help="Measure on several local GPUs of one model.  [default: 0]")
@click.option(
    "--cluster", metavar="ADDRESS", help="Measure on the GPUs of a Dask cluster, such as tls://10.0.0.1:8786."
)
@click.option("--allow-unencrypted", is_flag=True, help="Let --cluster use plain TCP to reach another machine.")
@options.sms
@options.jobs
@click.option("--debug", is_flag=True, help="Turn on device asserts and printing, dump mismatches, write no table.")
@options.as_json
def command(
    subjects: tuple[str, ...],
    values: tuple[str, ...],
    tables: Path | None,
    timing: str,
    target: str | None,
    gpu_name: str | None,
    fast: bool,
    variants: tuple[str, ...],
    allowance: str | None,
    max_kernels: int | None,
    batch_invariant: bool,
    fresh: bool,
    stale: bool,
    thorough: bool,
    deadline: float,
    devices: str | None,
    cluster: str | None,
    allow_unencrypted: bool,
    sms: int | None,
    jobs: int | None,
    debug: bool,
    as_json: bool,
) -> None:
    """Find the best config for each problem, and merge it into the tables.

    A kernel is a built-in name or a folder, and takes its problems from -p. A workload is a built-in name or a YAML
    file. One size may be a range, as in -p m=1..16384. Each config is checked against the kernel's reference
    before it is timed.
    """
    started = time.monotonic()
    budget = None if allowance is None else Budget.parse(allowance, started, jobs)
    folder = options.tables_to_write(tables)
    if not subjects and not stale:
        raise InputError("name a kernel or a workload, as in `kernelctl tune gemm -p m=16 -p n=4096 -p k=4096`")
    if stale and values:
        raise InputError("--stale takes its problems from the tables, so -p does not apply")
    if max_kernels and (stale or timing != "gpu" or (budget and math.isinf(budget.count))):
        raise InputError("--max-kernels measures every problem, so --stale, estimates and a time budget do not apply")
    if devices and timing == "model":
        raise InputError("--timing model uses no GPU, so --devices does not apply")
    if cluster is not None and (devices or timing != "gpu"):
        raise InputError("--cluster measures on all of the cluster's GPUs, so --devices and --timing do not apply")
    chosen = parse_devices(devices)
    manifests = resolve_kernels(subjects, [folder]) if stale else []
    tasks = [] if stale else resolve_tasks(subjects, values)
    folders = [folder, *options.tables_to_read([])]
    named = options.named_gpu(target, gpu_name, folders)

    with ExitStack() as stack:
        display = stack.enter_context(Display())
        runner_pools = open_runner_pools(
            timing, GpuFilter(named, bool(gpu_name)), cluster, chosen, deadline, display.line, stack, allow_unencrypted
        )
        journal = stack.enter_context(Journal(fresh)) if runner_pools else None
        pool = stack.enter_context(CompilerPool(jobs, debug))
        settings = TuneOptions(
            folder, SpaceFilter(fast, variants), sms, thorough, budget, folders, max_kernels, batch_invariant
        )

        def tune_on(runner_pool: RunnerPool | None) -> _Run:
            gpu = runner_pool.card.gpu if runner_pool else named or options.named_or_local_gpu(None, None, folders)
            run = _Run(gpu if runner_pool or gpu_name else replace(gpu, name=gpu.target), runner_pool, [])
            its_tasks = stale_tasks(manifests, folder, run.gpu, pool, measured=bool(runner_pool)) if stale else tasks
            if stale:
                display.line(f"{len(its_tasks)} stale entries for {run.gpu.name}")
            gear = (runner_pool, journal) if runner_pool and journal else None
            for outcome in Tuner(run.gpu, settings, pool, display, gear).run(its_tasks):
                display.finished(outcome)
                run.outcomes.append(outcome)
            return run

        runs = parallel_all(tune_on, runner_pools or [None])

    if as_json:
        first, *others = (run.to_json(pool, time.monotonic() - started, bool(max_kernels)) for run in runs)
        print_json(first | ({"other_gpus": others} if others else {}))
    else:
        for run in runs:
            summarise(run.outcomes, bool(max_kernels))
    outcomes = [outcome for run in runs for outcome in run.outcomes]
    for line in failures_by_cause(outcomes):
        note(line)
    if failed := [str(outcome) for outcome in outcomes if outcome.status == "failed"]:
        raise KernelctlError(f"no config works for {', '.join(failed)}" + (" within the budget" if budget else ""))
    if late := sum(outcome.reason == OUT_OF_TIME for outcome in outcomes):
        raise KernelctlError(f"--budget {allowance} ran out with {late} of {len(outcomes)} problem(s) left untuned")
