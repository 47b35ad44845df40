"""Ranges of a size: in workloads, tables and lookup, and tuned on a simulated GPU and through the command line."""

import math
import random
import statistics
from pathlib import Path

import pytest
import yaml
from support import H100, TRANSPOSE, edit, entry, simulated, sizes, small_transpose, write_table

from kernelctl.errors import InputError
from kernelctl.measure.results import Fault
from kernelctl.measure.worker.rotating_buffers import ProblemTooLarge
from kernelctl.runtime.select.lookup import Lookup
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans
from kernelctl.spec.tables.table import load_table
from kernelctl.spec.workload import benchmark_sizes, resolve_tasks
from kernelctl.tuner.candidates import SpaceFilter
from kernelctl.tuner.ranges.candidates import RangeCandidates
from kernelctl.tuner.ranges.model import RangeModel
from kernelctl.tuner.ranges.size_grid import SizeGrid
from kernelctl.tuner.result import TuneResult
from kernelctl.tuner.search.budget import Budget

MANIFEST = load_manifest(TRANSPOSE)
TABLE = Path("tables", H100.name, "transpose.yaml")
TUNE = ["tune", "--tables", "tables"]


def rows():
    return yaml.safe_load(TABLE.read_text())["entries"]


def chosen(manifest, m, n):
    case = Case.nominal(manifest, {"m": m, "n": n}, H100)
    return next(Lookup(manifest, [load_table(manifest, TABLE)]).selections(case, H100, None))


def covered():
    ends = (map(int, row["problem"]["m"].split("..")) for row in rows())
    return [m for first, last in ends for m in range(first, last + 1)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        *(
            ([f"m={text}", "n=8"], "a range such as 1..4096")
            for text in ("9..2", "0..8", "1..", "..8", "1..2..3", "a..b")
        ),
        (["m=1..99999999999999", "n=8"], r"at most 2\^40"),
        (["m=1", "n=8", "k=8", "dtype=bf16..f16"], "dtype: cannot be a range"),
    ],
)
def test_a_bad_range_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        resolve_tasks(["gemm" if len(values) > 2 else str(TRANSPOSE)], values)


def test_a_workload_mixes_ranges_and_sizes_and_bench_takes_their_landmarks():
    Path("w.yaml").write_text(f"- {{kernel: {TRANSPOSE}, M: [3 .. 20, 100], n: [8, 9]}}")
    tasks = resolve_tasks(["w.yaml"])
    assert [str(task.size_range) for task in tasks] == ["3..20", "3..20", "None", "None"]
    assert [each.problem["m"] for task in tasks[1:3] for each in benchmark_sizes(task)] == [3, 4, 8, 16, 20, 100]


def test_values_that_lookup_ignores_follow_a_range():
    (task,) = resolve_tasks(["gemm_quant"], ["m=4", "n=64", "k=100..300"])
    assert [each.problem["rows4"] for each in benchmark_sizes(task)] == [128, 128, 256, 384]
    assert "k=100..300" in str(
        TuneResult(Case.nominal(task.manifest, task.problem, H100), "skipped", size_range=task.size_range)
    )


def test_only_a_table_with_ranges_needs_format_2():
    write_table(MANIFEST, [entry(MANIFEST, {"m": 8, "n": 8}, TILE=16)])
    assert TABLE.read_text().startswith("format: 1\n")
    write_table(MANIFEST, [entry(MANIFEST, {"m": "1..100", "n": 8}, TILE=64)])
    assert TABLE.read_text().startswith("format: 2\n")
    found = [chosen(MANIFEST, *problem) for problem in ((8, 8), (9, 8), (150, 8), (50, 9))]
    assert [(each.candidate.config["TILE"], each.source) for each in found] == [
        (16, "exact"),
        (64, "exact"),
        (64, "neighbour"),
        (64, "neighbour"),
    ]


def test_each_size_keeps_the_last_range_that_was_entitled_to_it():
    rng, want = random.Random(0), {}
    for _ in range(40):
        first, last = sorted(rng.randint(1, 60) for _ in range(2))
        tile, is_partial = rng.choice([16, 32, 64]), rng.random() < 0.6
        problem = {"m": f"{first}..{last}", "n": 8}
        write_table(MANIFEST, [entry(MANIFEST, problem, evidence={"partial": is_partial}, TILE=tile)])
        want |= {m: (tile, is_partial) for m in range(first, last + 1) if is_partial <= want.get(m, (0, True))[1]}
    assert covered() == sorted(want)
    assert all(chosen(MANIFEST, m, 8).candidate.config["TILE"] == tile for m, (tile, _) in want.items())


def waves(case, build):
    """Whole waves of blocks, of a speed that the manifest does not know, and that changes with the size."""
    step = build.plan.steps[0]
    (tile, lines, _), rng = step.block, random.Random(str(step.block))
    quirk = rng.gauss(0, 0.04) + rng.gauss(0, 0.012) * math.log2(case.problem["m"] / 256)
    return -(-math.prod(step.grid) // 132) * (tile**2 + 120 + lines) * math.exp(quirk)


def tiled(**variant):
    params = {"TILE": [16, 24, 32, 48], "ROWS": [4, 8, 16], "PAD": [1]}
    return resolve_tasks([str(small_transpose(params=params, **variant))], ["m=1..8192", "n=700"])


def losses(task):
    lookup = Lookup(task.manifest, [load_table(task.manifest, TABLE)])
    for m in {int(2 ** (13 * random.Random(seed).random())) for seed in range(60)}:
        case = Case.nominal(task.manifest, task.problem | {"m": m}, H100)
        best = min(waves(case, simulated.unbuilt(plan)) for plan in candidate_plans(case).values())
        yield waves(case, simulated.unbuilt(next(lookup.selections(case, H100, None)).plan)) / best


def test_a_range_is_near_the_best_everywhere_from_few_measurements():
    tasks, runner = tiled(), simulated.SimulatedRunner(waves)
    (outcome,) = simulated.tune(tasks, runner)
    assert covered() == list(range(1, 8193))
    assert 4 < len(rows()) < 60
    assert len(runner.screened) < 800
    found = list(losses(tasks[0]))
    assert statistics.geometric_mean(found) < 1.01
    assert max(found) < 1.08
    assert len(outcome.checks) >= 3
    assert not {check.size for check in outcome.checks} & set(outcome.usage["sizes"])
    # A second tune with other noise leaves nearly every size its config.
    (again,) = simulated.tune(tasks, simulated.SimulatedRunner(waves, seed=1))
    served = [
        {(m, e.candidate) for e in each.segments for m in range(1, 8193, 200) if e.serves("m", m)}
        for each in (outcome, again)
    ]
    assert len(served[0] - served[1]) <= 2


def test_a_surprise_that_the_favourites_share_brings_in_other_rivals():
    (task,) = tiled(cost="m")
    size_grid = SizeGrid(task.manifest, task.problem, task.size_range, H100)
    *favourites, other = list(candidate_plans(size_grid.cases[0]))[:4]
    model, point = RangeModel(size_grid, {}), int(size_grid.sizes.searchsorted(640))
    model.learn(point, dict.fromkeys(favourites, 100) | {other: 110}, lambda _: 1)
    model.learn(point + 1, dict.fromkeys(favourites, 120), lambda _: 1)
    everywhere = dict.fromkeys(model.config_models, size_grid.within(task.size_range))
    assert model.predictions(everywhere, slice(None)).rivals(point + 1)[0] == other


def test_the_check_reports_what_the_tune_could_not_see():
    tasks = tiled()
    (first,) = simulated.tune(tasks, simulated.SimulatedRunner(waves), "first")
    size = first.checks[-1].size
    (segment,) = (each for each in first.segments if each.serves("m", size))

    def with_a_cliff(case, build):
        is_it = build.plan.steps[0].block[:2] == (segment.candidate.config["TILE"], segment.candidate.config["ROWS"])
        return waves(case, build) * (2 if is_it and case.problem["m"] == size else 1)

    (outcome,) = simulated.tune(tasks, simulated.SimulatedRunner(with_a_cliff))
    assert first.worst < 1.05 < 1.5 < outcome.worst


def test_a_config_that_fails_at_one_size_serves_none():
    def faulty(case, build):
        if build.plan.steps[0].block[:2] != (32, 8):
            return waves(case, build)
        return Fault("wrong_value", "planted") if case.problem["m"] < 40 else waves(case, build) / 2

    (outcome,) = simulated.tune(tiled(), simulated.SimulatedRunner(faulty))
    assert [fault.detail.endswith(": planted") for fault in outcome.faults.values()] == [True]
    assert covered() == list(range(1, 8193))
    assert {"TILE": 32, "ROWS": 8, "PAD": 1} not in [row["config"] for row in rows()]


def test_a_range_that_outgrows_the_card_keeps_what_fits():
    def limited(case, build):
        if case.problem["m"] > 600:
            raise ProblemTooLarge("planted")
        return waves(case, build)

    (outcome,) = simulated.tune(tiled(), simulated.SimulatedRunner(limited))
    assert 400 < covered()[-1] == len(covered()) < 700
    assert outcome.reason == f"no entry for m={covered()[-1] + 1}..8192: too large for the card: planted"


@pytest.mark.parametrize("budget", [None, Budget(count=20)])
def test_configs_that_compete_only_between_round_sizes_are_found(budget):
    def favoured(case, build):
        return waves(case, build) / (9 if build.plan.steps[0].block[0] == 24 else 1)

    simulated.tune(
        tiled(consider=["TILE != 24 or (1100 < m <= 1400 and ROWS == 8)"]),
        simulated.SimulatedRunner(favoured),
        budget=budget,
    )
    assert [row["problem"]["m"] for row in rows() if row["config"]["TILE"] == 24] == ["1097..1400"]


def test_a_cap_and_a_budget_hold_over_a_range():
    tasks = tiled()
    (capped,) = simulated.tune(tasks, simulated.SimulatedRunner(waves), max_kernels=2)
    assert len({str(row["config"]) for row in rows()}) == 2
    assert covered() == list(range(1, 8193))
    assert capped.slowdown == pytest.approx(statistics.geometric_mean(losses(tasks[0])), abs=0.05)
    assert capped.slowdown > 1.005
    TABLE.unlink()
    runner = simulated.SimulatedRunner(waves)
    simulated.tune(tasks, runner, budget=Budget(count=3))
    assert covered() == list(range(1, 8193))
    assert all(row["partial"] for row in rows())
    assert runner.screened.count(tasks[0].problem) <= 6


def test_a_range_goes_through_every_command(any_cli):
    kernel = small_transpose(params={"TILE": [16, 32], "ROWS": [8], "PAD": [1]})
    problem = [kernel, *sizes(m="20..70", n=50)]
    assert "At the untuned m=" in any_cli(*TUNE, *problem).stdout
    (table,) = Path("tables").glob("*/*.yaml")
    (row,) = any_cli(*TUNE, *problem, "--json").json["rows"]
    assert row["problem"]["m"] == "20..70"
    assert row["entries"] == yaml.safe_load(table.read_text())["entries"]
    assert 1 <= row["loss"] <= row["worst"]
    assert any_cli("lookup", kernel, *sizes(m=33, n=50), "--tables", "tables", "--json").json["source"] == "exact"
    assert "is a range" in any_cli("lookup", *problem, status=2).stderr

    Path("w.yaml").write_text("- {kernel: kernel, m: [10..80, 33], n: 50}")
    build = ["build", kernel, "--tables", "tables", "--out", "bundle", "--check", "--json"]
    found = any_cli(*build, "--workload", "w.yaml", "--require-measured", status=1).json
    assert [each["problem"]["m"] for each in found["unmeasured"]] == ["10..19", "71..80"]
    edit(kernel / "kernel.yaml", "entry: transpose", "entry: transpose\n    shared: 16")
    assert len(any_cli(*build, status=1).json["stale"]) == len(row["entries"])
    assert [each["problem"]["m"] for each in any_cli(*TUNE, kernel, "--stale", "--json").json["rows"]] == ["20..70"]
    any_cli(*build)


def test_a_range_is_estimated_without_a_gpu_and_a_spent_budget_says_so(cli):
    problem = [small_transpose(), *sizes(m="1..500", n=50)]
    (row,) = cli(*TUNE, *problem, "--timing", "model", "--target", "sm90", "--json").json["rows"]
    assert (row["status"], row["checks"]) == ("estimated", [])
    assert all(each["estimated"] for each in row["entries"])
    assert "ran out" in cli(*TUNE, *problem, "--budget", "0.001s", status=1).stderr


@pytest.mark.parametrize("kernel", ["gemm", "gemm_fp8", "gemm_quant"])
@pytest.mark.parametrize("n", [1024, 4096, 10240, 28672])
def test_the_rules_of_a_built_in_gemm_leave_hopper_configs_to_choose_from_at_every_m(kernel, n):
    [task] = resolve_tasks([kernel], ["m=1..1024", f"n={n}", "k=4096"])
    size_grid = SizeGrid(task.manifest, task.problem, task.size_range, H100)
    candidates = RangeCandidates(
        size_grid, SpaceFilter(variants=tuple(name for name in task.manifest.variants if "wgmma" in name))
    )
    candidates.admit_all()
    assert size_grid.sizes[sum(candidates.allowed.values()) < 3].tolist() == []


def test_the_gemm_has_a_tile_that_divides_any_middling_m_almost_evenly():
    tasks = resolve_tasks(["gemm"], ["m=" + ",".join(map(str, range(65, 640, 7))), "n=8192", "k=8192"])
    for task in tasks:
        m, offered = task.problem["m"], candidate_plans(Case.nominal(task.manifest, task.problem, H100))
        heights = {c.config["TILE_M"] for c in offered if "wgmma" in c.variant.name and c.config["TILE_M"] > 64}
        assert min(-m % height for height in heights) < 0.15 * m + 8, m
