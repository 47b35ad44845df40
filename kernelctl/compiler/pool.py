"""Compilation on every core, in processes, so that a compiler crash costs one config."""

import os
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from kernelctl.compiler import cache
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.limits import default_deadline, default_jobs
from kernelctl.compiler.request import CompileRequest, RequestBuilder
from kernelctl.spec.plan import CompileUnit, Plan
from kernelctl.worker import Worker, WorkerDied, WorkerTimeout


class _Compiler:
    def run(self, job: CompileRequest) -> Cubin | CompileFailure:
        os.setpriority(os.PRIO_PROCESS, 0, 19)  # the process that feeds the GPU comes first
        return job.run()


class CompilerPool:
    """Compiles each unit once, in the order of asking."""

    def __init__(self, jobs: int | None = None, debug: bool = False, deadline: float | None = None) -> None:
        self._deadline = deadline or default_deadline()
        self.debug = debug
        self.compiled = 0  # units that were not in the cache
        self._jobs = RequestBuilder(debug)
        self._workers = [Worker(_Compiler) for _ in range(jobs or default_jobs())]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(len(self._workers))
        self._results: dict[CompileUnit, Future[Cubin | CompileFailure]] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()

    def submit(self, unit: CompileUnit) -> Future[Cubin | CompileFailure]:
        with self._lock:
            if unit not in self._results:
                job = self._jobs(unit)
                if cached := cache.fetch(job.key):
                    self._results[unit] = Future()
                    self._results[unit].set_result(cached)
                else:
                    self.compiled += 1
                    self._results[unit] = self._threads.submit(self._compile, job)
            return self._results[unit]

    def build(self, unit: CompileUnit) -> Cubin | CompileFailure:
        return self.submit(unit).result()

    def distinct(self) -> int:
        """How many different cubins have been asked for and are ready."""
        ready = [future.result() for future in self._results.values() if future.done() and not future.cancelled()]
        return len({result.hash for result in ready if isinstance(result, Cubin)})

    def start(self, plan: Plan) -> None:
        for step in plan.steps:
            self.submit(step.unit)

    def cubins(self, plan: Plan) -> list[Cubin] | CompileFailure:
        """A cubin for each step, waiting for them if need be."""
        self.start(plan)
        cubins = []
        for step in plan.steps:
            result = self.build(step.unit)
            if isinstance(result, CompileFailure):
                return result
            cubins.append(result)
        return cubins

    def _compile(self, job: CompileRequest) -> Cubin | CompileFailure:
        worker = self._idle.get()
        try:
            result: Cubin | CompileFailure = worker.call("run", job, deadline=self._deadline)
        except WorkerTimeout:
            result = CompileFailure(f"compiling timed out after {self._deadline:g} s; raise --compile-deadline")
        except WorkerDied as error:
            result = CompileFailure(f"the compiler crashed: {error}")
        finally:
            self._idle.put(worker)
        return result
