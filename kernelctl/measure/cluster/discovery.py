"""This module follows a cluster's GPUs as they come and go."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from kernelctl.errors import MachineError
from kernelctl.measure.cluster.connection import connect_to_scheduler
from kernelctl.measure.cluster.dask_runner import RESOURCE, DaskRunner, VersionMismatch, check_installed
from kernelctl.measure.devices import GpuFilter
from kernelctl.measure.local_runner import DeviceLost
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.threads import parallel_all

# In seconds.
FIRST_WORKER_TIMEOUT = 3  # for workers that were started along with the run
REPLACEMENT_TIMEOUT = 60  # for another worker, once the last of a model is lost
POLL_INTERVAL = 0.5


class WorkerDiscovery:
    """A `WorkerDiscovery` keeps a `RunnerPool` for each model of GPU in a cluster, and adds workers as they join."""

    def __init__(
        self, address: str, wanted: GpuFilter, deadline: float, report: Callable[[str], None], allow_unencrypted: bool
    ) -> None:
        self._address, self._wanted, self._deadline, self._report = address, wanted, deadline, report
        self._present: dict[str, DaskRunner] = {}  # by address, with those that were left out
        self._by_card: dict[str, DaskRunner] = {}
        self._runner_pools: dict[str, RunnerPool] = {}
        self._started, self._ended = threading.Event(), threading.Event()
        self._client = connect_to_scheduler(address, allow_unencrypted)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        self._client.close()

    def runner_pools(self) -> list[RunnerPool]:
        """Return the pools of the workers that are there now. Later workers join the pool of their model."""
        check_installed(f"the scheduler {self._address}", self._client.run_on_scheduler)
        give_up = time.monotonic() + FIRST_WORKER_TIMEOUT
        while not (first := self._poll_workers()):
            if time.monotonic() > give_up:
                raise MachineError(
                    f"the cluster at {self._address} has no GPU worker; start one with "
                    f"`dask worker {self._address} --resources {RESOURCE}=1`"
                )
            time.sleep(POLL_INTERVAL)
        threading.Thread(target=self._watch, daemon=True).start()
        # In one order, so that two runs cannot each hold a GPU that the other is waiting for.
        for runner in sorted(filter(None, parallel_all(self._open, first)), key=lambda runner: runner.card.uuid):
            self._add_to_pool(runner)
        if not self._runner_pools:
            kind = f" that is {self._wanted}" if self._wanted.gpu else ""
            raise MachineError(f"the cluster at {self._address} has no usable GPU{kind}")
        self._started.set()
        return [self._runner_pools[model] for model in sorted(self._runner_pools)]

    def _poll_workers(self) -> list[DaskRunner]:
        """Close the runners whose workers have gone, and return a runner for each new worker."""
        workers = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
        addresses = {address for address, worker in workers.items() if worker["resources"].get(RESOURCE, 0) >= 1}
        for address in self._present.keys() - addresses:
            self._present.pop(address).close()
        new = sorted(addresses - self._present.keys())
        self._present |= {address: DaskRunner(self._client, address, self._deadline, self._report) for address in new}
        return [self._present[address] for address in new]

    def _watch(self) -> None:
        with suppress(Exception):  # Dask reports a lost scheduler in many ways
            while not self._ended.wait(POLL_INTERVAL) and self._client.status == "running":
                for runner in self._poll_workers():
                    threading.Thread(target=self._add_latecomer, args=[runner], daemon=True).start()
        if not self._ended.is_set():
            self._report(f"lost the scheduler {self._address}")
            self._end()

    def _add_latecomer(self, runner: DaskRunner) -> None:
        self._started.wait()
        try:
            if self._open(runner) and self._add_to_pool(runner):
                self._report(f"{runner.name} has joined")
        except Exception as error:  # a newcomer must not end the run
            self._leave_out(runner, error)

    def _open(self, runner: DaskRunner) -> DaskRunner | None:
        try:
            runner.open()
        except VersionMismatch:
            raise
        except MachineError as error:
            self._leave_out(runner, error)
            return None
        return runner

    def _add_to_pool(self, runner: DaskRunner) -> bool:
        """Claim a runner's GPU and add it to its model's pool. Return False if it is left out."""
        gpu, twin = runner.card.gpu, self._by_card.get(runner.card.uuid)
        if not self._wanted.fits(gpu):
            return self._leave_out(runner, f"it is {gpu.name}, not {self._wanted}")
        if self._started.is_set() and gpu.name not in self._runner_pools:
            return self._leave_out(runner, f"the run began with no {gpu.name}")
        if twin and not twin.is_closed:
            return self._leave_out(runner, f"{twin.name} has the same GPU; give each its own CUDA_VISIBLE_DEVICES")
        self._by_card[runner.card.uuid] = runner
        try:
            runner.claim()
        except DeviceLost as error:
            return self._leave_out(runner, error)
        if gpu.name in self._runner_pools:
            self._runner_pools[gpu.name].join(runner)
        else:
            self._runner_pools[gpu.name] = RunnerPool([runner], self._report, REPLACEMENT_TIMEOUT)
        return True

    def _leave_out(self, runner: DaskRunner, reason: object) -> bool:
        if not self._ended.is_set():
            self._report(f"leaving out {runner.name}: {reason}")
        runner.close()
        return False

    def _end(self) -> None:
        self._ended.set()
        for runner_pool in list(self._runner_pools.values()):
            runner_pool.close()
        for runner in list(self._present.values()):
            runner.close()
