"""What runs on a Dask worker: a rig, which is lent to one run for as long as that run holds its lease."""

import pickle
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelctl.cluster import parcel
from kernelctl.compiler import toolkit
from kernelctl.device.context import Card
from kernelctl.files import digest
from kernelctl.measure.results import Fault, Result
from kernelctl.measure.rig import Lost, Rig
from kernelctl.measure.session import Build, Contestant, Precompiled
from kernelctl.measure.timing import Schedule
from kernelctl.spec.problem import Case
from kernelctl.version import __version__

_outposts: dict[str, "Outpost"] = {}


class Lease:
    """Dask keeps it while the run holds its future, and drops it however the run ends."""

    def __init__(self, name: str) -> None:
        _outposts[name] = Outpost()
        weakref.finalize(self, lambda: _outposts.pop(name).close())


class Outpost:
    def __init__(self) -> None:
        self._owned = ExitStack()
        self.root = Path(self._owned.enter_context(tempfile.TemporaryDirectory(prefix="kernelctl-")))
        self.rig: Rig | None = None

    def close(self) -> None:
        self._owned.close()

    def open(self, deadline: float) -> Card:
        self.rig = self._owned.enter_context(Rig(deadline, warn=lambda _: None))
        return self.rig.card

    def claim(self) -> bool:
        """Waiting here would hold Dask's GPU resource, which the run that has the card needs in order to finish."""
        assert self.rig
        return self.rig.try_claim()

    def load(self, case: Case, files: Mapping[Path, bytes], reference: Precompiled) -> None:
        assert self.rig
        parcel.place(files)
        self._case, self.rig.precompiled = case, reference

    def screen(self, build: Build, cutoff: float, dump: Path | None) -> tuple[Result, bytes | None]:
        """With the contents of the dump, if one was made."""
        assert self.rig
        result = self.rig.screen(self._case, build, cutoff, dump)
        if not isinstance(result, Fault) or not dump or not dump.exists():
            return result, None
        dumped = dump.read_bytes()
        dump.unlink()
        return replace(result, detail=self.at_home(result.detail)), dumped

    def heat(self, contestants: Mapping[int, Contestant], rounds: int, schedule: Schedule) -> dict[int, Result]:
        assert self.rig
        return self.rig.heat(self._case, contestants, rounds, schedule)

    def at_home(self, message: Any) -> Any:
        """With the paths as the user knows them."""
        return message.replace(str(self.root), "") if isinstance(message, str) else message


def serve(name: str, method: str, arguments: bytes) -> bytes:
    """The result, the error and the rig's log. Errors are returned, so that any that Dask raises is Dask's own."""
    outpost = _outposts.get(name)
    if not outpost or not (outpost.rig or method == "open"):
        return pickle.dumps((None, Lost("it was restarted"), None))
    answer: tuple[object, Exception | None]
    try:
        answer = getattr(outpost, method)(*parcel.unpack(arguments, outpost.root)), None
    except Exception as error:
        error.args = tuple(map(outpost.at_home, error.args))
        answer = None, error
    return pickle.dumps((*answer, outpost.rig and outpost.rig.log))


def versions() -> tuple[str, str]:
    """Of kernelctl and NVRTC. Two checkouts can share a version number, so the code that measures is hashed too."""
    package = Path(__file__).parents[1]
    folders = [package / name for name in ("cluster", "measure", "runtime", "compiler", "device", "spec")]
    files = sorted(path for folder in folders for path in folder.iterdir() if path.suffix in (".py", ".cu"))
    code = digest(b"".join(path.read_bytes() for path in files))[:8]
    return f"kernelctl {__version__} (code {code})", toolkit.version()
