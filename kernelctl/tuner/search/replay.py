"""Running the search on a recorded space, where looking up a time stands for measuring it."""

from kernelctl.tuner.search.bayesian import BATCH, BayesianSearch
from kernelctl.tuner.search.recorded_space import RecordedSpace


def replay(recording: RecordedSpace, budget: int, seed: int, batch: int = BATCH) -> list[int]:
    """The rows that one run evaluates, in order."""
    legal = recording.legal
    if budget >= len(legal):
        return legal
    search = BayesianSearch([[column[row] for row in legal] for column in recording.columns], seed)
    rows: list[int] = []
    while len(rows) < budget:
        for index in search.ask(min(batch, budget - len(rows))):
            search.tell(index, recording.times[legal[index]])
            rows.append(legal[index])
    return rows
