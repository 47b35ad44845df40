"""A GPU that is busy or throttled."""

import subprocess
import sys
from pathlib import Path

import pynvml
import pytest
from support import TESTS, sizes, small_transpose
from support.cli import Cli

from kernelctl.measure import interference
from kernelctl.measure.results import GpuState
from kernelctl.measure.worker.timer import BENCHMARK, FIRST_LOOK, SEMIFINAL

PROBLEM = [*sizes(m=70, n=50), "--json"]
TUNE = ["tune", "kernel", *PROBLEM, "--tables", "tables"]
BENCH = ["bench", "kernel", *PROBLEM]
CALM, SLOW = GpuState((100, 101, 100)), GpuState((120, 121, 120))
SHARED = GpuState((100, 500, 100), other_processes=1)


@pytest.fixture(autouse=True)
def kernel(isolated, monkeypatch):
    monkeypatch.setattr(interference, "PAUSES", (0, 0, 0))
    small_transpose()


def guarded(controls, count):
    """Measurements that are numbered from 0, each followed by a control. The last control goes on for ever."""
    numbers, controls, results = iter(range(1000)), list(controls), []
    monitor = interference.InterferenceMonitor(
        lambda: controls.pop(0) if len(controls) > 1 else controls[0], lambda _: None
    )
    for _ in range(count):
        monitor.start()
        results.append((next(number for number in numbers if monitor.accepts(True)), monitor.disturbed))
    return results, monitor.log


def test_a_disturbance_that_passes_costs_one_more_measurement():
    assert guarded([CALM, SLOW, SLOW, CALM], 3) == (
        [(0, None), (2, None), (3, None)],
        interference.InterferenceLog([], 1),
    )


def test_one_that_stays_is_waited_for_once_and_marks_all_that_it_touches():
    drifted = "the control measurement has drifted"
    results, log = guarded([CALM, *[SLOW] * 6, CALM], 5)
    assert results == [(0, None), (1, drifted), (2, drifted), (3, drifted), (5, None)]
    assert len(log.warnings) == 1


def test_a_process_that_was_there_from_the_start_is_noticed():
    assert guarded([SHARED], 1)[0] == [(0, "another process is using the GPU")]


def test_one_that_comes_and_goes_cannot_hold_up_the_run(monkeypatch):
    assert guarded([SHARED, CALM] * 100, 2)[1].repeated < 2 * interference.ATTEMPTS
    monkeypatch.setattr(interference, "MAX_LOST_SECONDS", -1)
    assert guarded([SHARED, CALM] * 100, 20)[1].repeated == 0


def test_a_tune_that_is_interrupted_for_a_while_gives_the_times_of_a_quiet_one(cli):
    [quiet] = cli("tune", "kernel", *PROBLEM, "--tables", "quiet").json["rows"]
    run = cli(*TUNE, "--fresh", busy=[0, 0.025]).json
    assert run["workers"][0]["repeated"] > 0
    assert run["rows"][0]["candidates"] == quiet["candidates"]


@pytest.mark.parametrize(
    ("gpu", "reason"),
    [
        ({"busy": [0, 1000], "processes": 1}, "another process is using the GPU"),
        ({"throttles": pynvml.nvmlClocksEventReasonSwThermalSlowdown}, "the GPU is throttled by heat"),
    ],
)
def test_a_lasting_disturbance_is_warned_of_recorded_and_measured_again_by_the_next_run(cli, gpu, reason):
    result = cli(*TUNE, **gpu)
    assert f"warning: GPU 0: {reason}" in result.stderr
    assert any(reason in warning for warning in result.json["workers"][0]["warnings"])
    assert {each["disturbed"] for each in result.json["rows"][0]["candidates"]} == {reason}
    assert cli(*TUNE).json["rows"][0]["measured"] == 4
    result = cli(*BENCH, **gpu)
    assert reason in result.stderr
    assert result.json["rows"][0]["disturbed"] == reason


def test_an_idle_process_is_only_mentioned_and_the_power_limit_is_no_disturbance(cli):
    gpu = {"processes": 1, "throttles": pynvml.nvmlClocksEventReasonSwPowerCap, "power_limit_us": 30_000, "speed": 9}
    run = cli(*TUNE, **gpu).json
    assert (run["workers"][0]["warnings"], run["workers"][0]["repeated"]) == (["another process has this GPU open"], 0)


@pytest.mark.parametrize("sets", [2, 3, 5, 9, 64])
def test_a_shortened_graph_never_comes_back_early_to_a_set_and_a_benchmark_is_never_shortened(sets):
    for us in (3, 14, 175, 600, 1200, 1e5):
        assert BENCHMARK.launches(sets, us) == -(-8 // sets) * sets
        for sampling in (SEMIFINAL, FIRST_LOOK):
            launches = sampling.launches(sets, us)
            assert 0 < launches < sets or launches % sets == 0
            assert launches == 1 or launches * us <= sampling.replay_us


@pytest.mark.gpu
def test_a_real_second_process_is_noticed():
    with subprocess.Popen([sys.executable, TESTS / "hog.py"], stdout=subprocess.PIPE) as hog:
        try:
            hog.stdout.readline()
            [worker] = Cli(False, Path())(*TUNE).json["workers"]
        finally:
            hog.kill()
    assert "another process is using the GPU, so some times are marked `disturbed`" in worker["warnings"]
