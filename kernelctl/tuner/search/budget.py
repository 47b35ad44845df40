"""This module reads `tune --budget`, and shares its time among the problems."""

import math
import re
import time
from dataclasses import dataclass

from kernelctl.compiler.limits import default_jobs
from kernelctl.errors import InputError
from kernelctl.tuner.search.bayesian import BATCH

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600}
MIN_ROUNDS = 8  # a count is spent in at least this many batches where it can be, so that the model gets to learn
SEARCH_SHARE = 0.8  # of a problem's time; the finals get the rest


@dataclass(frozen=True)
class Budget:
    """A `Budget` is a count of configs for each problem, or a time for the whole run."""

    count: float = math.inf  # configs for each problem
    ends: float = math.inf  # by time.monotonic()
    jobs: int | None = None  # compiler processes

    @staticmethod
    def parse(text: str, started: float, jobs: int | None = None) -> "Budget":
        text = text.strip().lower()
        if re.fullmatch(r"[0-9]{1,18}", text) and int(text):
            return Budget(count=int(text), jobs=jobs)
        found = re.fullmatch(r"([0-9]{0,9}\.?[0-9]{1,9}) ?([a-z]+)", text)
        if found and found[2] in _SECONDS and float(found[1]):
            return Budget(ends=started + float(found[1]) * _SECONDS[found[2]], jobs=jobs)
        raise InputError(f"--budget {text}: expected a count for each problem (50), or a total time (90s, 5m, 1.5h)")

    @property
    def is_spent(self) -> bool:
        return time.monotonic() >= self.ends

    def search_ends(self, problems_left: int) -> float:
        """Return when the next problem's search should stop. Time that one does not use goes to the others."""
        now = time.monotonic()
        return now + SEARCH_SHARE * (self.ends - now) / problems_left

    @property
    def batch(self) -> int:
        """Return how many configs are compiled together."""
        compilers = self.jobs or default_jobs()
        return int(max(BATCH, min(compilers, self.count / MIN_ROUNDS)))
