"""This is `kernelctl replay`, which scores the search on a recorded space."""

import statistics
import time
from pathlib import Path

import click

from kernelctl.cli import options
from kernelctl.cli.numbers import Count
from kernelctl.cli.output import print_json, print_table, say
from kernelctl.tuner.search.bayesian import BATCH
from kernelctl.tuner.search.recorded_space import read_recorded_space
from kernelctl.tuner.search.replay import replay
from kernelctl.wording import counted


@click.command("replay")
@click.argument("space", type=click.Path(path_type=Path), metavar="SPACE")
@click.option("--budget", type=Count(), default=200, show_default=True, help="Evaluations in each run.")
@click.option("--runs", "count", type=Count(), default=20, show_default=True, help="Independent runs.")
@click.option("--seed", type=Count(min=0), default=0, show_default=True, help="The first run's seed.")
@click.option("--batch", type=Count(), default=BATCH, show_default=True, help="Configs that are proposed at once.")
@options.as_json
def command(space: Path, budget: int, count: int, seed: int, batch: int, as_json: bool) -> None:
    """Run the search of `tune --budget` on a recorded space, and score it. Needs no GPU.

    SPACE is T4 results, KTT's results in JSON or XML, a Kernel Tuner cache file, or CSV with a column for each tunable
    and time_ms, which is empty for a config that fails. It may be gzipped. A run's score is the optimum's time over the
    best time that it found.
    """
    recorded = read_recorded_space(space)
    started = time.perf_counter()
    runs = [replay(recorded, budget, seed + index, batch) for index in range(count)]
    cost_ms = (time.perf_counter() - started) * 1e3 / sum(map(len, runs))
    optimum, spent = recorded.best(), len(runs[0])
    if as_json:
        scores = [optimum / recorded.best(rows) for rows in runs]
        about = {"space": str(space), "configs": len(recorded.legal), "optimum_ms": optimum, "budget": budget}
        quality = {"score": statistics.fmean(scores), "scores": scores, "ms_per_evaluation": round(cost_ms, 3)}
        print_json({**about, **quality, "runs": runs})
        return
    lines = []
    for stop in sorted({max(spent // share, 1) for share in (8, 4, 2, 1)}):
        scores = [optimum / recorded.best(rows[:stop]) for rows in runs]
        lines.append([stop, f"{statistics.fmean(scores):.3f}", f"{min(scores):.3f}", f"{scores.count(1)} of {count}"])
    print_table(["evaluations", "mean score", "worst", "found the optimum"], lines, 0)
    configs = counted(len(recorded.legal), "config")
    say(f"\n{configs}, the best at {optimum:g} ms; searching took {cost_ms:.2f} ms an evaluation")
