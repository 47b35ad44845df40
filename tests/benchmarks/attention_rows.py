"""This script times `attention_decode` with many query rows for each KV head. It needs an sm90 GPU.

Every config that the tuner would try is verified and screened. The best of each Hopper variant and the default are
then timed in turn.
"""

import math
import statistics

from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.results import Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig, GpuWorker
from kernelctl.measure.worker.timer import FINAL
from kernelctl.runtime.kernel_store import JitStore
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans
from kernelctl.spec.workload import resolve_tasks

SIZES = [(8, 8192, 128, 4), (8, 8192, 128, 8), (8, 8192, 128, 16), (8, 4096, 256, 8), (1, 2048, 128, 16)]
ROUNDS = 3


def cases(gpu):
    for batch, length, head_size, q_tokens in SIZES:
        sizes = [f"batch={batch}", f"length={length}", f"head_size={head_size}", f"q_tokens={q_tokens}"]
        for task in resolve_tasks(
            ["attention_decode"], [*sizes, "heads=64", "kv_heads=8", "draft=causal", "kv=bf16,fp8"]
        ):
            yield Case.nominal(task.manifest, task.problem, gpu)


def fastest(worker, configs):
    best, least = None, math.inf
    for config in configs:
        result = worker.screen(config, 1.1 * least, None)
        assert isinstance(result, Timing), result
        if result.us < least:
            best, least = config, result.us
    return best


def compare(worker, pool, case):
    worker.load(case)
    plans = candidate_plans(case)
    finalists = {
        name: fastest(
            worker, (CompiledConfig(plan, pool.cubins(plan)) for c, plan in plans.items() if c.variant.name == name)
        )
        for name in ("tma", "wgmma")
    }
    default = next(JitStore(case.manifest, []).lookup.selections(case, case.gpu, None)).plan
    finalists["default"] = CompiledConfig(default, pool.cubins(default))
    numbers = {name: worker.enter(config, FINAL) for name, config in finalists.items()}
    rounds = [{name: worker.take_turn(number, FINAL).us for name, number in numbers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in numbers}


if __name__ == "__main__":
    worker = GpuWorker(benchmark=True)
    with CompilerPool() as pool:
        problems = list(cases(worker.card().gpu))
        for case in problems:
            for plan in candidate_plans(case).values():
                pool.start(plan)
        for case in problems:
            sizes = ", ".join(
                f"{name}={case.problem[name]}" for name in ("batch", "length", "head_size", "q_tokens", "kv")
            )
            times = ", ".join(f"{name} {us:.1f} µs" for name, us in compare(worker, pool, case).items())
            print(f"{sizes}: {times}", flush=True)
