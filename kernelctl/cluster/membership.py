"""Which GPUs a cluster has, as they come and go: a fleet for each model."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from kernelctl.cluster.connection import client_of
from kernelctl.cluster.remote_rig import RESOURCE, Mismatch, RemoteRig, check_installed
from kernelctl.errors import MachineError
from kernelctl.measure.devices import Wanted
from kernelctl.measure.fleet import Fleet
from kernelctl.measure.rig import Lost
from kernelctl.threads import all_at_once

# In seconds.
FIRST_WORKER = 3  # for workers that were started along with the run
REPLACEMENT = 60  # for another worker, once the last of a model is lost
ROLL_CALL = 0.5


class Membership:
    def __init__(self, address: str, wanted: Wanted, deadline: float, report: Callable[[str], None]) -> None:
        self._address, self._wanted, self._deadline, self._report = address, wanted, deadline, report
        self._present: dict[str, RemoteRig] = {}  # by address, with those that were left out
        self._by_card: dict[str, RemoteRig] = {}
        self._fleets: dict[str, Fleet] = {}
        self._started, self._ended = threading.Event(), threading.Event()
        self._client = client_of(address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        self._client.close()

    def fleets(self) -> list[Fleet]:
        """Of the workers that are there now. Later ones join the fleet of their model."""
        check_installed(f"the scheduler {self._address}", self._client.run_on_scheduler)
        give_up = time.monotonic() + FIRST_WORKER
        while not (first := self._roll_call()):
            if time.monotonic() > give_up:
                raise MachineError(
                    f"the cluster at {self._address} has no GPU worker; start one with "
                    f"`dask worker {self._address} --resources {RESOURCE}=1`"
                )
            time.sleep(ROLL_CALL)
        threading.Thread(target=self._watch, daemon=True).start()
        # In one order, so that two runs cannot each hold a GPU that the other is waiting for.
        for rig in sorted(filter(None, all_at_once(self._open, first)), key=lambda rig: rig.card.uuid):
            self._enlist(rig)
        if not self._fleets:
            kind = f" that is {self._wanted}" if self._wanted.gpu else ""
            raise MachineError(f"the cluster at {self._address} has no usable GPU{kind}")
        self._started.set()
        return [self._fleets[model] for model in sorted(self._fleets)]

    def _roll_call(self) -> list[RemoteRig]:
        """Closes the workers that have gone, and returns those that are new."""
        workers = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
        addresses = {address for address, worker in workers.items() if worker["resources"].get(RESOURCE, 0) >= 1}
        for address in self._present.keys() - addresses:
            self._present.pop(address).close()
        new = sorted(addresses - self._present.keys())
        self._present |= {address: RemoteRig(self._client, address, self._deadline, self._report) for address in new}
        return [self._present[address] for address in new]

    def _watch(self) -> None:
        with suppress(Exception):  # Dask reports a lost scheduler in many ways
            while not self._ended.wait(ROLL_CALL) and self._client.status == "running":
                for rig in self._roll_call():
                    threading.Thread(target=self._welcome, args=[rig], daemon=True).start()
        if not self._ended.is_set():
            self._report(f"lost the scheduler {self._address}")
            self._end()

    def _welcome(self, rig: RemoteRig) -> None:
        self._started.wait()
        try:
            if self._open(rig) and self._enlist(rig):
                self._report(f"{rig.name} has joined")
        except Exception as error:  # a newcomer must not end the run
            self._leave_out(rig, error)

    def _open(self, rig: RemoteRig) -> RemoteRig | None:
        try:
            rig.open()
        except Mismatch:
            raise
        except MachineError as error:
            self._leave_out(rig, error)
            return None
        return rig

    def _enlist(self, rig: RemoteRig) -> bool:
        gpu, twin = rig.card.gpu, self._by_card.get(rig.card.uuid)
        if not self._wanted.fits(gpu):
            return self._leave_out(rig, f"it is {gpu.name}, not {self._wanted}")
        if self._started.is_set() and gpu.name not in self._fleets:
            return self._leave_out(rig, f"the run began with no {gpu.name}")
        if twin and not twin.is_closed:
            return self._leave_out(rig, f"{twin.name} has the same GPU; give each its own CUDA_VISIBLE_DEVICES")
        self._by_card[rig.card.uuid] = rig
        try:
            rig.claim()
        except Lost as error:
            return self._leave_out(rig, error)
        if gpu.name in self._fleets:
            self._fleets[gpu.name].join(rig)
        else:
            self._fleets[gpu.name] = Fleet([rig], self._report, REPLACEMENT)
        return True

    def _leave_out(self, rig: RemoteRig, reason: object) -> bool:
        if not self._ended.is_set():
            self._report(f"leaving out {rig.name}: {reason}")
        rig.close()
        return False

    def _end(self) -> None:
        self._ended.set()
        for fleet in list(self._fleets.values()):
            fleet.close()
        for rig in list(self._present.values()):
            rig.close()
