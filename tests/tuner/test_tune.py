"""`kernelctl tune`, end to end."""

import itertools
import signal
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import H100, PLANTED, ROW_SUMS, TRANSPOSE, copy_kernel, edit, sizes, small_transpose

SMALL = sizes(m=70, n=50)
TUNE = ["tune", "--tables", "tables", "--json"]


def table_file(kernel="transpose"):
    [path] = Path("tables").glob(f"*/{kernel}.yaml")
    return path


def entries(kernel="transpose"):
    return yaml.safe_load(table_file(kernel).read_text())["entries"]


def test_a_tune_writes_a_table_that_lookup_finds_and_a_repeat_changes_nothing(any_cli):
    [row] = any_cli(*TUNE, TRANSPOSE, *SMALL).json["rows"]
    assert (row["status"], row["failures"], row["tried"], row["measured"]) == ("measured", {}, 26, 26)
    assert row["us"] <= row["default_us"]
    assert row["occupancy"] >= 1
    [stored] = entries()
    assert stored["config"] == row["config"]
    assert stored["checked"] == "reference"
    assert {"us", "noise", "default_us", "tried", "cubins", "launch", "compiler", "method"} <= stored.keys()
    found = any_cli("lookup", TRANSPOSE, *SMALL, "--tables", "tables", "--json").json
    assert (found["source"], found["config"], found["stale"]) == ("exact", row["config"], False)

    before = table_file().read_bytes()
    again = any_cli(*TUNE, TRANSPOSE, *SMALL).json
    assert (again["compiled"], again["rows"][0]["measured"], again["rows"][0]["changed"]) == (0, 0, False)
    assert table_file().read_bytes() == before


def test_each_planted_fault_is_reported_under_its_own_cause(any_cli):
    deadline = 3 if any_cli.fake else 10  # on a GPU that other tests share, a trap can take seconds to be reported
    [row] = any_cli(*TUNE, PLANTED, *sizes(n=5000), "--deadline", deadline).json["rows"]
    assert {each["config"]["FAULT"]: each.get("cause") for each in row["candidates"]} == {
        "wrong": "wrong_value",
        "unwritten": "unwritten",
        "before": "write_before",
        "after": "write_after",
        "input": "input_changed",
        "trap": "crash",
        "spin": "timeout",
        "syntax": "compile_error",
        "registers": "resources",
        "none": None,
    }
    assert row["config"] == {"FAULT": "none"}
    assert row["default_us"] is None
    reasons = {each.get("cause"): each.get("reason") for each in row["candidates"]}
    assert "y[2500]" in reasons["wrong_value"]
    assert "y[2500]" in reasons["unwritten"]
    assert "registers x 1024 threads" in reasons["resources"]
    assert "CUDA_ERROR_" in reasons["crash"]


def test_launches_workspaces_structs_constants_and_scalars_are_verified_as_one(any_cli):
    rows = any_cli(*TUNE, ROW_SUMS, *sizes(m=300, biased="0,1")).json["rows"]
    assert [(row["status"], row["tried"], row["failures"]) for row in rows] == [
        ("measured", 7, {"workspace_dirty": 1})
    ] * 2


def test_a_kernel_that_ignores_a_scalar_fails(any_cli):
    kernel = copy_kernel(ROW_SUMS)
    edit(kernel / "kernel.yaml", "f32(alpha)", "f32(1.0)")
    assert any_cli(*TUNE, kernel, *sizes(m=300), "--fast", status=1).json["rows"][0]["failures"] == {"wrong_value": 1}


def test_when_no_config_works_the_entries_are_kept_but_not_served(cli):
    kernel = small_transpose()
    cli(*TUNE, kernel, *SMALL)
    before = entries()
    edit(kernel / "reference.py", "x.T", "x.T + 1")
    result = cli("tune", kernel, *SMALL, "--tables", "tables", status=1)
    assert "wrong_value: 4 configs" in result.stderr
    assert "no config works" in result.stderr
    assert entries() == before
    assert "failed verification" in cli("lookup", kernel, *SMALL, "--tables", "tables", status=2).stderr
    assert "failed verification" in cli("build", kernel, "--tables", "tables", "--check", status=1).stderr


def test_debug_dumps_a_mismatch_and_writes_no_table(any_cli):
    kernel = copy_kernel(PLANTED, params={"FAULT": {"values": ["wrong", "none"], "scope": "template"}})
    [row] = any_cli(*TUNE, kernel, *sizes(n=100), "--debug").json["rows"]
    dump = np.load(row["candidates"][0]["reason"].rpartition("see ")[2])
    assert np.flatnonzero(dump["y"] != dump["y_expected"]).tolist() == [50]
    assert not Path("tables").exists()


def test_a_time_that_beats_the_datasheet_is_an_error(any_cli):
    kernel = small_transpose(top={"work": {"bytes": "10**10"}})
    assert any_cli(*TUNE, kernel, *SMALL, status=1).json["rows"][0]["failures"] == {"impossible_time": 4}


def test_a_time_of_zero_is_rejected(cli):
    [row] = cli(*TUNE, small_transpose(), *SMALL, status=1, speed=0).json["rows"]
    assert row["failures"] == {"impossible_time": 4}


def test_a_problem_too_large_for_the_card_is_skipped(any_cli):
    rows = any_cli(*TUNE, small_transpose(), *sizes(m=70, n="50,500000000"), "--fast").json["rows"]
    assert [row["status"] for row in rows] == ["measured", "skipped"]
    assert "too large" in rows[1]["reason"]


def test_a_refused_launch_is_a_failure_and_not_a_time(cli):
    failure = ["cuGraphLaunch", "LAUNCH_OUT_OF_RESOURCES"]
    [row] = cli(*TUNE, small_transpose(), *SMALL, "--fast", status=1, fail=failure).json["rows"]
    assert row["candidates"][0]["cause"] == "launch_error"
    assert row["candidates"][0]["reason"] == "cuGraphLaunch failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"


def test_a_failure_of_the_environment_is_tried_again_and_one_of_the_config_is_not(cli):
    kernel = small_transpose()
    [row] = cli(*TUNE, kernel, *SMALL, "--fast", status=1, fail=["cuGraphUpload", "OUT_OF_MEMORY"]).json["rows"]
    assert row["failures"] == {"environment": 1}
    assert cli(*TUNE, kernel, *SMALL, "--fast").json["rows"][0]["measured"] == 1
    edit(kernel / "reference.py", "x.T", "-x.T")
    assert [cli(*TUNE, kernel, *SMALL, "--fast", status=1).json["rows"][0]["measured"] for _ in range(2)] == [1, 0]


def test_host_delays_and_the_order_of_candidates_do_not_move_the_result(cli):
    [row] = cli(*TUNE, small_transpose(), *SMALL).json["rows"]
    backwards = small_transpose("backwards", params={"TILE": [32, 16], "ROWS": [8], "PAD": [1, 0]})
    [other] = cli("tune", backwards, *SMALL, "--tables", "other", "--json", "--fresh", host_delay_us=5000).json["rows"]
    assert (other["config"], other["us"]) == (row["config"], row["us"])


def test_losers_are_dropped_after_two_samples_unless_thorough(cli):
    [row] = cli(*TUNE, TRANSPOSE, *SMALL).json["rows"]
    samples = [each["samples"] for each in row["candidates"] if each["status"] == "ok"]
    assert samples.count(2) >= len(samples) // 2
    [full] = cli(*TUNE, TRANSPOSE, *SMALL, "--thorough").json["rows"]
    assert min(each["samples"] for each in full["candidates"] if each["status"] == "ok") >= 18
    assert full["config"] == row["config"]


def test_growing_the_space_by_one_config_costs_one_measurement(cli):
    cli(*TUNE, small_transpose(params={"TILE": [32], "ROWS": [8, 16], "PAD": [1]}), *SMALL)
    grown = small_transpose(params={"TILE": [32], "ROWS": [4, 8, 16], "PAD": [1]})
    assert cli(*TUNE, grown, *SMALL).json["rows"][0]["measured"] == 1
    assert cli(*TUNE, grown, *SMALL, "--fresh").json["rows"][0]["measured"] == 3


def test_the_journal_is_not_used_for_another_card_or_tolerance(cli):
    kernel = small_transpose()
    cli(*TUNE, kernel, *SMALL)
    assert cli(*TUNE, kernel, *SMALL, name="NVIDIA H200").json["rows"][0]["measured"] == 4
    assert sorted(path.name for path in Path("tables").iterdir()) == [H100.name, "h200-132sm"]
    edit(kernel / "kernel.yaml", "tolerance: exact", "tolerance: {relative: 0.1, of_scale: 0}")
    assert cli(*TUNE, kernel, *SMALL).json["rows"][0]["measured"] == 4


@pytest.mark.parametrize(("signal_name", "status"), [("SIGKILL", -signal.SIGKILL), ("SIGINT", 130)])
def test_a_killed_run_loses_only_the_measurement_in_flight(cli, signal_name, status):
    kernel = small_transpose()
    cli(*TUNE, kernel, *SMALL, status=status, kill_parent_at_graph=[4, signal_name], log="graphs.log")
    # The run's pipes have closed, so its workers are gone too, or about to be reaped.
    worker = Path("/proc", Path("graphs.log").read_text().split()[0], "stat")
    assert not worker.exists() or worker.read_text().split()[2] in "ZXR"
    assert cli(*TUNE, kernel, *SMALL).json["rows"][0]["measured"] == 2


def test_two_runs_take_turns_on_the_gpu_and_both_keep_their_entries(cli):
    kernel = small_transpose()
    runs = [cli.start(*TUNE, kernel, *sizes(m=m, n=50), log="graphs.log") for m in ("70,71", "90,91")]
    assert [(run.communicate(), run.returncode)[1] for run in runs] == [0, 0]
    assert [entry["problem"]["m"] for entry in entries()] == [70, 71, 90, 91]
    workers = Path("graphs.log").read_text().split()
    assert sum(a != b for a, b in itertools.pairwise(workers)) == 1


def test_without_a_gpu_the_default_exits_3_and_names_the_model(cli):
    assert "--timing model" in cli("tune", TRANSPOSE, *SMALL, status=3, present=False).stderr
    assert "--timing model" in cli("tune", TRANSPOSE, *SMALL, "--json", status=3, present=False).json["error"]


def test_an_old_driver_or_another_architecture_is_named(cli):
    assert "CUDA 12.4, and cubins from NVRTC 13.0" in cli("tune", TRANSPOSE, *SMALL, status=3, version=12040).stderr
    assert "(sm90), not sm80" in cli("tune", TRANSPOSE, *SMALL, "--target", "a100", status=3).stderr


@pytest.mark.parametrize("timing", ["model", "auto"])
def test_estimates_are_marked_and_go_under_the_target(cli, timing):
    cli(*TUNE, small_transpose(), *SMALL, "--timing", timing, "--target", "sm_80", present=False)
    assert table_file() == Path("tables/sm80/transpose.yaml")
    [stored] = entries()
    assert stored["estimated"] is True
    assert "us" not in stored
    found = cli("lookup", "kernel", *SMALL, "--tables", "tables", "--target", "80", "--json").json
    assert (found["source"], found["config"]) == ("estimate", stored["config"])


def test_an_estimate_or_a_fast_tune_never_replaces_a_full_measurement(cli):
    kernel = small_transpose(fast={"TILE": 16, "PAD": 0})
    cli(*TUNE, kernel, *SMALL)
    before = table_file().read_bytes()
    cli(*TUNE, kernel, *SMALL, "--timing", "model", "--gpu", H100.name)
    assert cli(*TUNE, kernel, *SMALL, "--fast", "--fresh", speed=0.5).json["rows"][0]["tried"] == 1
    assert table_file().read_bytes() == before


def test_a_cap_on_sms_has_its_own_entry(cli):
    kernel = small_transpose()
    cli(*TUNE, kernel, *SMALL)
    cli(*TUNE, kernel, *SMALL, "--sms", "100")
    assert [entry.get("sms") for entry in entries()] == [None, 100]


def test_off_a_terminal_the_output_is_plain_lines(cli):
    result = cli("tune", small_transpose(), *SMALL, "--tables", "tables")
    assert "\x1b" not in result.stdout + result.stderr
    assert "transpose m=70 n=50: " in result.stderr
    assert all(word in result.stdout for word in ("winner", "TILE=", "GB/s", "vs default", "blocks/SM", "Wrote"))


def test_on_a_terminal_there_is_a_progress_bar(cli, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = cli("tune", small_transpose(), *SMALL, "--tables", "tables")
    assert "━" in result.stderr
    assert "4/4" in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x.T", "x.missing", "reference.py:transpose raised AttributeError"),
        ("x.T", "x", "gives y the shape [70, 50], not [50, 70]"),
        ('"y"', '"z"', "must return a dict with the output 'y'"),
        ("(x: np", "(xx: np", "unknown parameter 'xx'; did you mean 'x'?"),
        ("def transpose", "def transposed", "did you mean 'transposed'?"),
        ("def ", "deff ", "SyntaxError"),
    ],
)
def test_a_broken_reference_is_bad_input(cli, old, new, message):
    kernel = small_transpose()
    edit(kernel / "reference.py", old, new)
    assert message in cli(*TUNE, kernel, *SMALL, "--fast", status=2).stderr
