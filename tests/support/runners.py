"""This helper prepares what a runner is called with."""

from kernelctl.compiler.request import RequestBuilder
from kernelctl.measure.worker.gpu_worker import CompiledConfig
from kernelctl.runtime.entry_check import launchable
from kernelctl.spec.plan import make_plan
from kernelctl.spec.problem import Case
from support import entry


def compile_on(runner, manifest, problem, **config):
    """Return the case of a problem on the runner's GPU, and a config compiled for it."""
    chosen = entry(manifest, problem, **config)
    case = Case.nominal(manifest, chosen.problem, runner.card.gpu)
    plan = make_plan(case, chosen.candidate)
    return case, CompiledConfig(*launchable(plan, RequestBuilder().build, case.gpu))
