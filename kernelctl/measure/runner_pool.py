"""This module shares work among any number of GPUs of one model.

Each problem keeps to one GPU, which then makes its inputs and reference only once. When there are fewer problems left
than GPUs, the spare ones help to screen. A comparison is never split, since times from two GPUs are not comparable.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self, cast

from kernelctl.device.context import DeviceInfo
from kernelctl.errors import MachineError
from kernelctl.measure.interference import InterferenceLog
from kernelctl.measure.local_runner import DeviceLost, Key
from kernelctl.measure.results import Fault, Result
from kernelctl.measure.worker.gpu_worker import CompiledConfig, ConfigOrPeer
from kernelctl.measure.worker.timer import SamplingPlan
from kernelctl.spec.expr.tree import cdiv
from kernelctl.spec.problem import Case
from kernelctl.threads import R, T, parallel_map


class Runner(Protocol):
    """A `Runner` verifies and times configs on one GPU, here or on another machine."""

    name: str
    card: DeviceInfo
    deadline: float
    log: InterferenceLog

    def screen(self, case: Case, compiled: CompiledConfig, cutoff: float, dump: Path | None = None) -> Result:
        """Verify a config and time it briefly, stopping early if it is slower than `cutoff` microseconds."""

    def compare(
        self, case: Case, configs_or_peers: Mapping[int, ConfigOrPeer], rounds: int, sampling: SamplingPlan
    ) -> dict[int, Result]:
        """Verify configs and peers, and time them in turn, round after round."""

    def check(self, case: Case, compiled: Sequence[CompiledConfig]) -> list[Fault | None]:
        """Verify each config's outputs without timing it, and return its fault, or None if it passes."""

    def compare_rows(
        self, case: Case, compiled: CompiledConfig, smaller_case: Case, smaller_compiled: CompiledConfig
    ) -> Fault | None:
        """Return a fault unless the rows of the smaller batch have the same bits as the first rows of the larger."""

    def close(self) -> None:
        """Give up the GPU. A call that is under way raises DeviceLost."""


@dataclass(eq=False)
class _Member:
    runner: Runner
    case: Case | None = None  # the last that it timed
    thread: int = 0  # the last that used it
    is_busy: bool = False
    is_lost: bool = False
    calls: Counter[str] = field(default_factory=Counter)  # those that it finished, by method


class RunnerPool:
    """A `RunnerPool` has the methods of a `Runner`, and passes each call to one of its runners that is idle."""

    def __init__(self, runners: Sequence[Runner], report: Callable[[str], None], patience: float = 0) -> None:
        """Pool the runners. Once all of them are lost, another has `patience` seconds to join."""
        self.card, self.deadline = runners[0].card, runners[0].deadline
        self._report, self._patience = report, patience
        self._members = [_Member(runner) for runner in runners]
        self._changed = threading.Condition()
        self._reserved: set[Case] = set()
        self._problems_left = 0
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close all the runners."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for member in self._live():
            member.runner.close()

    @property
    def size(self) -> int:
        """Return the number of GPUs that are not lost, or 1 if all are."""
        return max(len(self._live()), 1)

    def join(self, runner: Runner) -> None:
        """Add a runner while the run is under way."""
        with self._changed:
            self._members.append(_Member(runner))
            self._changed.notify_all()

    def each_problem(self, work: Callable[[T, int], R], problems: Iterable[T], count: int) -> Iterator[R]:
        """Map `work` over `count` problems, with one under way for each GPU. It is told how many each GPU has left."""
        self._problems_left = count

        def run(numbered: tuple[int, T]) -> R:
            index, problem = numbered
            result = work(problem, cdiv(count - index, self.size))
            with self._changed:
                self._problems_left -= 1
            return result

        return parallel_map(run, enumerate(problems), lambda: min(self.size, count))

    def each_config(self, work: Callable[[T], R], configs: Iterable[T]) -> Iterator[R]:
        """Map `work` over one problem's configs, on that problem's share of the GPUs."""
        return parallel_map(work, configs, lambda: self.size // max(self._problems_left, 1))

    @contextmanager
    def reserving(self, case: Case) -> Iterator[None]:
        """Reserve the GPUs that time this case, so that none is given another case to time meanwhile."""
        with self._changed:
            self._reserved.add(case)
        try:
            yield
        finally:
            with self._changed:
                self._reserved.discard(case)
                self._changed.notify_all()

    def screen(self, case: Case, compiled: CompiledConfig, cutoff: float, dump: Path | None = None) -> Result:
        """Verify a config and time it briefly, stopping early if it is slower than `cutoff` microseconds."""
        return cast("Result", self._call("screen", case, compiled, cutoff, dump))

    def compare(
        self, case: Case, configs_or_peers: Mapping[Key, ConfigOrPeer], rounds: int, sampling: SamplingPlan
    ) -> dict[Key, Result]:
        """Verify configs and peers, and time them in turn on one GPU, round after round."""
        results = self._call("compare", case, dict(enumerate(configs_or_peers.values())), rounds, sampling)
        return dict(zip(configs_or_peers, results.values(), strict=True))

    def check(self, case: Case, compiled: Sequence[CompiledConfig]) -> list[Fault | None]:
        """Verify each config's outputs without timing it, and return its fault, or None if it passes."""
        return list(self._call("check", case, compiled))

    def compare_rows(
        self, case: Case, compiled: CompiledConfig, smaller_case: Case, smaller_compiled: CompiledConfig
    ) -> Fault | None:
        """Return a fault unless the rows of the smaller batch have the same bits as the first rows of the larger."""
        return cast("Fault | None", self._call("compare_rows", case, compiled, smaller_case, smaller_compiled))

    def to_json(self) -> list[dict[str, Any]]:
        """Return what each GPU did, for the `workers` of `tune --json`."""
        return [
            {"name": member.runner.name, "gpu": self.card.gpu.name, "lost": member.is_lost}
            | {"screened": member.calls["screen"], "heats": member.calls["compare"]}
            | asdict(member.runner.log)
            for member in self._members
        ]

    def _call(self, method: str, case: Case, *args: object) -> Any:
        """Call an idle runner. A lost GPU's work goes to another, and a fault of the environment gets one more try."""
        is_retry = False
        while True:
            member = self._take(case, is_timed=method in ("screen", "compare"))
            try:
                answer = getattr(member.runner, method)(case, *args)
                if is_retry or not _blames_environment(answer):
                    member.calls[method] += 1
                    return answer
                is_retry = True
            except DeviceLost as error:
                self._lose(member, error)
            finally:
                with self._changed:
                    member.is_busy = False
                    self._changed.notify_all()

    def _take(self, case: Case, is_timed: bool) -> _Member:
        """Wait for an idle runner that may work on the case, and mark it busy.

        An untimed check is often made while another case is attended. It then borrows that case's GPU.
        """
        thread = threading.get_ident()
        with self._changed:
            while not self._is_closed and self._changed.wait_for(self._is_closed_or_has_runners, self._patience):
                idle = [member for member in self._live() if not member.is_busy]
                fit = [m for m in idle if m.case is case] or [m for m in idle if m.case not in self._reserved]
                if not is_timed:
                    fit = fit or sorted(idle, key=lambda member: member.thread != thread)
                if fit:
                    fit[0].is_busy, fit[0].thread = True, thread
                    fit[0].case = case if is_timed else fit[0].case
                    return fit[0]
                if not self._is_closed:
                    self._changed.wait()
        raise MachineError(f"every {self.card.gpu.name} was lost; the same command resumes where this run stopped")

    def _lose(self, member: _Member, error: DeviceLost) -> None:
        member.is_lost = True
        member.runner.close()
        if not self._is_closed:
            self._report(f"lost {member.runner.name} ({error}); its work is done again")
            if self._patience and not self._live():
                self._report(f"waiting up to {self._patience:g} s for another {self.card.gpu.name}")

    def _is_closed_or_has_runners(self) -> bool:
        return self._is_closed or bool(self._live())

    def _live(self) -> list[_Member]:
        return [member for member in self._members if not member.is_lost]


def _blames_environment(answer: object) -> bool:
    """Return whether a result, or any in a list or dict of them, is a fault that the config did not cause."""
    results = answer.values() if isinstance(answer, dict) else answer if isinstance(answer, list) else [answer]
    return any(isinstance(result, Fault) and result.cause == "environment" for result in results)
