"""This module chooses, for --batch-invariant, one order of summation for the problems that differ only in batch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from kernelctl.errors import KernelctlError
from kernelctl.runtime.select.lookup import at_probe
from kernelctl.spec.entry import Entry
from kernelctl.spec.manifest.model import Candidate, Manifest, Order, Problem
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.size_range import SizeRange, as_written
from kernelctl.tuner.job import TuneJob

Layer = tuple[int | str, ...]  # a problem without its batch


def restrict_to_one_order(jobs: Sequence[TuneJob], entries: Sequence[Entry], is_one_for_all: bool) -> None:
    """Restrict each layer's jobs to the order that loses least, or all of one kernel's jobs if `is_one_for_all`.

    An order that the table's entries already have is kept, since another would change users' results.
    """

    def layer_of(problem: Problem, size_range: SizeRange | None) -> Layer:
        return () if is_one_for_all else _layer(jobs[0].task.manifest, problem, size_range)

    groups: dict[Layer, list[TuneJob]] = defaultdict(list)
    for job in jobs:
        if job.working_configs():
            groups[layer_of(job.task.problem, job.task.size_range)].append(job)
    known: dict[Layer, list[Order | None]] = defaultdict(list)
    for entry in entries if jobs else ():
        known[layer_of(entry.problem, entry.size_range)].append(entry.candidate.order)
    for layer, group in groups.items():
        if not (losses := _losses(group)):
            raise KernelctlError(
                f"--batch-invariant: {group[0].case}: no order of summation has, for each batch, a config that works "
                "and is legal for large batches too; no entry is written"
            )
        stored = next((order for order in known[layer] if order and order in losses), None)
        for job in group:
            job.restrict(partial(_has_order, stored or min(losses, key=losses.__getitem__), job.case))


def _layer(manifest: Manifest, problem: Problem, size_range: SizeRange | None) -> Layer:
    values = as_written(problem, size_range)
    return tuple(
        values[name] for name in (*manifest.choices, *manifest.lookup_sizes) if name not in manifest.batch_sizes
    )


def _losses(jobs: Sequence[TuneJob]) -> dict[Order, float]:
    """Return the weighted loss of each order that can serve all the jobs."""
    orders = sorted({config.order for config in jobs[0].working_configs() if config.order}, key=str)
    losses = dict.fromkeys(orders, 0.0)
    for job in jobs:
        working = job.working_configs()
        groups = [[config for config in working if _has_order(order, job.case, config)] for order in orders]
        for order, loss in zip(orders, job.losses(groups), strict=True):
            losses[order] += job.task.weight * loss
    return {order: loss for order, loss in losses.items() if math.isfinite(loss)}


def _has_order(order: Order, case: Case, config: Candidate) -> bool:
    """Return whether the config adds in this order and is legal for a large batch, where lookup finds the order."""
    try:
        return config.order == order and bool(make_plan(at_probe(case), config))
    except IllegalConfig:
        return False
