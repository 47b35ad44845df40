"""`tune --max-kernels`, and the weights of a workload."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import H100, sizes, small_transpose

from kernelctl.errors import InputError
from kernelctl.spec.workload import resolve_tasks
from kernelctl.tuner.max_kernels import pick

TUNE = ["tune", "--tables", "tables"]
TABLE = Path("tables", H100.name, "transpose.yaml")


def workload(*rows):
    Path("w.yaml").write_text(yaml.safe_dump([{"kernel": "kernel", "n": 50} | row for row in rows]))
    return "w.yaml"


def tiles():
    (table,) = Path("tables").glob("*/transpose.yaml")
    return [entry["config"]["TILE"] for entry in yaml.safe_load(table.read_text())["entries"]]


def test_pick_finds_what_trying_every_subset_does():
    rng = np.random.default_rng(0)
    for count in [1, 2, 3] * 10:
        losses = rng.random((8, 10))
        best = min(losses[:, kept].min(axis=1).sum() for kept in itertools.combinations(range(10), count))
        kept = pick(losses, count)
        assert len(kept) <= count
        assert losses[:, kept].min(axis=1).sum() == pytest.approx(best)


def test_a_cap_shares_a_config_and_reports_what_that_costs(any_cli):
    """Each problem considers one tile, so the other's time has to be measured for the cap."""
    kernel = small_transpose(
        params={"TILE": [8, 16, 32], "ROWS": [8], "PAD": [1]},
        require=["TILE != 32"],
        consider=["TILE == (8 if m < 80 else 16)"],
    )
    problems = [kernel, *sizes(m="70,90", n=50), "--json"]
    free = any_cli(*TUNE, *problems, "--max-kernels", 2).json
    assert (free["cap"], tiles()) == ({"transpose": {"configs": 2, "slowdown": 1, "worst": 1}}, [8, 16])
    capped = any_cli(*TUNE, *problems, "--max-kernels", 1).json
    assert len(set(tiles())) == 1
    slowdowns = [row["slowdown"] for row in capped["rows"]]
    assert slowdowns == pytest.approx(
        [a["us"] / b["us"] for a, b in zip(capped["rows"], free["rows"], strict=True)], 0.2
    )
    assert capped["cap"]["transpose"]["slowdown"] == pytest.approx(np.prod(slowdowns) ** 0.5, abs=1e-3)


def test_the_heavier_problem_gets_its_own_winner(cli):
    kernel = small_transpose(params={"TILE": [16, 32], "ROWS": [8], "PAD": [1]})
    rows = cli(*TUNE, kernel, *sizes(m="20,40,70,100,130,170", n=50), "--json").json["rows"]
    won_by = {row["config"]["TILE"]: row["problem"]["m"] for row in rows}
    assert len(won_by) == 2
    for heavy in won_by:
        TABLE.unlink()
        problems = [{"m": m, "weight": 1000 if tile == heavy else 1} for tile, m in won_by.items()]
        assert "keeping to 1 config costs" in cli(*TUNE, workload(*problems), "--max-kernels", 1).stdout
        assert tiles() == [heavy, heavy]


def test_a_cap_that_cannot_be_met_writes_nothing(cli):
    kernel = small_transpose(require=["TILE == (16 if m < 80 else 32)", "PAD == 1"])
    result = cli(*TUNE, kernel, *sizes(m="70,90", n=50), "--max-kernels", 1, status=1)
    assert "found no one config that runs every problem" in result.stderr
    assert not TABLE.exists()
    assert (
        "do not apply" in cli(*TUNE, kernel, *sizes(m=70, n=50), "--max-kernels", 1, "--budget", "5s", status=2).stderr
    )


def test_the_weights_of_one_problem_add_up():
    small_transpose()
    tasks = resolve_tasks([workload({"m": [1, 2], "weight": 2.5}, {"m": [2, 3]})])
    assert [task.weight for task in tasks] == [2.5, 3.5, 1]
    for weight in (0, -1, "heavy", [1, 2], float("nan")):
        with pytest.raises(InputError, match=r"^w.yaml: \[0\].weight: "):
            resolve_tasks([workload({"m": 1, "weight": weight})])
