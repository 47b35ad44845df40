"""This module runs on a Dask worker, and lends a `LocalRunner` to a run for as long as that run holds its lease."""

import pickle
import re
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelctl.compiler.backends import nvrtc
from kernelctl.device.context import DeviceInfo
from kernelctl.errors import InputError
from kernelctl.files import digest
from kernelctl.measure.case_data import CaseArrays
from kernelctl.measure.cluster import transfer
from kernelctl.measure.local_runner import DeviceLost, LocalRunner
from kernelctl.measure.results import Fault, Result
from kernelctl.measure.worker.gpu_worker import CompiledConfig, ConfigOrPeer, Precompiled
from kernelctl.measure.worker.timer import SamplingPlan
from kernelctl.spec.problem import Case
from kernelctl.version import __version__

_WHAT_IS_SENT = (
    "a cluster's workers get only the modules that a hook imports from its folder, and the files under the "
    "manifest's `data`; packages must be installed there"
)

_services: dict[str, "RunnerService"] = {}


class Lease:
    """A `Lease` keeps a service alive. Dask holds it for the run's future, and drops it however the run ends."""

    def __init__(self, name: str) -> None:
        _services[name] = RunnerService()
        weakref.finalize(self, lambda: _services.pop(name).close())


class RunnerService:
    """A `RunnerService` answers one `DaskRunner`, with a `LocalRunner` and a folder for the files that it is sent."""

    def __init__(self) -> None:
        self._owned = ExitStack()
        self.root = Path(self._owned.enter_context(tempfile.TemporaryDirectory(prefix="kernelctl-")))
        self.runner: LocalRunner | None = None

    def close(self) -> None:
        self._owned.close()

    def open(self, deadline: float) -> DeviceInfo:
        self.runner = self._owned.enter_context(LocalRunner(deadline, warn=lambda _: None))
        return self.runner.card

    def claim(self) -> bool:
        """Claim the GPU if it is free, and return whether this run has it.

        Waiting here would hold Dask's GPU resource, which the run that has the GPU needs in order to finish.
        """
        assert self.runner
        return self.runner.try_claim()

    def load(self, case: Case, files: Mapping[str, bytes], reference: Precompiled, arrays: CaseArrays) -> None:
        assert self.runner
        transfer.place(files, self.root)
        self._case, self.runner.precompiled, self.runner.sent_arrays = case, reference, arrays

    def screen(self, compiled: CompiledConfig, cutoff: float, dump: Path | None) -> tuple[Result, bytes | None]:
        """Return a config's result, and the contents of the dump if one was made."""
        assert self.runner
        result = self.runner.screen(self._case, compiled, cutoff, dump)
        if not isinstance(result, Fault) or not dump or not dump.exists():
            return result, None
        dumped = dump.read_bytes()
        dump.unlink()
        return replace(result, detail=self.with_client_paths(result.detail)), dumped

    def compare(
        self, configs_or_peers: Mapping[int, ConfigOrPeer], rounds: int, sampling: SamplingPlan
    ) -> dict[int, Result]:
        assert self.runner
        return self.runner.compare(self._case, configs_or_peers, rounds, sampling)

    def check(self, compiled: Sequence[CompiledConfig]) -> list[Fault | None]:
        assert self.runner
        return self.runner.check(self._case, compiled)

    def compare_rows(
        self, compiled: CompiledConfig, smaller_case: Case, smaller_compiled: CompiledConfig
    ) -> Fault | None:
        assert self.runner
        return self.runner.compare_rows(self._case, compiled, smaller_case, smaller_compiled)

    def with_client_paths(self, message: Any) -> Any:
        """Return a message with its paths as they are on the user's machine."""
        return message.replace(str(self.root), "") if isinstance(message, str) else message


def serve(name: str, method: str, arguments: bytes) -> bytes:
    """Call a service's method, and return its result, its error and its runner's log, pickled.

    Errors are returned rather than raised, so that any that Dask raises is Dask's own.
    """
    service = _services.get(name)
    if not service or not (service.runner or method == "open"):
        return pickle.dumps((None, DeviceLost("it was restarted"), None))
    answer: tuple[object, Exception | None]
    try:
        answer = getattr(service, method)(*transfer.unpack(arguments, service.root)), None
    except Exception as error:
        error.args = tuple(map(service.with_client_paths, error.args))
        if isinstance(error, InputError) and re.search("raised (ModuleNotFound|FileNotFound)Error", str(error)):
            error = InputError(f"{error}; {_WHAT_IS_SENT}")
        answer = None, error
    return pickle.dumps((*answer, service.runner and service.runner.log))


def versions() -> tuple[str, str]:
    """Return the versions of kernelctl and NVRTC.

    Two checkouts can share a version number, so the code that measures is hashed too.
    """
    package = Path(__file__).parents[2]
    folders = [package / name for name in ("measure", "runtime", "compiler", "device", "spec")]
    files = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".cu"))
    code = digest(b"".join(path.read_bytes() for path in files))[:8]
    return f"kernelctl {__version__} (code {code})", nvrtc.version()
