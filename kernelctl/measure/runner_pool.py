"""Any number of GPUs of one model, used as one rig.

Each problem keeps to one GPU, which then makes its inputs and reference only once. When there are fewer problems left
than GPUs, the spare ones help with their screening. A heat is never split: times from two cards are not comparable.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from kernelctl.device.context import DeviceInfo
from kernelctl.errors import MachineError
from kernelctl.measure.interference import InterferenceLog
from kernelctl.measure.local_runner import DeviceLost, Key
from kernelctl.measure.results import Fault, Result
from kernelctl.measure.worker.gpu_worker import CompiledConfig, ConfigOrPeer
from kernelctl.measure.worker.timer import SamplingPlan
from kernelctl.spec.problem import Case
from kernelctl.threads import R, T, parallel_map
from kernelctl.worker import WorkerDied


class Runner(Protocol):
    """One GPU: a rig, here or on another machine."""

    name: str
    card: DeviceInfo
    deadline: float
    log: InterferenceLog

    def screen(self, case: Case, build: CompiledConfig, cutoff: float, dump: Path | None = None) -> Result: ...

    def compare(
        self, case: Case, configs_or_peers: Mapping[int, ConfigOrPeer], rounds: int, sampling: SamplingPlan
    ) -> dict[int, Result]: ...

    def check(self, case: Case, compiled: Sequence[CompiledConfig]) -> list[Fault | None]: ...

    def compare_rows(
        self, case: Case, compiled: CompiledConfig, smaller_case: Case, smaller_compiled: CompiledConfig
    ) -> Fault | None: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class _Member:
    runner: Runner
    case: Case | None = None  # the last that it worked on
    thread: int = 0  # the last that used it
    is_busy: bool = False
    is_lost: bool = False
    done: Counter[str] = field(default_factory=Counter)


class RunnerPool:
    def __init__(self, runners: Sequence[Runner], report: Callable[[str], None], patience: float = 0) -> None:
        """Once all the stations are lost, another has `patience` seconds to join."""
        self.card, self.deadline = runners[0].card, runners[0].deadline
        self._report, self._patience = report, patience
        self._members = [_Member(runner) for runner in runners]
        self._changed = threading.Condition()
        self._attended: set[Case] = set()
        self._problems_left = 0
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for member in self._live():
            member.runner.close()

    @property
    def size(self) -> int:
        return max(len(self._live()), 1)

    def join(self, runner: Runner) -> None:
        with self._changed:
            self._members.append(_Member(runner))
            self._changed.notify_all()

    def each_problem(self, work: Callable[[T], R], problems: Iterable[T], count: int) -> Iterator[R]:
        """Like `map`, with a problem under way for each GPU."""
        self._problems_left = count

        def counted(problem: T) -> R:
            made = work(problem)
            with self._changed:
                self._problems_left -= 1
            return made

        return parallel_map(counted, problems, lambda: min(self.size, count))

    def each_config(self, work: Callable[[T], R], configs: Iterable[T]) -> Iterator[R]:
        """Like `map`, on one problem's share of the GPUs."""
        return parallel_map(work, configs, lambda: self.size // max(self._problems_left, 1))

    @contextmanager
    def attending(self, case: Case) -> Iterator[None]:
        """Meanwhile, a GPU that has worked on the case is given no other."""
        with self._changed:
            self._attended.add(case)
        try:
            yield
        finally:
            with self._changed:
                self._attended.discard(case)
                self._changed.notify_all()

    def screen(self, case: Case, build: CompiledConfig, cutoff: float, dump: Path | None = None) -> Result:
        return self._run(case, "screened", lambda runner: [runner.screen(case, build, cutoff, dump)])[0]

    def compare(
        self, case: Case, configs_or_peers: Mapping[Key, ConfigOrPeer], rounds: int, sampling: SamplingPlan
    ) -> dict[Key, Result]:
        numbered = dict(enumerate(configs_or_peers.values()))
        results = self._run(case, "heats", lambda runner: [*runner.compare(case, numbered, rounds, sampling).values()])
        return dict(zip(configs_or_peers, results, strict=True))

    def check(self, case: Case, compiled: Sequence[CompiledConfig]) -> list[Fault | None]:
        """Verify each config's outputs without timing it, and return its fault, or None if it passes."""
        return self._run(case, "checked", lambda runner: runner.check(case, compiled))

    def compare_rows(
        self, case: Case, compiled: CompiledConfig, smaller_case: Case, smaller_compiled: CompiledConfig
    ) -> Fault | None:
        """Return a fault unless the rows of the smaller batch have the same bits as the first rows of the larger."""
        arguments = (case, compiled, smaller_case, smaller_compiled)
        return self._run(case, "checked", lambda runner: [runner.compare_rows(*arguments)])[0]

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"name": member.runner.name, "gpu": self.card.gpu.name, "lost": member.is_lost}
            | {kind: member.done[kind] for kind in ("screened", "heats")}
            | asdict(member.runner.log)
            for member in self._members
        ]

    def _run(self, case: Case, kind: str, measure: Callable[[Runner], list[R]]) -> list[R]:
        """What a lost GPU was doing goes to another. What a killed process was doing is tried once more."""
        is_retry = False
        while True:
            member = self._take(case, is_check=kind == "checked")
            try:
                results = measure(member.runner)
                if is_retry or not any(isinstance(r, Fault) and r.cause == "environment" for r in results):
                    member.done[kind] += 1
                    return results
                is_retry = True
            except WorkerDied:
                if is_retry:
                    raise
                is_retry = True
            except DeviceLost as error:
                member.is_lost = True
                member.runner.close()
                if not self._is_closed:
                    self._report(f"lost {member.runner.name} ({error}); its work is done again")
                    if self._patience and not self._live():
                        self._report(f"waiting up to {self._patience:g} s for another {self.card.gpu.name}")
            finally:
                with self._changed:
                    member.is_busy = False
                    self._changed.notify_all()

    def _take(self, case: Case, is_check: bool) -> _Member:
        with self._changed:
            while not self._is_closed and self._changed.wait_for(self._has_news, self._patience):
                idle = [member for member in self._live() if not member.is_busy]
                fit = [s for s in idle if s.case is case] or [s for s in idle if s.case not in self._attended]
                if is_check:
                    # It may be made while another case is attended, so it borrows a GPU and leaves it that case's.
                    fit = fit or sorted(idle, key=lambda member: member.thread != threading.get_ident())
                if fit:
                    fit[0].is_busy, fit[0].thread = True, threading.get_ident()
                    fit[0].case = fit[0].case if is_check else case
                    return fit[0]
                if not self._is_closed:
                    self._changed.wait()
        raise MachineError(f"every {self.card.gpu.name} was lost; the same command resumes where this run stopped")

    def _has_news(self) -> bool:
        return self._is_closed or bool(self._live())

    def _live(self) -> list[_Member]:
        return [member for member in self._members if not member.is_lost]
