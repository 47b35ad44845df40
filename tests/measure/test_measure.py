"""These tests cover verification and cold timing."""

from collections import Counter
from pathlib import Path

import pytest
from support import H100, TRANSPOSE, copy_kernel, entry, sizes

from kernelctl.compiler.request import RequestBuilder
from kernelctl.device import memory
from kernelctl.measure.local_runner import orders
from kernelctl.measure.results import Timing
from kernelctl.measure.worker.gpu_worker import CompiledConfig, GpuWorker
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.rotating_buffers import RotatingBuffers
from kernelctl.measure.worker.timer import FINAL, FIRST_LOOK, GraphTimer, TimedGraph, implausible
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import make_plan
from kernelctl.spec.problem import Case

KERNEL = load_manifest(TRANSPOSE)
A, B, C = (entry(KERNEL, {"m": 1, "n": 1}, ROWS=rows).candidate for rows in (2, 4, 8))

ACCUMULATE = """
name: accumulate
problem: {n: int}
tensors:
  order: {type: "in i32[n]", fill: permutation}
  total: {type: "inout i32[n]", strides: 2}
reference: reference.py:accumulate
tolerance: exact
variants:
  only:
    source: accumulate.cu
    entry: accumulate
    params: {SPILLS: {values: [1, 0], scope: runtime}}
    grid: 1
    block: n
    args: total, order, i32(SPILLS)
"""


def test_an_in_place_kernel_is_checked_from_pristine_data_and_may_not_touch_padding(any_cli):
    Path("kernel").mkdir()
    Path("kernel/kernel.yaml").write_text(ACCUMULATE)
    Path("kernel/reference.py").write_text(
        "def accumulate(order, total):\n    assert sorted(order) == list(range(50))\n"
        "    return {'total': total + order}"
    )
    Path("kernel/accumulate.cu").write_text(
        "__global__ void accumulate(int* total, const int* order, int spills) {\n"
        "    total[2 * threadIdx.x] += order[threadIdx.x];\n    if (spills && threadIdx.x == 0) ++total[1];\n}"
    )
    [row] = any_cli("tune", "kernel", *sizes(n=50), "--tables", "tables", "--json").json["rows"]
    assert (row["config"], row["failures"]) == ({"SPILLS": 0}, {"wrong_value": 1})


@pytest.mark.parametrize(("is_benchmark", "draws"), [(False, range(8)), (True, range(10, 18))])
def test_a_timing_goes_over_the_draws_of_inputs(fake, monkeypatch, is_benchmark, draws):
    monkeypatch.setattr("kernelctl.measure.worker.rotating_buffers.MAX_SETS", 4)
    folder = copy_kernel(TRANSPOSE, top={"inputs": "inputs.py:make"})
    (folder / "inputs.py").write_text(
        "def make(m, n, draw, benchmark):\n    return {'x': [[draw + 10 * benchmark] * n] * m}"
    )
    manifest = load_manifest(folder / "kernel.yaml")
    case = Case.nominal(manifest, {"m": 8, "n": 8}, H100)
    plan = make_plan(case, entry(manifest, case.problem).candidate)
    gpu_worker = GpuWorker(is_benchmark)
    gpu_worker.load(case)
    assert (
        gpu_worker.enter(CompiledConfig(plan, [RequestBuilder().build(step.unit) for step in plan.steps]), FINAL) == 0
    )
    addresses = [int.from_bytes(each.args[1], "little") for each in fake.launches if "transpose" in each.name]
    assert {memory.download(address, 1, "<f4")[0] for address in addresses} == set(draws)


@pytest.mark.parametrize(("side", "free_mib", "sets"), [
    (64, 8192, 64), (1024, 8192, 20), (2048, 8192, 8), (2048, 400, 5), (8192, 8192, 2),
])  # fmt: skip
def test_l2_is_swept_before_each_replay_and_calls_share_sets_only_if_they_are_large(fake, side, free_mib, sets):
    harness, fake.settings.free_bytes = Harness(), free_mib << 20
    ring = RotatingBuffers(harness, Case.nominal(KERNEL, {"m": side, "n": side}, H100), 0)
    assert ring.sets == sets
    lap = TimedGraph(harness.stream, [lambda: None] * ring.sets, FIRST_LOOK.launches(sets, 1))
    assert lap.launches >= max(sets, 8)
    GraphTimer(harness).sample(lap, FIRST_LOOK, 0)
    assert [launch.name for launch in fake.launches].count("sweep") == FIRST_LOOK.warm_ups + FIRST_LOOK.replays


@pytest.mark.parametrize("sample", [0, -1, float("nan"), float("inf"), 0.5])
def test_an_impossible_sample_is_a_fault(sample):
    assert implausible([5, sample, 5], floor=1).cause == "impossible_time"
    assert implausible([5, 1, 5], floor=1) is None


def test_on_a_gpu_occupancy_comes_from_the_driver_clusters_included(any_cli):
    command = [
        "candidates",
        "gemm",
        *sizes(m=128, n=4096, k=4096),
        "--variant",
        "wgmma",
        "--fast",
        "--compile",
        "--json",
    ]
    local = any_cli(*command)
    rows = [
        [row for row in result.json if row["status"] == "ok"] for result in (local, any_cli(*command, "--target", "90"))
    ]
    assert [row["occupancy"] for row in rows[0]] == [row["occupancy"] for row in rows[1]]
    assert {row["config"]["SPLIT_K"] > 1 for row in rows[0] if row["resident_clusters"]} == {True}
    assert not any("resident_clusters" in row for row in rows[1])


def test_a_time_is_the_mean_of_its_turns_without_the_extremes():
    turns = [Timing((us, us, 9000)) for us in (1200, 1400, 1210, 1390, 5000)]
    timing = turns[0].then(turns[1])
    assert timing.us == 1300
    assert timing.then(turns[2]).then(turns[3]).then(turns[4]).us == pytest.approx((1210 + 1390 + 1400) / 3)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_every_contestant_has_every_place_alike(count):
    rounds = list(orders(list(range(count)), 2 * count))
    for place in range(count):
        assert Counter(order[place] for order in rounds) == dict.fromkeys(range(count), 2)
