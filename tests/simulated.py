"""A GPU that runs nothing, and whose times are a function of the problem and the launch."""

import random
from pathlib import Path
from types import SimpleNamespace

from support import H100

from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.fleet import Fleet
from kernelctl.measure.results import Fault, Timing
from kernelctl.tune.field import Subset
from kernelctl.tune.job import Settings
from kernelctl.tune.journal import Journal
from kernelctl.tune.tuner import Tuner


class Station:
    """`clock(case, build)` gives microseconds or a fault. The card's speed wanders from one problem to the next."""

    name, deadline, card = "simulated", 10.0, SimpleNamespace(gpu=H100, driver=1)

    def __init__(self, clock, noise=0.005, seed=0):
        self._clock, self._noise, self._rng = clock, noise, random.Random(seed)
        self.screened = []

    def _time(self, case, build):
        if isinstance(us := self._clock(case, build), Fault):
            return us
        wander = random.Random(str(case)).gauss(1, self._noise)
        return Timing((us * wander * self._rng.gauss(1, self._noise),) * 3, 1)

    def screen(self, case, build, cutoff, dump=None):
        self.screened.append(case.problem)
        return self._time(case, build)

    def heat(self, case, contestants, rounds, schedule):
        return {key: self._time(case, build) for key, build in contestants.items()}

    def close(self):
        pass


def tune(tasks, station, tables="tables", fresh=True, **settings):
    progress = SimpleNamespace(begin=lambda *_: None, advance=lambda *_: None)
    with CompilerPool(2) as pool, Journal(fresh) as journal, Fleet([station], print) as fleet:
        tuner = Tuner(H100, Settings(Path(tables), Subset(), **settings), pool, progress, (fleet, journal))
        return list(tuner.run(tasks))


def unbuilt(plan):
    """For asking a clock directly."""
    return SimpleNamespace(plan=plan)
