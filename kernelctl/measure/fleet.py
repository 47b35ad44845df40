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

from kernelctl.device.context import Card
from kernelctl.errors import MachineError
from kernelctl.measure.results import Fault, Result
from kernelctl.measure.rig import Key, Lost
from kernelctl.measure.sentry import Log
from kernelctl.measure.session import Build, Contestant
from kernelctl.measure.timing import Schedule
from kernelctl.spec.problem import Case
from kernelctl.threads import Item, Made, side_by_side
from kernelctl.worker import WorkerDied


class Station(Protocol):
    """One GPU: a rig, here or on another machine."""

    name: str
    card: Card
    deadline: float
    log: Log

    def screen(self, case: Case, build: Build, cutoff: float, dump: Path | None = None) -> Result: ...

    def heat(
        self, case: Case, contestants: Mapping[int, Contestant], rounds: int, schedule: Schedule
    ) -> dict[int, Result]: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class _Seat:
    station: Station
    case: Case | None = None  # the last that it worked on
    is_busy: bool = False
    is_lost: bool = False
    done: Counter[str] = field(default_factory=Counter)


class Fleet:
    def __init__(self, stations: Sequence[Station], report: Callable[[str], None], patience: float = 0) -> None:
        """Once all the stations are lost, another has `patience` seconds to join."""
        self.card, self.deadline = stations[0].card, stations[0].deadline
        self._report, self._patience = report, patience
        self._seats = [_Seat(station) for station in stations]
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
        for seat in self._live():
            seat.station.close()

    @property
    def size(self) -> int:
        return max(len(self._live()), 1)

    def join(self, station: Station) -> None:
        with self._changed:
            self._seats.append(_Seat(station))
            self._changed.notify_all()

    def each_problem(self, work: Callable[[Item], Made], problems: Iterable[Item], count: int) -> Iterator[Made]:
        """Like `map`, with a problem under way for each GPU."""
        self._problems_left = count

        def counted(problem: Item) -> Made:
            made = work(problem)
            with self._changed:
                self._problems_left -= 1
            return made

        return side_by_side(counted, problems, lambda: min(self.size, count))

    def each_config(self, work: Callable[[Item], Made], configs: Iterable[Item]) -> Iterator[Made]:
        """Like `map`, on one problem's share of the GPUs."""
        return side_by_side(work, configs, lambda: self.size // max(self._problems_left, 1))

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

    def screen(self, case: Case, build: Build, cutoff: float, dump: Path | None = None) -> Result:
        return self._run(case, "screened", lambda station: [station.screen(case, build, cutoff, dump)])[0]

    def heat(
        self, case: Case, contestants: Mapping[Key, Contestant], rounds: int, schedule: Schedule
    ) -> dict[Key, Result]:
        numbered = dict(enumerate(contestants.values()))
        results = self._run(case, "heats", lambda station: [*station.heat(case, numbered, rounds, schedule).values()])
        return dict(zip(contestants, results, strict=True))

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"name": seat.station.name, "gpu": self.card.gpu.name, "lost": seat.is_lost}
            | {kind: seat.done[kind] for kind in ("screened", "heats")}
            | asdict(seat.station.log)
            for seat in self._seats
        ]

    def _run(self, case: Case, kind: str, measure: Callable[[Station], list[Result]]) -> list[Result]:
        """What a lost GPU was doing goes to another. What a killed process was doing is tried once more."""
        is_retry = False
        while True:
            seat = self._take(case)
            try:
                results = measure(seat.station)
                if is_retry or not any(isinstance(r, Fault) and r.cause == "environment" for r in results):
                    seat.done[kind] += 1
                    return results
                is_retry = True
            except WorkerDied:
                if is_retry:
                    raise
                is_retry = True
            except Lost as error:
                seat.is_lost = True
                seat.station.close()
                if not self._is_closed:
                    self._report(f"lost {seat.station.name} ({error}); its work is done again")
                    if self._patience and not self._live():
                        self._report(f"waiting up to {self._patience:g} s for another {self.card.gpu.name}")
            finally:
                with self._changed:
                    seat.is_busy = False
                    self._changed.notify_all()

    def _take(self, case: Case) -> _Seat:
        with self._changed:
            while not self._is_closed and self._changed.wait_for(self._has_news, self._patience):
                idle = [seat for seat in self._live() if not seat.is_busy]
                fit = [s for s in idle if s.case is case] or [s for s in idle if s.case not in self._attended]
                if fit:
                    fit[0].is_busy, fit[0].case = True, case
                    return fit[0]
                if not self._is_closed:
                    self._changed.wait()
        raise MachineError(f"every {self.card.gpu.name} was lost; the same command resumes where this run stopped")

    def _has_news(self) -> bool:
        return self._is_closed or bool(self._live())

    def _live(self) -> list[_Seat]:
        return [seat for seat in self._seats if not seat.is_lost]
