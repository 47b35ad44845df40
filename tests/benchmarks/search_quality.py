"""Scores the search, and random sampling beside it, on recorded spaces.

python tests/benchmarks/search_quality.py SPACE.csv.gz... [--runs 20] [--batch 4]
"""

import argparse
import time
from pathlib import Path

import numpy as np

from kernelctl.tune.recording import read_recording
from kernelctl.tune.replay import replay
from kernelctl.tune.search import BATCH

STOPS = (50, 200)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", nargs="+", type=Path)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--batch", type=int, default=BATCH)
    args = parser.parse_args()
    print("space | configs | after 50 | after 200 | random 50 | random 200 | ms of CPU an evaluation")
    table = []
    for path in args.spaces:
        space = read_recording(path)
        started = time.process_time()
        runs = [replay(space, STOPS[-1], seed, args.batch) for seed in range(args.runs)]
        cost = (time.process_time() - started) * 1e3 / sum(map(len, runs))
        blind = [np.random.default_rng(seed).permutation(len(space.times)) for seed in range(args.runs)]
        best = space.best()
        scores = [np.mean([best / space.best(rows[:n]) for rows in each]) for each in (runs, blind) for n in STOPS]
        table.append([*scores, cost])
        print(path.name, len(space.times), *(f"{figure:.3f}" for figure in table[-1]), sep=" | ", flush=True)
    print("mean", "", *(f"{figure:.3f}" for figure in np.mean(table, axis=0)), sep=" | ")
