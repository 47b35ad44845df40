"""These tests cover the verification of configs at sizes that were not tuned, and what lookup does with a failure."""

import math
import random
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import H100, TRANSPOSE, edit, entry, simulated, sizes, small_transpose, write_table

from kernelctl.errors import InputError
from kernelctl.measure.results import Fault
from kernelctl.runtime.loading import open_store
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.space import defaults, legal_for_some_size
from kernelctl.spec.target import find_target
from kernelctl.spec.workload import resolve_tasks
from kernelctl.tuner.verify import ragged_sizes
from kernelctl.tuner.verify.legal_cases import can_run

TABLE = Path("tables", H100.name, "transpose.yaml")
WRONG = Fault("wrong_value", "y[0]")


def tile_of(build):
    return build.plan.steps[0].block[0]


def tune(kernel, is_wrong, *problems, **options):
    """Tune on a GPU where small tiles are the faster, and a config is wrong wherever `is_wrong(m, n, tile)`."""
    runner = simulated.SimulatedRunner(
        lambda case, build: WRONG if is_wrong(*case.problem.values(), tile_of(build)) else tile_of(build), noise=0
    )
    with simulated.open_tuner(runner, **options) as tuner:
        tuner.run(resolve_tasks([str(kernel)], problems))
    return next(iter(tuner.tables.values())).findings


def served(kernel, m, n, gpu=H100):
    """Return the tile that lookup gives, or None if it refuses."""
    try:
        return open_store(kernel, ["tables"], None).explain({"m": m, "n": n}, gpu, None)["config"]["TILE"]
    except InputError as error:
        assert "failed verification (wrong_value)" in str(error)
        return None


def rejected():
    return yaml.safe_load(TABLE.read_text()).get("rejected", [])


def test_a_kernel_that_is_right_everywhere_gets_no_rejection_and_the_oldest_format():
    kernel = small_transpose()
    tune(kernel, lambda *_: False, "m=1024", "n=512")
    assert yaml.safe_load(TABLE.read_text())["format"] == 1
    assert [served(kernel, 1000, 500), served(kernel, 3, 99999)] == [16, 32]


@pytest.mark.parametrize(
    ("is_wrong", "rule"),
    [
        (lambda m, n, tile: m % tile, "m % TILE == 0"),
        (lambda m, n, tile: m % 4 or n % tile, "m % 4 == 0 and n % TILE == 0"),
        (lambda m, n, tile: n > 600, "n <= 600"),
        (lambda m, n, tile: m < 900, "m >= 900"),
        (lambda m, n, tile: n % 2 or n > 512, "n % 2 == 0 and n <= 512"),
        (lambda m, n, tile: m != 2 * n, "m == 1024 and n == 512"),
    ],
)
def test_a_winner_that_fails_nearby_serves_only_its_own_problem_and_the_rule_is_named(is_wrong, rule):
    kernel, rng = small_transpose(), random.Random(0)
    assert tune(kernel, is_wrong, "m=1024", "n=512").requirements == {"tiled": rule}
    assert served(kernel, 1024, 512) == 16
    for m, n in [
        (1000, 512),
        (1024, 700),
        (800, 512),
        *((rng.randint(1, 3000), rng.randint(1, 3000)) for _ in range(5)),
    ]:
        assert served(kernel, m, n) is None


@pytest.mark.parametrize(
    ("rule", "tuned", "other"),
    [
        ("m == n", (64, 64), (63, 63)),
        ("n == 2 * m", (64, 128), (63, 126)),
        ("m + 2 == n", (64, 66), (61, 63)),
        ("n % m == 0 and m % n == 0", (64, 64), (63, 63)),
        ("m * m == n", (16, 256), (15, 225)),
    ],
)
def test_sizes_that_a_rule_ties_together_are_varied_together(rule, tuned, other):
    kernel = small_transpose(top={"require": [rule]})
    findings = tune(kernel, lambda m, n, tile: m % 2, f"m={tuned[0]}", f"n={tuned[1]}")
    assert "m % 2 == 0" in findings.requirements["tiled"]
    assert [served(kernel, *tuned), served(kernel, *other)] == [16, None]


@pytest.mark.parametrize("default", [{}, {"default": 256}])
@pytest.mark.parametrize(("is_wrong", "n"), [(lambda m, n, tile: n % tile, 250), (lambda m, n, tile: n > 4096, 8192)])
def test_a_size_that_lookup_ignores_is_varied_widely(default, is_wrong, n):
    kernel = small_transpose(top={"problem": {"m": "int", "n": {"type": "int", "selects": False} | default}})
    tune(kernel, is_wrong, "m=16", "n=256")
    assert [served(kernel, 16, 256), served(kernel, 16, n)] == [16, None]


def test_a_size_that_the_reference_could_not_judge_is_tried_again_by_the_next_run():
    kernel = small_transpose()
    absent = simulated.SimulatedRunner(lambda case, build: Fault("no_reference", "") if case.problem["m"] % 2 else 1)
    simulated.tune(resolve_tasks([str(kernel)], ["m=64", "n=64"]), absent, fresh=False)
    assert rejected()
    tune(kernel, lambda *_: False, "m=64", "n=64", fresh=False)
    assert not rejected()


def test_a_winner_is_checked_with_all_its_sizes_large_at_once():
    kernel = small_transpose()
    tasks = [*resolve_tasks([str(kernel)], ["m=8", "n=400"]), *resolve_tasks([str(kernel)], ["m=400", "n=8"])]
    tasks[1] = replace(tasks[1], manifest=tasks[0].manifest)
    overflows = lambda case, build: tile_of(build) == 16 and math.prod(case.problem.values()) > 1 << 16  # noqa: E731
    simulated.tune(tasks, simulated.SimulatedRunner(lambda *run: WRONG if overflows(*run) else tile_of(run[1])))
    assert [served(kernel, 8, 400), served(kernel, 400, 400)] == [16, 32]


def test_an_estimate_of_a_variant_that_failed_at_some_size_is_not_served():
    kernel = small_transpose()
    manifest, a100 = load_manifest(kernel), find_target("sm80").card
    estimate = entry(
        manifest, {"m": 64, "n": 64}, gpu=replace(a100, name="sm80"), evidence={"us": None}, TILE=16, PAD=1
    )
    write_table(manifest, [estimate])
    assert served(kernel, 63, 63, a100) == 16
    tune(kernel, lambda m, n, tile: m % 2, "m=64", "n=64")
    assert str(estimate.candidate.config) not in str([row["config"] for row in rejected()])
    assert served(kernel, 63, 63, a100) is None


def test_stale_refutes_an_entry_that_a_corrected_reference_finds_wrong(cli):
    kernel = small_transpose()
    cli("tune", kernel, *sizes(m=64, n=64), "--fast", "--tables", "tables")
    edit(kernel / "reference.py", "x.T", "-x.T")
    done = cli("tune", kernel, "--stale", "--tables", "tables")
    assert "even from the problems that they won" in done.stderr
    assert "require" not in done.stderr
    assert served(kernel, 64, 64) is None
    cli("build", kernel, "--tables", "tables", "--check", status=1)


def test_a_default_that_another_folder_rejects_is_rejected_in_this_one_too(monkeypatch):
    def is_wrong(m, n, tile):
        return tile == 32 and m < 100

    kernel = small_transpose()
    tune(kernel, is_wrong, "m=1024", "n=512")
    monkeypatch.setenv("KERNELCTL_TABLES", str(Path("tables").rename("other")))
    tune(kernel, is_wrong, "m=2048", "n=512")
    monkeypatch.delenv("KERNELCTL_TABLES")
    assert served(kernel, 3, 5) == 16


def test_adding_the_rule_and_tuning_again_lifts_the_rejections():
    kernel = small_transpose()
    tune(kernel, lambda m, n, tile: m % tile, "m=1024", "n=512")
    small_transpose(require=["m % TILE == 0"])
    assert len(rejected()) == 2
    assert tune(kernel, lambda m, n, tile: m % tile, "m=1024", "n=512", fresh=False).cleared
    assert (rejected(), served(kernel, 1008, 500), served(kernel, 64, 5)) == ([], 16, 32)


def test_a_wrong_default_gives_way_to_a_verified_config_on_every_gpu():
    kernel = small_transpose()
    tune(kernel, lambda m, n, tile: tile == 32, "m=1024", "n=512")
    assert {row["config"]["TILE"] for row in rejected()} == {32}
    assert [served(kernel, 1000, 500), served(kernel, 3, 99999)] == [16, 16]
    assert served(kernel, 1000, 500, find_target("sm80").card) is None


def test_a_default_that_is_wrong_only_far_from_the_tuned_sizes_is_found():
    kernel = small_transpose()
    tune(kernel, lambda m, n, tile: tile == 32 and n > 1500, "m=1024", "n=512")
    assert served(kernel, 8, 5000) == 16


def test_a_config_that_is_wrong_at_one_problem_no_longer_serves_the_neighbours_of_another():
    kernel = small_transpose()
    tune(kernel, lambda m, n, tile: tile == 16 and m == 200, "m=100,200", "n=64")
    assert [served(kernel, m, 64) for m in (100, 101, 200)] == [16, 32, 32]


def test_widening_the_table_verifies_its_old_winners_at_the_new_edges():
    kernel, manifest = small_transpose(), load_manifest(small_transpose())
    write_table(manifest, [entry(manifest, {"m": 64, "n": 64}, TILE=16, PAD=1)])
    tune(kernel, lambda m, n, tile: tile == 16 and m > 5000, "m=4096", "n=64", variants=("tiled",), fast=True)
    assert [served(kernel, m, 64) for m in (64, 65)] == [16, 32]


def test_a_stored_entry_that_proves_wrong_is_not_served_and_a_lucky_pass_does_not_restore_it():
    kernel = small_transpose(params={"TILE": [16], "ROWS": [8], "PAD": [1]}, default={})
    tune(kernel, lambda *_: False, "m=64", "n=64")
    tune(kernel, lambda *_: True, "m=64", "n=64")
    assert served(kernel, 64, 64) is None
    Path("cache/journal.sqlite").unlink()
    tune(kernel, lambda *_: False, "m=64", "n=64", fresh=False)
    assert served(kernel, 64, 64) is None
    edit(kernel / "reference.py", "x.T", "+x.T")
    tune(kernel, lambda *_: False, "m=64", "n=64", fresh=False)
    assert (served(kernel, 64, 64), served(kernel, 63, 1), rejected()) == (16, 16, [])


def test_a_range_passes_over_a_config_that_is_wrong_at_its_ragged_sizes():
    kernel = small_transpose()
    tune(kernel, lambda m, n, tile: tile == 16 and m % 2, "m=4096..8192", "n=64")
    assert {served(kernel, m, 64) for m in (4096, 5001, 8191)} == {32}


def test_a_range_keeps_a_config_that_is_wrong_only_off_its_line():
    kernel = small_transpose()
    tune(kernel, lambda m, n, tile: tile == 16 and n != 64, "m=4096..8192", "n=64")
    assert [served(kernel, 5001, n) for n in (64, 63)] == [16, 32]


def test_an_estimate_never_names_a_rejected_config(cli):
    kernel = small_transpose()
    tune(kernel, lambda m, n, tile: tile == 32, "m=1024", "n=512")
    run = cli(
        "tune", kernel, *sizes(m=4096, n=4096), "--tables", "tables", "--timing", "model", "--target", "sm80", "--json"
    )
    assert run.json["rows"][0]["failures"] == {"wrong_value": 2}
    assert served(kernel, 4096, 4096, find_target("sm80").card) == 16


def test_the_command_names_the_rule_and_a_bundle_refuses_what_lookup_does(any_cli):
    kernel = small_transpose()
    edit(kernel / "kernel.yaml", "entry: transpose", "entry: whole_tiles")
    edit(kernel / "transpose.cu", "void transpose(", "void whole_tiles(")
    edit(kernel / "kernel.yaml", "cdiv(m, TILE)", "max(m // TILE, 1)")
    done = any_cli("tune", kernel, *sizes(m=256, n=64), "--tables", "tables", "--json")
    assert "add `require: m % TILE == 0` to the variant" in done.stderr
    assert {(row["cause"], row["require"]) for row in done.json["rejected"]} == {("unwritten", "m % TILE == 0")}
    any_cli("build", kernel, "--tables", "tables", "--out", "bundle", "--check")
    for place in (["--tables", "tables"], ["--bundle", "bundle"]):
        assert any_cli("lookup", kernel, *sizes(m=256, n=64), *place, "--json").json["source"] == "exact"
        assert "failed verification" in any_cli("lookup", kernel, *sizes(m=250, n=64), *place, status=2).stderr
    edit(kernel / "kernel.yaml", "max(m // TILE, 1)", "cdiv(m, TILE)")
    assert "is served again" in any_cli("tune", kernel, "--stale", "--tables", "tables").stderr
    assert any_cli("lookup", kernel, *sizes(m=250, n=64), "--tables", "tables", "--json").json["source"] == "neighbour"


def test_a_reference_that_cannot_judge_a_size_keeps_the_config_from_it(cli):
    kernel = small_transpose()
    edit(kernel / "reference.py", "x.T", "x.reshape(-1, 8, x.shape[1]).reshape(x.shape).T")
    done = cli("tune", kernel, *sizes(m=64, n=64), "--fast", "--tables", "tables", "--json")
    assert [(row["cause"], row["require"]) for row in done.json["rejected"]] == [("no_reference", "m % 8 == 0")]


def test_passed_checks_are_not_run_again():
    checked = []
    runner = simulated.SimulatedRunner(lambda case, build: checked.append(case.problem) or 1)
    tasks = resolve_tasks([str(small_transpose())], ["m=64", "n=64"])
    simulated.tune(tasks, runner, fresh=False)
    assert any(problem["m"] % 2 and problem["n"] % 2 and problem["m"] != problem["n"] for problem in checked)
    checked.clear()
    simulated.tune(tasks, runner, fresh=False)
    assert checked == []


GEMM = load_manifest("gemm")


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 9000), st.integers(1, 2000), st.integers(1, 2000), st.sampled_from([0, -1]))
def test_the_sizes_are_legal_inside_the_box_and_as_ragged_as_the_rules_allow(m, n, k, index):
    case = Case.nominal(GEMM, entry(GEMM, {"m": m, "n": 16 * n, "k": 64 * k}).problem, H100)
    config = [each for each in defaults(GEMM, "sm90") if can_run(case, each)][index]
    box = ragged_sizes.served_box(GEMM, [case.problem])
    for each in (*ragged_sizes.near_winner(case, config, box), *ragged_sizes.at_edges(case, config, box)):
        assert can_run(each, config)
        assert ragged_sizes.is_inside(each.problem, box)
        assert each.problem["k"] % 16
        assert each.problem["m"] % 2 or m < 4


def test_a_fallback_that_no_tuned_problem_suits_is_still_given_sizes():
    manifest = load_manifest(small_transpose(require=["m % (4 * TILE) == 0", "n <= 8 * TILE"]))
    case = Case.nominal(manifest, {"m": 192, "n": 128}, H100)
    config = next(legal_for_some_size(manifest, case.problem, H100))
    box = ragged_sizes.served_box(load_manifest(TRANSPOSE), [case.problem])
    start = ragged_sizes.legal_case([case], config, box)
    assert all(each.problem["m"] % 256 == 128 for each in ragged_sizes.for_fallback(start, config, box))
