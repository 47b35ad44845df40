"""These tests cover the in-model time, from the worker's graphs to the reports and the regression gate."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import H100, sizes, small_transpose

from kernelctl.cli import main
from kernelctl.measure.worker.gpu_worker import CompiledConfig, GpuWorker
from kernelctl.measure.worker.timer import BENCHMARK, IN_MODEL, SPACER_LAUNCHES
from kernelctl.runtime.kernel_store import JitStore
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case

OLD_RESULTS = Path(__file__).parent / "released/results.json"
PEERS = """
import kernelctl

def repeated(x, y, stream, times):
    transpose = kernelctl.load("kernel")
    return lambda: [transpose(x=x, y=y, stream=stream) for _ in range(times)] and None

def better_on(x, y, stream, pdl):
    return repeated(x, y, stream, 1 if pdl else 2)

def better_off(x, y, stream, pdl):
    return repeated(x, y, stream, 2 if pdl else 1)

def wrong_on(x, y, stream, pdl):
    return (lambda: None) if pdl else repeated(x, y, stream, 2)

def wrong(pdl):
    return lambda: None
"""


def test_a_spacer_precedes_each_call_and_its_time_is_taken_off(fake):
    manifest = load_manifest(small_transpose())
    case = Case.nominal(manifest, {"m": 70, "n": 50}, H100)
    choice, cubins = JitStore(manifest, []).choose(case, H100, None)
    config, worker = CompiledConfig(choice.plan, cubins), GpuWorker(benchmark=True)
    worker.load(case)
    chained = worker.take_turn(worker.enter(config, BENCHMARK), BENCHMARK)
    assert "spacer" not in [launch.name for launch in fake.launches]

    number = worker.enter(config, IN_MODEL)
    captured = fake.launches[-128:]
    assert [launch.name == "spacer" for launch in captured] == [True, False] * 64
    assert not any(launch.pdl for launch in captured[::2])
    assert worker.take_turn(number, IN_MODEL).us == pytest.approx(chained.us)  # nothing overlaps on the fake driver
    assert [launch.name for launch in fake.launches].count("spacer") == 64 + SPACER_LAUNCHES


def test_a_peer_with_a_switch_gets_the_better_of_its_checked_times(cli):
    names = ("wrong", "wrong_on", "better_on", "better_off")
    kernel = small_transpose(top={"peers": {name: f"peers.py:{name}" for name in names}})
    (kernel / "peers.py").write_text(PEERS)
    results = cli("bench", kernel, *sizes(m=70, n=50), "--json").json
    [row] = results["rows"]
    for ours, theirs in (("us", "peers"), ("in_model_us", "peers_in_model")):
        calls = {name: us / row[ours] for name, us in row[theirs].items()}
        assert calls == pytest.approx({"better_on": 1, "better_off": 1, "wrong_on": 2}, abs=0.01)
    assert list(row["peer_errors"]) == ["wrong"]
    assert (results["format"], results["score_in_model"]) == (2, pytest.approx(1, abs=0.01))


def test_bench_prints_both_times_and_survives_peers_that_do_not_load(cli):
    kernel = small_transpose(top={"peers": {"broken": "peers.py:broken"}})
    (kernel / "peers.py").write_text("import no_such_library")
    result = cli("bench", kernel, *sizes(m=70, n=50))
    assert re.search("chained µs .* in-model µs", result.stdout)
    assert "absent: no_such_library is not installed" in result.stderr


def saved(name, **changes):
    """Write the first row of the old results, with in-model times added."""
    results = json.loads(OLD_RESULTS.read_text())
    in_model = {"in_model_us": 10.0, "in_model_noise": 0.001, "peers_in_model": {"fast": 12.0, "slow": 30.0}}
    Path(name).write_text(json.dumps(results | {"format": 2, "rows": [results["rows"][0] | in_model | changes]}))
    return name


def report(*args, status=0):
    result = CliRunner().invoke(main, ["report", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def test_a_report_shows_in_model_times_only_if_the_run_has_them():
    text = report(saved("new.json", floor_us=7.5), "--format", "markdown")
    assert "1.200x over the best peer in-model" in text
    assert "| 10.00 | 0.1% | 7.50 | 75% | 12.00 | 30.00 | 1.20x |" in text
    [line] = csv.DictReader(io.StringIO(report("new.json", "--format", "csv")))
    assert (line["in_model_us"], line["floor_us"], line["peer_in_model.slow"]) == ("10", "7.5", "30")
    [run] = json.loads(report("new.json", "--json"))["runs"]
    assert run["kernels"]["gemm_quant"]["over_best_peer_in_model"] == pytest.approx(1.2)
    assert "In-model times" not in report(OLD_RESULTS)


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({"in_model_us": 11}, "slower"),
        ({"in_model_us": 11, "us": 5}, "slower"),
        ({"in_model_us": 5, "us": 9}, "slower"),
        ({"in_model_us": 11, "in_model_noise": 0.06}, "within noise"),
        ({"in_model_us": 9}, "faster"),
        ({"in_model_us": 10.5}, "same"),
    ],
)
def test_the_gate_fails_if_either_time_is_slower(changes, verdict):
    files = [saved("new.json", **changes), "--baseline", saved("old.json")]
    status = int(verdict == "slower")
    [change] = json.loads(report(*files, "--json", status=status))["comparison"]
    slowdown = changes["in_model_us"] / 10 - 1
    assert (change["verdict"], change["in_model"]["slowdown"]) == (verdict, pytest.approx(slowdown))
    assert f"{slowdown:+.1%}" in report(*files, status=status)


def test_a_baseline_without_in_model_times_is_compared_by_its_chained_ones():
    change, _ = json.loads(report(saved("new.json"), "--baseline", OLD_RESULTS, "--json"))["comparison"]
    assert (change["verdict"], change["in_model"]) == ("same", None)
