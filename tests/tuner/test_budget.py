"""`tune --budget`, and spaces too large to hold."""

import itertools
import math
import random
import tracemalloc
from pathlib import Path

import pytest
import yaml
from support import H100, TRANSPOSE, copy_kernel, edit, entry, random_expression, sizes, small_transpose, write_table
from support.expressions import parse

from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError
from kernelctl.spec.expr import vector_eval as sieving
from kernelctl.spec.expr.tree import OPERATIONS, Undefined
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.space import Space, legal_for_some_size
from kernelctl.spec.target import find_target
from kernelctl.tuner.search.budget import Budget
from kernelctl.tuner.search.loop import SAMPLE, SearchLoop

SMALL = sizes(m=70, n=50)
TUNE = ["tune", "--tables", "tables", "--json"]
DEFAULT = {"TILE": 32, "ROWS": 8, "PAD": 1}
DIGITS = "ABCDEFG"


def entries():
    return yaml.safe_load(Path("tables", H100.name, "transpose.yaml").read_text())["entries"]


def tried(row):
    return [each["config"] for each in row["candidates"]]


def huge(*rules, **variant):
    """Ten million combinations, and one cubin."""
    params = {"TILE": [32], "ROWS": [8], "PAD": [1]}
    params |= {name: {"values": list(range(10)), "scope": "runtime"} for name in DIGITS}
    default = DEFAULT | dict.fromkeys(DIGITS, 0)
    return copy_kernel(TRANSPOSE, params=params, default=default, require=list(rules), **variant)


def case_of(kernel):
    return Case.nominal(load_manifest(kernel), {"m": 70, "n": 50}, H100)


def test_a_count_limits_each_problem_and_the_next_starts_from_its_neighbour(any_cli):
    first, second = any_cli(*TUNE, TRANSPOSE, *sizes(m="70,90", n=50), "--budget", 12).json["rows"]
    for row in (first, second):
        assert (row["status"], row["tried"], len(tried(row)), tried(row)[0]) == ("measured", 12, 12, DEFAULT)
        assert row["us"] <= row["default_us"]
    assert first["config"] in tried(second)[:2]


def test_only_what_is_tried_is_compiled_and_the_entry_says_that_it_is_partial(cli):
    assert cli(*TUNE, TRANSPOSE, *SMALL, "--budget", 3).json["cubins"] <= 3
    assert [(each["partial"], each["tried"], each["checked"]) for each in entries()] == [(True, 3, "reference")]


@pytest.mark.parametrize("budget", ["4", "1h"])
def test_a_space_within_the_budget_is_exhausted(cli, budget):
    [row] = cli(*TUNE, small_transpose(), *SMALL, "--budget", budget).json["rows"]
    assert row["tried"] == 4
    assert "partial" not in entries()[0]


def test_a_search_starts_from_another_gpus_table_and_from_the_cost_model(cli):
    kernel = copy_kernel(TRANSPOSE, cost="1 + abs(TILE - 64) + abs(ROWS - 4) + PAD")
    manifest, theirs = load_manifest(kernel), {"TILE": 16, "ROWS": 2, "PAD": 0}
    write_table(manifest, [entry(manifest, {"m": 64, "n": 64}, gpu=find_target("sm80").card, **theirs)])
    [row] = cli(*TUNE, kernel, *SMALL, "--budget", 3).json["rows"]
    assert tried(row) == [DEFAULT, theirs, {"TILE": 64, "ROWS": 4, "PAD": 0}]


def test_a_search_leaves_a_full_entry_alone_unless_it_improves_or_refreshes_it(cli):
    kernel = small_transpose()
    cli(*TUNE, kernel, *SMALL)
    before = entries()
    cli(*TUNE, kernel, *SMALL, "--budget", 2)
    assert entries() == before
    edit(kernel / "kernel.yaml", "cdiv(m, TILE)", "cdiv(m, TILE) + 1")
    cli(*TUNE, kernel, "--stale", "--budget", 2)
    assert entries()[0]["launch"] != before[0]["launch"]


def test_when_the_time_is_up_the_best_so_far_is_written(cli):
    kernel = huge("A <= B", grid="cdiv(n, TILE) + A + 10 * C, cdiv(m, TILE) + B + 10 * D")
    [row] = cli(*TUNE, kernel, *SMALL, "--budget", "10s").json["rows"]
    [stored] = entries()
    assert (stored["config"], stored["partial"], stored["checked"]) == (row["config"], True, "reference")


def test_problems_that_the_time_does_not_reach_are_named(cli):
    result = cli(*TUNE, small_transpose(), *SMALL, "--budget", "0.001s", status=1)
    assert [row["status"] for row in result.json["rows"]] == ["skipped"]
    assert "1 of 1 problem left untuned" in result.stderr
    assert not Path("tables").exists()


def test_a_budget_also_limits_what_an_estimate_compiles(cli):
    run = cli(*TUNE, TRANSPOSE, *SMALL, "--timing", "model", "--target", "90", "--budget", 10, present=False).json
    assert (run["rows"][0]["status"], run["rows"][0]["tried"]) == ("estimated", 10)
    assert run["cubins"] <= 10


def test_budgets_are_counts_or_times():
    assert (Budget.parse("50", 7).count, Budget.parse("50", 7).ends) == (50, math.inf)
    assert [Budget.parse(text, 7).ends for text in ("90s", "5M", "2 min", "1.5h")] == [97, 307, 127, 5407]
    assert [Budget.parse(text, 0, jobs=16).batch for text in ("10", "50", "200", "1h")] == [4, 6, 16, 16]
    for text in ("", "0", "0s", "-5", "1.5", "5 days", "nan", "9" * 5000):
        with pytest.raises(InputError, match="expected a count for each problem"):
            Budget.parse(text, 0)


@pytest.mark.parametrize("chunk", [4, 1 << 16])
def test_the_sieve_agrees_with_expressions_wherever_they_are_defined(chunk, monkeypatch):
    assert OPERATIONS.keys() <= sieving._OPERATIONS.keys()
    monkeypatch.setattr(sieving, "CHUNK", chunk)
    rng, axes = random.Random(chunk), {"x": [-7, 0, 3, 64], "y": [1, 2, -1, 1 << 40], "z": [5, 0]}
    for _ in range(300):
        expr = parse(random_expression(rng))
        passed = sieving.passing_combinations(axes, [expr.node], {}).tolist()
        for place, values in enumerate(itertools.product(*axes.values())):
            try:
                expected = bool(expr(dict(zip(axes, values, strict=True))))
            except Undefined:
                continue
            assert (place in passed) == expected, (expr.text, values)


def test_a_config_whose_rule_is_undefined_is_not_drawn():
    case = case_of(small_transpose(consider=["TILE // PAD >= 0"]))
    assert [candidate.config["PAD"] for candidate, _ in Space(case).draw()] == [1, 1]


def test_the_few_survivors_of_ten_million_are_all_found():
    space = Space(case_of(huge(f"{' + '.join(DIGITS)} <= 3")))
    assert space.size == len(dict(space.draw(SAMPLE))) == math.comb(10, 3)


def test_ten_million_are_sampled_evenly_within_a_gibibyte():
    case = case_of(huge("A <= B"))
    tracemalloc.start()
    try:
        space = Space(case)
        sample = [candidate.config for candidate, _ in space.draw(2000)]
        fallbacks = list(itertools.islice(legal_for_some_size(case.manifest, case.problem, H100), 2))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (space.size, len(sample)) == (5_500_000, 2001)
    assert peak < 1 << 29
    assert sum(config["A"] == 0 for config in sample) / 2000 == pytest.approx(10 / 55, abs=0.03)
    assert [sum(candidate.config[name] for name in DIGITS) for candidate in fallbacks] == [0, 1]


def test_a_search_reaches_past_its_sample():
    def time_of(candidate):
        return 1 + sum(abs(candidate.config[name] - best) for best, name in enumerate(DIGITS, 2))

    case, seen = case_of(huge("A <= B")), []
    space = Space(case)
    sample = dict(space.draw(500))
    with CompilerPool(1) as pool:
        explorer = SearchLoop(case, space, dict(sample), pool, Budget(150, jobs=1))
        explorer.run([], lambda candidate: seen.append(candidate) or time_of(candidate), math.inf)
    assert len(set(seen)) == 150
    assert min(map(time_of, seen)) <= 2 < min(map(time_of, sample))


def test_without_a_budget_a_huge_space_is_refused(cli):
    kernel = huge("A <= B")
    assert "5,500,000 configs are too many" in cli(*TUNE, kernel, *SMALL, status=2).stderr
    assert "10,000,000 combinations" in cli("candidates", kernel, *SMALL, status=2).stderr
