"""This module makes the GPU of a Dask worker into a `Runner`.

Every task is pinned to the one worker, so Dask never repeats it elsewhere. That is left to the `RunnerPool`.
"""

import pickle
import pkgutil
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from distributed import Client, Future

from kernelctl.device.context import DeviceInfo
from kernelctl.errors import KernelctlError, MachineError
from kernelctl.files import write_atomically
from kernelctl.measure.case_data import arrays_for
from kernelctl.measure.cluster import service, transfer
from kernelctl.measure.interference import InterferenceLog
from kernelctl.measure.local_runner import DeviceLost
from kernelctl.measure.results import Fault, Result
from kernelctl.measure.worker.gpu_worker import CompiledConfig, ConfigOrPeer
from kernelctl.measure.worker.timer import SamplingPlan
from kernelctl.spec.problem import Case
from kernelctl.version import __version__

RESOURCE = "GPU"
CLAIM_INTERVAL = 0.5  # seconds between asking for a GPU that another run has


class VersionMismatch(MachineError):
    """A machine's software differs from this one's."""


def check_installed(name: str, run: Callable[..., object]) -> None:
    """Raise VersionMismatch unless another machine has this version of kernelctl.

    `run` is given a function of the standard library, which works whatever is or is not installed there.
    """
    try:
        theirs = f"kernelctl {run(pkgutil.resolve_name, 'kernelctl.version:__version__')}"
    except ImportError:
        theirs = "no kernelctl"
    _check_same(name, theirs, f"kernelctl {__version__}")


def _check_same(name: str, theirs: str, ours: str) -> None:
    if theirs != ours:
        raise VersionMismatch(f"{name} has {theirs}, and this machine has {ours}; install the same on both")


@contextmanager
def _through_dask() -> Iterator[None]:
    """Turn any error of Dask's own into DeviceLost, since the worker is then of no more use."""
    try:
        yield
    except KernelctlError:
        raise
    except CancelledError:
        raise DeviceLost("it is no longer in the cluster") from None
    except Exception as error:
        raise DeviceLost(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}") from None


class DaskRunner:
    """A `DaskRunner` passes each call to the `RunnerService` on one Dask worker."""

    card: DeviceInfo  # once it is open

    def __init__(self, client: Client, address: str, deadline: float, report: Callable[[str], None]) -> None:
        self.name, self.deadline, self.log = f"worker {address}", deadline, InterferenceLog()
        self._client, self._address, self._report = client, address, report
        self._lease_name = f"kernelctl-{uuid.uuid4().hex}"
        self._futures: set[Future] = set()  # the lease, and the task under way
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._case: Case | None = None
        self._sent: set[str] = set()  # the files that the worker has

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def open(self) -> None:
        """Check the worker's versions, and start a service on it."""
        with _through_dask():
            check_installed(self.name, self._run)
            try:
                versions = self._run(service.versions)
            except (ImportError, AttributeError) as error:
                raise VersionMismatch(f"{self.name} has another kernelctl than this machine ({error})") from None
            for theirs, ours in zip(versions, service.versions(), strict=True):
                _check_same(self.name, theirs, ours)
            self._submit(service.Lease, self._lease_name).exception()  # waits, and leaves the lease there
        self.card = self._call("open", self.deadline)

    def claim(self) -> None:
        """Wait until no other run has the GPU."""
        if not self._call("claim"):
            self._report(f"waiting for another kernelctl run on {self.name}")
            while not self._call("claim"):
                self._closed.wait(CLAIM_INTERVAL)

    def close(self) -> None:
        """Give up the worker. A call that is under way raises DeviceLost."""
        with self._lock:
            self._closed.set()
            futures, self._futures = list(self._futures), set()
        with suppress(Exception):  # the scheduler may be gone, and then so are the futures
            self._client.cancel(futures)

    def screen(self, case: Case, compiled: CompiledConfig, cutoff: float, dump: Path | None = None) -> Result:
        self._load(case)
        answer: tuple[Result, bytes | None] = self._call("screen", compiled, cutoff, dump)
        if dump and answer[1]:
            write_atomically(dump, answer[1])
        return answer[0]

    def compare(
        self, case: Case, configs_or_peers: Mapping[int, ConfigOrPeer], rounds: int, sampling: SamplingPlan
    ) -> dict[int, Result]:
        self._load(case)
        return dict(self._call("compare", configs_or_peers, rounds, sampling))

    def check(self, case: Case, compiled: Sequence[CompiledConfig]) -> list[Fault | None]:
        self._load(case)
        return list(self._call("check", compiled))

    def compare_rows(
        self, case: Case, compiled: CompiledConfig, smaller_case: Case, smaller_compiled: CompiledConfig
    ) -> Fault | None:
        self._load(case)
        fault: Fault | None = self._call("compare_rows", compiled, smaller_case, smaller_compiled)
        return fault

    def _load(self, case: Case) -> None:
        """Send a case, with the files that the worker does not have yet, unless it was the last one sent."""
        if case is not self._case:
            files = transfer.files_to_send(case.manifest, self._client.id)
            unsent = {path: data for path, data in files.items() if path not in self._sent}
            self._call("load", case, unsent, transfer.compiled_reference(case), arrays_for(case))
            self._case, self._sent = case, self._sent | unsent.keys()

    def _call(self, method: str, *args: object) -> Any:
        """Call a method of the service, and pass on its warnings and its error."""
        arguments = transfer.pack(args)
        with _through_dask():
            future = self._submit(service.serve, self._lease_name, method, arguments)
            result, error, log = pickle.loads(future.result())
        with self._lock:
            self._futures.discard(future)
        if log:
            for warning in log.warnings[len(self.log.warnings) :]:
                self._report(f"warning: {self.name}: {warning}")
            self.log = log
        if error:
            raise error
        return result

    def _run(self, function: Callable[..., object], *args: object) -> Any:
        """Run a function on the worker at once, even if it is busy with tasks."""
        return self._client.run(function, *args, workers=[self._address])[self._address]

    def _submit(self, function: Callable[..., object], *args: object) -> Future:
        with self._lock:
            if self.is_closed:
                raise CancelledError
            future = self._client.submit(function, *args, workers=[self._address], resources={RESOURCE: 1}, pure=False)
            self._futures.add(future)
        return future
