"""This module gives short labels to problems, which may have twenty keys of which three matter."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kernelctl.bench.results_reader import Measurement
from kernelctl.spec.manifest.model import Problem, describe

MAX_KEYS = 4  # if more keys than this vary, a label names a key only where it does not have its usual value


class ProblemLabels:
    """This labels each of a set of problems by the values in which it differs from the `usual` ones."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        counts: dict[str, Counter[int | str]] = defaultdict(Counter)
        for problem in problems:
            for key, value in problem.items():
                counts[key][value] += 1
        most_common = {key: count.most_common(1)[0] for key, count in counts.items()}
        varying = sum(times < len(problems) for _, times in most_common.values())
        min_count = len(problems) if varying <= MAX_KEYS else len(problems) // 2 + 1
        self.usual = {key: value for key, (value, times) in most_common.items() if times >= min_count and varying}

    def __call__(self, problem: Problem) -> str:
        return describe({key: value for key, value in problem.items() if self.usual.get(key) != value}) or "as above"


def by_kernel(rows: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    """Return the rows grouped by their kernel's name, in order of appearance."""
    kernels = defaultdict(list)
    for row in rows:
        kernels[row.kernel].append(row)
    return kernels
