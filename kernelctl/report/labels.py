"""Short names for problems, which may have twenty keys of which three matter."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kernelctl.bench.results_reader import Measurement
from kernelctl.spec.manifest.model import Problem, describe

MAX_KEYS = 4  # that vary; past that, a key is named only where it leaves its usual value


class Labels:
    def __init__(self, problems: Sequence[Problem]) -> None:
        counts: dict[str, Counter[int | str]] = defaultdict(Counter)
        for problem in problems:
            for key, value in problem.items():
                counts[key][value] += 1
        commonest = {key: count.most_common(1)[0] for key, count in counts.items()}
        varying = sum(times < len(problems) for _, times in commonest.values())
        enough = len(problems) if varying <= MAX_KEYS else len(problems) // 2 + 1
        self.usual = {key: value for key, (value, times) in commonest.items() if times >= enough and varying}

    def __call__(self, problem: Problem) -> str:
        return describe({key: value for key, value in problem.items() if self.usual.get(key) != value}) or "as above"


def by_kernel(rows: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    kernels = defaultdict(list)
    for row in rows:
        kernels[row.kernel].append(row)
    return kernels
