"""attention_decode with many query rows to a KV head: the best config of each Hopper variant, and the default.

Needs an sm90 GPU. Every config that the tuner would try is verified and screened, and the three are then timed in turn.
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


def fastest(session, builds):
    best, least = None, math.inf
    for build in builds:
        result = session.screen(build, 1.1 * least, None)
        assert isinstance(result, Timing), result
        if result.us < least:
            best, least = build, result.us
    return best


def compare(session, pool, case):
    session.load(case)
    field = candidate_plans(case)
    finalists = {
        name: fastest(
            session, (CompiledConfig(plan, pool.cubins(plan)) for c, plan in field.items() if c.variant.name == name)
        )
        for name in ("tma", "wgmma")
    }
    default = next(JitStore(case.manifest, []).lookup.choices(case, case.gpu, None)).plan
    finalists["default"] = CompiledConfig(default, pool.cubins(default))
    numbers = {name: session.enter(build, FINAL) for name, build in finalists.items()}
    rounds = [{name: session.lap(number, FINAL).us for name, number in numbers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in numbers}


if __name__ == "__main__":
    session = GpuWorker(benchmark=True)
    with CompilerPool() as pool:
        problems = list(cases(session.card().gpu))
        for case in problems:
            for plan in candidate_plans(case).values():
                pool.start(plan)
        for case in problems:
            sizes = ", ".join(
                f"{name}={case.problem[name]}" for name in ("batch", "length", "head_size", "q_tokens", "kv")
            )
            times = ", ".join(f"{name} {us:.1f} µs" for name, us in compare(session, pool, case).items())
            print(f"{sizes}: {times}", flush=True)
