"""This helper puts a built-in kernel's configs through the tuner's own check, in this process."""

import contextlib
import itertools
from functools import cache

import pytest

from kernelctl.compiler.pool import CompilerPool
from kernelctl.device import host_arrays
from kernelctl.device.context import context_for
from kernelctl.measure.worker.gpu_worker import CompiledConfig, GpuWorker
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.reference import ReferenceOutputs
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import legal_for_some_size
from support import entry, to_device

gpu_worker = cache(GpuWorker)


def ragged_sizes(rng, n_step, k_step):
    m = rng.choice([rng.randint(1, 40), rng.randint(41, 700)])
    return {"m": m, "n": n_step * rng.randint(1, 900 // n_step), "k": k_step * rng.randint(1, 1500 // k_step)}


def case_here(manifest, problem, variant=None, sms=None):
    gpu = context_for().card.gpu
    if gpu.target not in manifest.variants[variant or next(iter(manifest.variants))].targets:
        pytest.skip(f"not for {gpu.target}")
    return Case.nominal(manifest, entry(manifest, problem).problem, gpu.capped(sms))


def verdict_on(manifest, problem, variant):
    """Return the fault of a variant's default config, if it has one."""
    case = case_here(manifest, problem, variant)
    plan = make_plan(case, entry(manifest, problem, variant).candidate)
    gpu_worker().load(case)
    with CompilerPool(1) as pool:
        return gpu_worker().check(CompiledConfig(plan, pool.cubins(plan)))


def check_random_configs(manifest, variant, problems, rng, each=5):
    """Check a few legal configs on each problem. A random cap on SMs gives persistent blocks several tiles."""
    trials = []
    for problem in problems:
        case = case_here(manifest, problem, variant, rng.choice([None, 4, 13]))
        candidates = [c for c in legal_for_some_size(manifest, case.problem, case.gpu) if c.variant.name == variant]
        plans = {}
        for candidate in rng.sample(candidates, len(candidates)):
            if len(plans) < each:
                with contextlib.suppress(IllegalConfig):
                    plans[candidate] = make_plan(case, candidate)
        assert plans, str(case)
        trials.append((case, plans))
    with CompilerPool() as pool:
        for plan in (plan for _, plans in trials for plan in plans.values()):
            pool.start(plan)
        for case, plans in trials:
            gpu_worker().load(case)
            faults = {str(c): gpu_worker().check(CompiledConfig(plan, pool.cubins(plan))) for c, plan in plans.items()}
            assert faults == dict.fromkeys(faults), str(case)


def check_config(manifest, config, problems, caps):
    """Check one config, of the first variant unless it names another, on each problem under each cap on SMs."""
    with CompilerPool(1) as pool:
        for problem, sms in itertools.product(problems, caps):
            case = case_here(manifest, problem, sms=sms)
            plan = make_plan(case, entry(manifest, problem, **config).candidate)
            gpu_worker().load(case)
            assert gpu_worker().check(CompiledConfig(plan, pool.cubins(plan))) is None, f"{case} on {sms} SMs"


def reference_on_device(manifest, problem, inputs):
    """Return what a CUDA reference gives for the only output: its values, and their scales if it has any."""
    harness, case = Harness(), case_here(manifest, problem)
    arrays = {
        name: to_device(values, case.layouts[name].dtype.name, case.layouts[name].strides)
        for name, values in inputs.items()
    }
    reference_outputs = ReferenceOutputs(harness, case)
    reference_outputs.compute(dict.fromkeys(case.outputs, 0) | {name: array._address for name, array in arrays.items()})
    [expected] = reference_outputs.outputs.values()
    layout = expected.layout
    return host_arrays.download(expected.values, layout), expected.scale and host_arrays.download(
        expected.scale, layout
    )
