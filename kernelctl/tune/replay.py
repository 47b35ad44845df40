"""Running the search on a recorded space, where looking up a time stands for measuring it."""

from kernelctl.tune.recorded_space import Recording
from kernelctl.tune.search import BATCH, Search


def replay(recording: Recording, budget: int, seed: int, batch: int = BATCH) -> list[int]:
    """The rows that one run evaluates, in order."""
    legal = recording.legal
    if budget >= len(legal):
        return legal
    search = Search([[column[row] for row in legal] for column in recording.columns], seed)
    rows: list[int] = []
    while len(rows) < budget:
        for index in search.ask(min(batch, budget - len(rows))):
            search.tell(index, recording.times[legal[index]])
            rows.append(legal[index])
    return rows
