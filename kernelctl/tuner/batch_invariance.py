"""`--batch-invariant`: one order of summation for all the problems that differ only in their batch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from kernelctl.errors import KernelctlError
from kernelctl.runtime.select.lookup import at_probe
from kernelctl.spec.manifest.model import Candidate, Manifest, Order, Problem
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import SizeRange, as_written
from kernelctl.spec.tables.table import Entry
from kernelctl.tuner.job import TuneJob


def hold_orders(jobs: Sequence[TuneJob], entries: Sequence[Entry], is_one_for_all: bool) -> None:
    """For one kernel's jobs. An order that the table already has is kept, since another would change results."""
    groups: dict[tuple[int | str, ...], list[TuneJob]] = defaultdict(list)
    for job in jobs:
        if job.tried():
            groups[() if is_one_for_all else _layer(job.task.manifest, job.task.problem, job.task.span)].append(job)
    for layer, group in groups.items():
        manifest = group[0].task.manifest
        known = [e.candidate.order for e in entries if is_one_for_all or _layer(manifest, e.problem, e.span) == layer]
        losses = _losses(group)
        if not losses:
            raise KernelctlError(
                f"--batch-invariant: {group[0].case}: no order of summation has, for each batch, a config that works "
                "and is legal for large batches too; no entry is written"
            )
        order = next((each for each in known if each and each in losses), None) or min(losses, key=losses.__getitem__)
        for job in group:
            job.hold(partial(_keeps, order, job.case))


def _layer(manifest: Manifest, problem: Problem, span: SizeRange | None) -> tuple[int | str, ...]:
    values = as_written(problem, span)
    return tuple(values[name] for name in (*manifest.choices, *manifest.selectors) if name not in manifest.batch_sizes)


def _losses(jobs: Sequence[TuneJob]) -> dict[Order, float]:
    """Of the orders that serve all the jobs."""
    orders = sorted({config.order for config in jobs[0].tried() if config.order}, key=str)
    losses = dict.fromkeys(orders, 0.0)
    for job in jobs:
        tried = job.tried()
        groups = [[config for config in tried if _keeps(order, job.case, config)] for order in orders]
        for order, loss in zip(orders, job.losses(groups), strict=True):
            losses[order] += job.task.weight * loss
    return {order: loss for order, loss in losses.items() if math.isfinite(loss)}


def _keeps(order: Order, case: Case, config: Candidate) -> bool:
    """Lookup takes a call's order from a config that is legal for a large batch."""
    try:
        return config.order == order and bool(make_plan(at_probe(case), config))
    except IllegalConfig:
        return False
