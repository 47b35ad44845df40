"""These tests fit selectors on a simulated GPU, for a kernel that is not a GEMM and has no `cost`."""

import json
import math
import random
import shutil
import statistics
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import H100, ROW_SUMS, TRANSPOSE, copy_kernel, edit, entry, simulated, sizes, small_transpose, write_table
from support.fitting import REGION, fit_transpose, use_few_problems, waves_clock

from kernelctl.errors import InputError
from kernelctl.measure.results import Fault
from kernelctl.runtime.loading import open_store
from kernelctl.spec.fitted.features import contenders
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans, defaults
from kernelctl.spec.tables.table import load_table
from kernelctl.spec.tables.verified import read_verified
from kernelctl.spec.tables.writer import TableWriter
from kernelctl.spec.workload import benchmark_sizes, resolve_tasks
from kernelctl.tuner.journal_file import read_kernel_rows
from kernelctl.tuner.regions.recall import journaled_problems
from kernelctl.tuner.regions.sampling import draw_case
from kernelctl.tuner.search.budget import Budget

FILE = Path("tables", H100.name, "transpose.selectors.json")


FIRST_FIT = {}


@pytest.fixture(autouse=True)
def few_problems(monkeypatch):
    use_few_problems(monkeypatch)


@pytest.fixture
def fitted(tmp_path_factory, monkeypatch):
    """Return the result of one fit, whose kernel and tables each test gets a copy of."""
    if not FIRST_FIT:
        use_few_problems(monkeypatch, 30)
        FIRST_FIT.update(result=fit_transpose(), folder=tmp_path_factory.mktemp("fitted"))
        for name in ("kernel", "tables"):
            shutil.copytree(name, FIRST_FIT["folder"] / name)
    shutil.copytree(FIRST_FIT["folder"], ".", dirs_exist_ok=True)
    return FIRST_FIT["result"]


def explain(m, n, gpu=H100, sms=None):
    return open_store("kernel", ["tables"], None).explain({"m": m, "n": n}, gpu, sms)


def test_it_loses_little_at_other_problems_where_any_one_config_loses_much(fitted):
    store, rng, losses, of_each = open_store("kernel", ["tables"], None), random.Random(5), [], {}
    for _ in range(100):
        case = Case.nominal(store.manifest, {name: int(2 ** rng.uniform(3, 13)) for name in "mn"}, H100)
        times = {c: waves_clock(case, simulated.unbuilt(plan)) for c, plan in candidate_plans(case).items()}
        choice = next(store.lookup.selections(case, H100, None))
        assert choice.source == "predicted"
        assert choice.predicted_us == pytest.approx(times[choice.candidate], rel=0.5)
        losses.append(times[choice.candidate] / min(times.values()))
        for config, us in times.items():
            of_each.setdefault(config, []).append(us / min(times.values()))
    assert statistics.geometric_mean(losses) < 1.025
    assert min(map(statistics.geometric_mean, of_each.values())) > 1.1
    row = fitted.to_json()
    assert row["loss"] == pytest.approx(statistics.geometric_mean(losses), abs=0.02)
    assert (len(row["held_out"]), row["problem"]) == (15, {"m": "8..8192", "n": "8..8192"})
    assert FILE.stat().st_size < 50 << 10


def test_held_out_problems_play_no_part_in_the_fit():
    runner = simulated.SimulatedRunner(waves_clock)
    [result] = simulated.tune(resolve_tasks([str(small_transpose())], REGION), runner, max_kernels=2)
    problems = [tuple(problem.values()) for problem in runner.screened]
    held_out = {tuple(each.sizes.values()) for each in result.selector.held_out}
    assert len(set(problems) - held_out) == result.selector.problems
    assert set(problems[-4 * len(held_out) :]) == held_out != set()
    assert len(result.selector.entries) == 2


def test_an_exact_entry_comes_first_and_a_neighbour_only_outside_the_region(fitted):
    manifest = load_manifest("kernel")
    write_table(manifest, [entry(manifest, {"m": m, "n": 100}, ROWS=2) for m in (100, 20000)])
    found = [explain(m, 100)["source"] for m in (100, 101, 12000, 13000, 10**6)]
    assert found == ["exact", "predicted", "predicted", "neighbour", "default"]
    answer = explain(101, 100)
    times = [answer["predicted_us"], *(row["predicted_us"] for row in answer["runners_up"])]
    assert (times, len(times) > 1, answer["stale"]) == (sorted(times), True, False)


def test_a_neighbour_comes_first_where_it_was_measured_to_do_better():
    """The table's config is one that `consider` keeps from the selector."""
    kernel = small_transpose(consider=["PAD == 1"])
    manifest = load_manifest(kernel)
    write_table(manifest, [entry(manifest, {"m": 1024, "n": 1024}, PAD=0)])
    runner = simulated.SimulatedRunner(lambda case, build: 5 if "PAD=0" in build.plan.steps[0].unit.defines else 6)
    [result] = simulated.tune(resolve_tasks([str(kernel)], REGION), runner)
    assert 1.2 < result.selector.neighbour_distance < 1.7
    assert [explain(m, 1024)["source"] for m in (1000, 500)] == ["neighbour", "predicted"]


def test_another_card_borrows_it_and_a_cap_changes_its_choice(fitted):
    with pytest.warns(RuntimeWarning, match="predicted by the selector"):
        assert explain(300, 300, replace(H100, name="h100-pcie-114sm", sms=114))["source"] == "borrowed"
    assert any(explain(m, m, sms=4)["config"] != explain(m, m)["config"] for m in (100, 200, 300, 500))


def test_a_config_outside_consider_contends_only_if_its_prior_is_well_below_the_others():
    standing, priors = np.array([2, 2, 1, 1, 0]), np.array([10, 30, 9.5, 6, 1])
    assert contenders(standing, priors).tolist() == [True, True, False, True, False]
    assert contenders(np.minimum(standing, 1), priors).tolist() == [True, True, True, True, False]


def test_a_size_that_must_divide_another_is_drawn_evenly():
    kernel = small_transpose(top={"require": ["m % n == 0"]})
    [task], rng = resolve_tasks([str(kernel)], ["m=1..128", "n=1..16"]), random.Random(0)
    last = Case.nominal(task.manifest, task.problem, H100)
    drawn = [draw_case(last, task.region, rng).problem["n"] for _ in range(400)]
    assert set(drawn) == set(range(1, 17))
    assert drawn.count(1) < 0.35 * len(drawn)


def test_a_fit_under_a_time_budget_goes_on_from_the_journal(cli):
    kernel = small_transpose()

    def fit(*options):
        ranges = [word for each in ("m=8..200", "n=8..200") for word in ("-p", each)]
        cli("tune", kernel, *ranges, "--tables", "tables", *options)
        return json.loads(next(Path("tables").rglob("*.selectors.json")).read_text())["selectors"][0]

    cli("tune", kernel, "-p", "m=10,20,40,80,160,4000", "-p", "n=9,33,70,150", "--tables", "other")
    earlier = {(m, n) for m in (10, 20, 40, 80, 160) for n in (9, 33, 70, 150)}
    before = {tuple(row.problem.values()) for row in read_kernel_rows("transpose")}
    found = fit("--budget", "4s")
    new = {tuple(row.problem.values()) for row in read_kernel_rows("transpose")} - before
    held_out = {tuple(each["sizes"].values()) for each in found["held_out"]}
    assert found["problems"] == len(earlier | new - held_out)
    assert not earlier & held_out


def test_sizes_are_drawn_as_multiples_of_any_number_that_a_rule_names():
    manifest = load_manifest(small_transpose(top={"require": ["m % 5 == 0 and n % 25 == 0", "n % 3 == 0"]}))
    [task] = resolve_tasks([str(manifest.folder)], ["m=3..101", "n=100..1000"])
    last, rng = Case.nominal(manifest, task.problem, H100), random.Random(0)
    drawn = {tuple(draw_case(last, task.region, rng).problem.values()) for _ in range(100)}
    assert len(drawn) > 40
    assert all(m % 5 == 0 and n % 75 == 0 and 3 <= m <= 101 and 100 <= n <= 1000 for m, n in drawn)


def test_a_tune_keeps_the_verified_configs_of_a_selector_that_another_fitted_meanwhile(fitted):
    manifest, path = load_manifest("kernel"), FILE.with_name("transpose.yaml")
    [model], records = load_table(manifest, path).models, read_verified(manifest, path)
    FILE.unlink()
    slow = TableWriter(manifest, path, H100)
    slow.merge([entry(manifest, {"m": 1, "n": 1})])

    TableWriter(manifest, path, H100).add_model(model)
    slow.add_verified([])
    assert len(records) > 2 and read_verified(manifest, path) == records


def regions_after(fitted, *added):
    """Store copies of a selector with these ends of `m`, and return those that the file then has, in order."""
    manifest = load_manifest("kernel")
    writer = TableWriter(manifest, FILE.with_name("transpose.yaml"), H100)
    [model] = writer.read().models
    for last, is_partial in added:
        region = (replace(model.region[0], last=last), model.region[1])
        writer.add_model(replace(model, problem={**model.problem, "m": last}, region=region, partial=is_partial))
    return [each.region[0].last for each in writer.read().models]


@pytest.mark.parametrize(
    ("added", "wanted"),
    [
        ([(9000, False)], [9000]),
        ([(9000, True)], [8192, 9000]),
        ([(100, True)], [8192]),
        ([(100, False), (8192, False)], [100, 8192]),
    ],
    ids=["wider", "wider but partial", "narrower and partial", "fitted again"],
)
def test_a_selector_replaces_only_those_that_it_improves_on(fitted, added, wanted):
    assert regions_after(fitted, *added) == wanted


def test_a_file_that_has_lost_its_table_or_belongs_to_another_is_refused(fitted, cli):
    check = ["build", "kernel", "--target", "sm90", "--check", "--tables"]
    assert "name the folder above it" in cli(*check, FILE.parent, status=2).stderr
    edit(FILE, H100.name, "h200-132sm")
    assert "are for transpose on h200-132sm" in cli(*check, "tables", status=2).stderr
    FILE.unlink()
    FILE.symlink_to("gone")
    assert "No such file" in cli(*check, "tables", status=2).stderr
    FILE.with_name("transpose.yaml").unlink()
    assert "transpose.yaml, is missing" in cli(*check, "tables", status=2).stderr


def test_one_with_no_reference_does_not_count_as_measured(fitted, cli):
    Path("w.yaml").write_text("- {kernel: ./kernel, m: 8..64, n: 8..64}")
    check = ["build", "--tables", "tables", "--workload", "w.yaml", "--require-measured"]
    cli(*check)
    edit(FILE, '"checked": "reference"', '"checked": "unverified"')
    assert "m=8..64 n=8..64: unverified" in cli(*check, status=1).stderr


def test_a_new_size_makes_it_outdated_and_a_new_rule_keeps_old_problems_out_of_the_next_fit(fitted):
    edit("kernel/kernel.yaml", "  n: int\n", "  n: int\n  depth: {type: int, default: 1}\n")
    with pytest.raises(InputError, match="tune --stale"):
        explain(64, 64)
    assert load_table(load_manifest("kernel"), FILE.with_name("transpose.yaml"), keep_outdated=True).models[0].unusable
    [task] = resolve_tasks([str(copy_kernel(TRANSPOSE, top={"require": ["m <= 1000"]}))], REGION)
    configs = defaults(task.manifest, "sm90")
    rows = [SimpleNamespace(problem={"m": m, "n": 64}, **configs[0].to_json()) for m in (500, 2000)]
    found = journaled_problems(rows, Case.nominal(task.manifest, task.problem, H100), task.region, configs)
    assert [case.problem["m"] for case, _ in found] == [500]


def test_a_wrong_config_is_never_among_its_choices():
    def clock(case, build):
        is_wrong = build.plan.steps[0].block[0] == 16 and case.problem["n"] > 10000  # only beyond the region
        return Fault("wrong_value", "y") if is_wrong else waves_clock(case, build)

    [result] = simulated.tune(resolve_tasks([str(small_transpose())], REGION), simulated.SimulatedRunner(clock))
    assert {each.candidate.config["TILE"] for each in result.selector.entries} == {32}


def test_under_batch_invariance_it_keeps_to_one_order():
    runner = simulated.SimulatedRunner(
        lambda case, b: 20 / b.plan.steps[0].grid[1] + case.problem["m"] * b.plan.steps[0].grid[1] / 50
    )
    tasks = resolve_tasks([str(copy_kernel(ROW_SUMS))], ["m=1..4000", "n=8..1024"])
    [free], [steady] = (
        simulated.tune(tasks, runner, name, batch_invariant=name == "tables") for name in ("free", "tables")
    )
    orders = [{each.candidate.order for each in result.selector.entries} for result in (free, steady)]
    assert (len(orders[0]) > 1, len(orders[1])) == (True, 1)
    assert open_store("kernel", ["tables"], None).lookup.batch_invariant


def test_build_checks_it_and_a_bundle_holds_all_its_choices(fitted, cli):
    Path("w.yaml").write_text("- {kernel: kernel, m: 8..100, n: 64..8192}")
    check = ["build", "kernel", "--tables", "tables", "--workload", "w.yaml", "--require-measured"]
    assert "1 fitted selector; 0 stale" in cli(*check, "--out", "bundle").stdout
    bundled, rng = open_store("transpose", [], "bundle"), random.Random(0)
    for m, n in ((rng.randint(8, 9000), rng.randint(8, 999)) for _ in range(10)):
        assert bundled.explain({"m": m, "n": n}, H100, None) == explain(m, n)
    assert "runner-up: tiled TILE=" in cli("lookup", "transpose", *sizes(m=99, n=99), "--bundle", "bundle").stdout
    edit("w.yaml", "8..100", "1..100")
    assert "m=1..100 n=64..8192: missing" in cli(*check, status=1).stderr
    edit("kernel/kernel.yaml", "bytes: 8 * m * n", "bytes: 4 * m * n")
    assert "have changed since it was fitted" in cli(*check[:4], "--check", status=1).stderr
    assert "the fitted selector is stale" in explain(99, 99)["reason"]


def test_a_report_shows_its_losses_with_a_plot(fitted, cli):
    assert f"{fitted.to_json()['loss'] - 1:.1%} on average" in cli("report", FILE).stdout
    cli("report", FILE, "--out", "page.html")
    assert "data:image/svg+xml" in Path("page.html").read_text()


def test_a_damaged_file_is_refused_or_gives_a_legal_config(fitted):
    rng, text, refused = random.Random(0), FILE.read_text(), 0
    for _ in range(60):
        document = parent = json.loads(text)
        while True:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not isinstance(parent[key], dict | list) or not parent[key] or rng.random() < 0.1:
                break
            parent = parent[key]
        parent[key] = rng.choice([None, -1, 0, 2**70, math.nan, "", "AAAA", [], {}, [1], True])
        FILE.write_text(json.dumps(document))
        try:
            assert explain(99, 99)["config"]["TILE"] in (16, 32, 64)
        except InputError as error:
            refused += 1
            assert str(FILE) in str(error)
    assert refused > 30


def test_the_command_fits_one_within_a_time_and_refits_it_when_it_is_stale(any_cli, request):
    budget = "10s" if request.node.get_closest_marker("gpu") else "2s"
    command = ["tune", small_transpose(), "--tables", "tables", "--budget", budget]
    assert "other problems it loses" in any_cli(*command, *sizes(m="8..300", n="8..300")).stdout
    edit("kernel/transpose.cu", "void transpose(", "void __launch_bounds__(512) transpose(")
    [row] = any_cli(*command, "--stale", "--json").json["rows"]
    assert (row["problem"], row["changed"], row["loss"] >= 1) == ({"m": "8..300", "n": "8..300"}, True, True)
    any_cli("build", "kernel", "--tables", "tables", "--check")


def test_what_cannot_be_fitted_is_refused(cli):
    assert (
        "several ranges need a GPU"
        in cli("tune", small_transpose(), *sizes(m="1..9", n="1..9"), "--timing", "model", status=2).stderr
    )
    tasks = resolve_tasks(
        [str(small_transpose(top={"require": [{"m > 4000 * n": "too small"}]}))], ["m=1..99", "n=1..99"]
    )
    with pytest.raises(InputError, match="too small"):
        simulated.tune(tasks, simulated.SimulatedRunner(None), budget=Budget(count=3))
    assert [tuple(each.problem.values()) for each in benchmark_sizes(tasks[0])][:4] == [(1, 1), (1, 8), (1, 99), (8, 1)]
