"""A GPU that runs nothing, and whose times are a function of the problem and the launch."""

import random
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from kernelctl.compiler.pool import CompilerPool
from kernelctl.measure.results import Fault, Timing
from kernelctl.measure.runner_pool import RunnerPool
from kernelctl.tuner.context import TuneContext
from kernelctl.tuner.evaluators.measuring import MeasuringBackend
from kernelctl.tuner.journal import Journal
from kernelctl.tuner.options import TuneOptions
from kernelctl.tuner.progress import Progress
from kernelctl.tuner.tuner import Tuner
from support import H100


class SimulatedRunner:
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


@contextmanager
def open_tuner(runner, tables="tables", fresh=True, budget=None, **options):
    options = TuneOptions(Path(tables), fresh=fresh, **options)
    with CompilerPool(2) as pool, Journal(fresh) as journal, RunnerPool([runner], print) as runners:
        backend = MeasuringBackend(runners, journal, pool, options.thorough)
        yield Tuner(TuneContext(H100, options, pool, backend, Progress(), budget))


def tune(tasks, runner, *args, **options):
    """Return the results of tuning the tasks on a simulated runner."""
    with open_tuner(runner, *args, **options) as tuner:
        return tuner.run(tasks)


def unbuilt(plan):
    """Return a config with no cubins, for asking a clock directly."""
    return SimpleNamespace(plan=plan)
