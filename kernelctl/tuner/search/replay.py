"""This module runs the search on a recorded space, where looking up a time takes the place of measuring it."""

from kernelctl.tuner.search.bayesian import BATCH, BayesianSearch
from kernelctl.tuner.search.recorded_space import RecordedSpace


def replay(space: RecordedSpace, budget: int, seed: int, batch: int = BATCH) -> list[int]:
    """Return the rows that one run of the search evaluates, in order."""
    legal = space.legal
    if budget >= len(legal):
        return legal
    search = BayesianSearch([[column[row] for row in legal] for column in space.columns], seed)
    rows: list[int] = []
    while len(rows) < budget:
        for index in search.ask(min(batch, budget - len(rows))):
            search.tell(index, space.times[legal[index]])
            rows.append(legal[index])
    return rows
