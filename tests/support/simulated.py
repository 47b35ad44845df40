"""A GPU that runs nothing, and whose times are a function of the problem and the launch."""

import random
from pathlib import Path
from types import SimpleNamespace

from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.results import Fault, Timing
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.tuner.candidates import SpaceFilter
from kernelctl.tuner.job import TuneOptions
from kernelctl.tuner.journal import Journal
from kernelctl.tuner.tuner import Tuner
from support import H100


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

    def compare(self, case, configs_or_peers, rounds, sampling):
        return {key: self._time(case, build) for key, build in configs_or_peers.items()}

    def check(self, case, compiled):
        return [us if isinstance(us := self._clock(case, build), Fault) else None for build in compiled]

    def compare_rows(self, case, compiled, smaller_case, smaller_compiled):
        return None

    def close(self):
        pass


def tune(tasks, runner, tables="tables", fresh=True, **settings):
    progress = SimpleNamespace(begin=lambda *_: None, advance=lambda *_: None)
    with CompilerPool(2) as pool, Journal(fresh) as journal, RunnerPool([runner], print) as runner_pool:
        tuner = Tuner(
            H100, TuneOptions(Path(tables), SpaceFilter(), **settings), pool, progress, (runner_pool, journal)
        )
        return list(tuner.run(tasks))


def unbuilt(plan):
    """For asking a clock directly."""
    return SimpleNamespace(plan=plan)
