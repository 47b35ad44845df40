"""This script scores the search, and random sampling beside it, on recorded spaces.

python tests/benchmarks/search_quality.py SPACE.csv.gz... [--runs 20] [--batch 4] [--shake]

With --shake, each run has its own constants: those of the search, each times a random factor between 1/2 and 2.
"""

import argparse
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np

from kernelctl.tuner.search import bayesian, gaussian_process
from kernelctl.tuner.search.bayesian import BATCH
from kernelctl.tuner.search.recorded_space import read_recorded_space
from kernelctl.tuner.search.replay import replay

STOPS = (50, 200)
CONSTANTS = {
    bayesian: ("INITIAL_CONFIGS", "SETTLED", "EXPLORATION", "SHORTLIST", "NEIGHBOURS_FROM", "NEIGHBOUR_EVERY"),
    gaussian_process: ("PRIOR_WEIGHT", "PRIOR_WIDTH", "NOISE", "MIN_NOISE", "FIT_STEPS", "FIT_RATE"),
}


def shaken(space, budget, seed, batch):
    rng = np.random.default_rng([seed, 1])
    with ExitStack() as patches:
        for module, names in CONSTANTS.items():
            for name in names:
                value = getattr(module, name) * 2 ** rng.uniform(-1, 1)
                is_count = isinstance(getattr(module, name), int)
                patches.enter_context(patch.object(module, name, round(value) if is_count else value))
        return replay(space, budget, seed, batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", nargs="+", type=Path)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--shake", action="store_true")
    args = parser.parse_args()
    print("space | configs | after 50 | after 200 | random 50 | random 200 | ms of CPU an evaluation")
    table = []
    for path in args.spaces:
        space = read_recorded_space(path)
        started = time.process_time()
        runs = [(shaken if args.shake else replay)(space, STOPS[-1], seed, args.batch) for seed in range(args.runs)]
        cost = (time.process_time() - started) * 1e3 / sum(map(len, runs))
        blind = [np.random.default_rng(seed).permutation(len(space.times)) for seed in range(args.runs)]
        best = space.best()
        scores = [np.mean([best / space.best(rows[:n]) for rows in each]) for each in (runs, blind) for n in STOPS]
        table.append([*scores, cost])
        print(path.name, len(space.times), *(f"{figure:.3f}" for figure in table[-1]), sep=" | ", flush=True)
    print("mean", "", *(f"{figure:.3f}" for figure in np.mean(table, axis=0)), sep=" | ")
