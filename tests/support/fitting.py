"""This helper fits a selector for the transpose on a simulated GPU."""

import math

from kernelctl.spec.workload import resolve_tasks
from kernelctl.tuner.regions import job, measurements
from support import TRANSPOSE, copy_kernel, simulated

REGION = ["m=8..8192", "n=8..8192"]
BY_COST = {"params": {"TILE": [16, 32, 64], "ROWS": [8], "PAD": [1]}, "cost": "TILE + m * n / TILE**2 / 20"}


def waves_clock(case, build):
    """Return a time for which small tiles suit small problems, and large tiles with few threads suit large ones."""
    launch = build.plan.steps[0]
    (tile, rows, _), blocks = launch.block, math.prod(launch.grid)
    resident = min(2048 // (tile * rows), 32)
    of_a_block = 0.4 + 0.12 * tile / rows + ("PAD=0" in launch.unit.defines) * tile / 200
    return (
        2
        + math.ceil(blocks / (case.gpu.sms * resident)) * of_a_block
        + math.ceil(blocks / case.gpu.sms) * (tile**2 + 600) / 9000
    )


def use_few_problems(monkeypatch, of_a_range=10):
    """Make fits quick."""
    monkeypatch.setattr(job, "PROBLEMS_OF_A_RANGE", of_a_range)
    monkeypatch.setattr(job, "USUAL_HELD_OUT", of_a_range // 2)
    monkeypatch.setattr(measurements, "PROBES", 10)


def fit_transpose():
    """Fit a selector into ./tables for a copy of the kernel in ./kernel, and return the result."""
    tasks = resolve_tasks([str(copy_kernel(TRANSPOSE))], REGION)
    return simulated.tune(tasks, simulated.SimulatedRunner(waves_clock))[0]
