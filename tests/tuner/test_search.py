"""These tests cover the search strategy and `kernelctl replay`."""

import gzip
import itertools
import math
from pathlib import Path

import numpy as np
import pytest

from kernelctl.errors import InputError
from kernelctl.tuner.search import bayesian as strategy
from kernelctl.tuner.search.bayesian import BayesianSearch
from kernelctl.tuner.search.gaussian_process import GaussianProcess, encode
from kernelctl.tuner.search.recorded_space import RecordedSpace, read_recorded_space
from kernelctl.tuner.search.replay import replay

GRID = list(
    itertools.product([16, 32, 48, 64, 96, 128], range(1, 9), [1, 2, 4, 8], ["row", "column", "zigzag"], range(4))
)
COLUMNS = list(zip(*GRID, strict=True))


def bowl(tile, stages, width, order, _):
    return 1 + math.log2(tile / 64) ** 2 + abs(stages - 5) / 4 + abs(math.log2(width * stages / 20)) + (order != "row")


BOWL = RecordedSpace(COLUMNS, [bowl(*config) for config in GRID])


def test_it_finds_an_optimum_that_chance_would_miss():
    """Four of the 2,304 configs are best, so 90 blind draws find one in a seventh of all runs."""
    assert sum(BOWL.best(replay(BOWL, 90, seed)) == BOWL.best() for seed in range(10)) >= 9


def test_it_learns_to_avoid_failures():
    space = RecordedSpace(COLUMNS, [None if config[0] * config[2] > 128 else bowl(*config) for config in GRID])
    later = [space.times[row] for seed in range(5) for row in replay(space, 60, seed)[20:]]
    assert later.count(None) / len(later) < 0.6 * space.times.count(None) / len(GRID)


def test_a_run_depends_on_its_seed_and_only_on_the_times_that_it_paid_for():
    rows = replay(BOWL, 40, 3)
    hidden = RecordedSpace(COLUMNS, [time if row in rows else 1e-3 for row, time in enumerate(BOWL.times)])
    assert replay(hidden, 40, 3) == rows != replay(BOWL, 40, 4)


def test_starts_come_first_and_a_true_guide_helps():
    times = np.random.default_rng(0).uniform(1, 9, len(GRID)).tolist()  # nothing but the guide explains these
    search, rows = BayesianSearch(COLUMNS, starts=[7, 5, 7], guide=times), []
    while len(rows) < 40:
        for row in search.ask(4):
            search.tell(row, times[row])
            rows.append(row)
    assert rows[:2] == [7, 5]
    assert np.median([times[row] for row in rows[20:]]) < 3


@pytest.mark.parametrize("time_of", [lambda row: None, lambda row: 2.0, lambda row: 10.0 ** (row % 19 - 9)])
@pytest.mark.parametrize("batch", [1, 7])
def test_every_row_is_asked_once_whatever_the_times(time_of, batch, monkeypatch):
    monkeypatch.setattr(strategy, "MAX_MODELLED", 24)
    columns = [[row % 6 for row in range(60)], [None if row < 30 else row // 12 for row in range(60)], ["same"] * 60]
    search, rows = BayesianSearch(columns), []
    while asked := search.ask(batch):
        rows += asked
        for row in asked:
            search.tell(row, time_of(row))
    assert sorted(rows) == list(range(60))


def test_adding_rows_in_batches_gives_what_starting_again_does():
    rows = np.random.default_rng(0).permutation(len(GRID))[:70].tolist()
    scores = -np.array([BOWL.times[row] for row in rows])
    model = GaussianProcess([encode(column) for column in COLUMNS])
    model.fit(rows[:20], scores[:20])
    for stop in range(20, 71, 5):
        grown, variance = model.predict(rows[:stop], scores[:stop])[0], model.variance
    model._reset_posterior()
    np.testing.assert_allclose(grown, model.predict(rows, scores)[0], atol=0.02)
    np.testing.assert_allclose(variance, model.variance, atol=1e-3)


def test_replay_lists_the_rows_of_each_run(cli):
    lines = [",".join(map(str, [*config, time])) for config, time in zip(GRID, BOWL.times, strict=True)]
    Path("s.csv.gz").write_bytes(gzip.compress("\n".join(["a,b,c,d,e,time_ms", *lines]).encode()))
    found = cli("replay", "s.csv.gz", "--budget", 30, "--runs", 3, "--json", present=False).json
    assert found["runs"] == [replay(BOWL, 30, seed) for seed in range(3)]
    assert [len(set(rows)) for rows in found["runs"]] == [30] * 3
    assert found["score"] == pytest.approx(np.mean([BOWL.best() / BOWL.best(rows) for rows in found["runs"]]))


def test_a_space_within_the_budget_is_exhausted(cli):
    Path("s.csv").write_text("a,time_ms\n1,\n2,3.5\n3,1.5\n")
    assert cli("replay", "s.csv", "--runs", 1, "--json").json["runs"] == [[0, 1, 2]]
    assert "1 of 1" in cli("replay", "s.csv", "--runs", 1).stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "one column time_ms"),
        (b"a,time_ms\n1,\n", "no config has a time"),
        (b"a,time_ms\n1,2\n1\n", "line 3: expected 2 values, found 1"),
        (b"a,time_ms\n1,nan\n", "line 2: time_ms must be a positive number"),
        (b"a,time_ms\n1,0\n", "line 2: time_ms must be a positive number"),
        (b"\xff\xfe", "can't decode"),
        (gzip.compress(b"a,time_ms\n1,2\n", mtime=0)[:-9], "ended before"),
    ],
)
def test_a_bad_recording_is_refused(content, message):
    if content is not None:
        Path("s.csv.gz").write_bytes(content)
    with pytest.raises(InputError, match=f"^s.csv.gz: .*{message}"):
        read_recorded_space(Path("s.csv.gz"))


@pytest.mark.public_spaces
def test_the_mean_score_on_the_recorded_spaces_after_50_evaluations(public_spaces):
    spaces = [read_recorded_space(path) for path in sorted(public_spaces.glob("*.csv.gz"))]
    assert (
        np.mean([space.best() / space.best(replay(space, 50, seed)) for space in spaces for seed in range(20)]) >= 0.9
    )
