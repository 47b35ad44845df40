"""This module compiles many units at once, each compiler in a process of its own."""

import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from kernelctl.compiler import cache
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.interface import CompileRequest
from kernelctl.compiler.limits import default_jobs
from kernelctl.compiler.process import CompilerProcess
from kernelctl.compiler.request import RequestBuilder
from kernelctl.spec.plan import CompileUnit, Plan


class CompilerPool:
    """A `CompilerPool` compiles each unit once, in the order of asking.

    It runs up to `jobs` compilers, and gives each unit `deadline` seconds. `limits` has the defaults of both.
    """

    def __init__(self, jobs: int | None = None, debug: bool = False, deadline: float | None = None) -> None:
        self.debug = debug
        self.compiled = 0  # units that were not in the cache
        self._request_for = RequestBuilder(debug)
        # The process that feeds the GPU comes first.
        self._processes = [CompilerProcess(deadline, low_priority=True) for _ in range(jobs or default_jobs())]
        self._idle: queue.LifoQueue[CompilerProcess] = queue.LifoQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(len(self._processes))
        self._results: dict[CompileUnit, Future[Cubin | CompileFailure]] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()

    def submit(self, unit: CompileUnit) -> Future[Cubin | CompileFailure]:
        """Queue a unit, unless it is cached or already queued, and return its future result."""
        with self._lock:
            if unit not in self._results:
                request = self._request_for(unit)
                if cached := cache.fetch(request.key):
                    self._results[unit] = Future()
                    self._results[unit].set_result(cached)
                else:
                    self.compiled += 1
                    self._results[unit] = self._threads.submit(self._compile, request)
            return self._results[unit]

    def build(self, unit: CompileUnit) -> Cubin | CompileFailure:
        """Return a unit's cubin or its failure, waiting for it if need be."""
        return self.submit(unit).result()

    def distinct(self) -> int:
        """Return how many different cubins have been asked for and are ready."""
        ready = [f.result() for f in self._results.values() if f.done() and not f.cancelled() and not f.exception()]
        return len({result.hash for result in ready if isinstance(result, Cubin)})

    def start(self, plan: Plan) -> None:
        """Queue the unit of each of a plan's launches."""
        for step in plan.steps:
            self.submit(step.unit)

    def cubins(self, plan: Plan) -> list[Cubin] | CompileFailure:
        """Return the cubin of each of a plan's launches, or the first failure, waiting for them if need be."""
        self.start(plan)
        cubins = []
        for step in plan.steps:
            result = self.build(step.unit)
            if isinstance(result, CompileFailure):
                return result
            cubins.append(result)
        return cubins

    def _compile(self, request: CompileRequest) -> Cubin | CompileFailure:
        process = self._idle.get()
        try:
            return process.compile(request)
        finally:
            self._idle.put(process)
