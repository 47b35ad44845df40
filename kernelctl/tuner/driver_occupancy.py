"""This module asks the local GPU's driver for the occupancy that `candidates` shows."""

from typing import Any

from kernelctl.compiler.pool import CompilerPool
from kernelctl.device.context import context_for
from kernelctl.errors import MachineError
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.runtime.executable import Executable
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.plan import make_plan
from kernelctl.spec.problem import Case
from kernelctl.tuner.candidates import compiled


def use_driver_occupancy(case: Case, rows: list[dict[str, Any]], pool: CompilerPool) -> None:
    """Replace the computed occupancy in the rows of `candidates`, if there is a GPU. Nothing is launched."""
    try:
        context = context_for()
    except MachineError:
        return
    with context.entered():
        for row in rows:
            if row["status"] == "ok":
                candidate = Candidate(case.manifest.variants[row["variant"]], row["config"])
                if isinstance(build := compiled(pool, case, make_plan(case, candidate)), CompiledConfig):
                    executable = Executable(context, build.plan, build.cubins)
                    row["occupancy"], row["resident_clusters"] = executable.residency()
