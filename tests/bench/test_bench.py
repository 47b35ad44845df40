"""These tests cover `kernelctl bench`."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from support import H100, ROOT, edit, entry, sizes, small_transpose, write_table

from kernelctl.bench import compare
from kernelctl.measure.results import Timing
from kernelctl.measure.worker.timer import BENCHMARK, floor_us
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case

SMALL = sizes(m=70, n=50)
PEERS = """
import kernelctl

def right(x, y, stream):
    transpose = kernelctl.load("kernel")
    return lambda: transpose(x=x, y=y, stream=stream) and None

def lazy(x, y):
    return lambda: None

def absent():
    import no_such_library
"""


@pytest.fixture
def kernel():
    folder = small_transpose(top={"peers": {name: f"peers.py:{name}" for name in ("right", "lazy", "absent")}})
    (folder / "peers.py").write_text(PEERS)
    return folder


def test_tuned_default_and_peers_are_timed_and_a_wrong_or_missing_peer_is_left_out(any_cli, kernel):
    [tuned] = any_cli("tune", kernel, *SMALL, "--tables", "tables", "--json").json["rows"]
    results = any_cli("bench", kernel, *SMALL, "--tables", "tables", "--json").json
    [row] = results["rows"]
    assert (row["kernel"], row["problem"], row["config"]) == ("transpose", {"m": 70, "n": 50}, tuned["config"])
    assert min(row["us"], row["default_us"], row["peers"]["right"]) > 0 <= row["noise"]
    assert row["peers"].keys() == {"right"}
    assert "not written" in row["peer_errors"]["lazy"]
    assert row["peer_errors"]["absent"] == "absent: no_such_library is not installed"
    assert results["score"] == pytest.approx(row["peers"]["right"] / row["us"], abs=1e-3)
    assert {"card", "driver", "compiler", "method"} <= results["machine"].keys()


def test_a_peer_that_declines_makes_no_other_prepare_again(cli, kernel):
    edit(kernel / "peers.py", "    transpose = ", "    print(file=open('prepared', 'a'))\n    transpose = ")

    def preparations():
        Path("prepared").write_text("")
        cli("bench", kernel, *SMALL)
        return len(Path("prepared").read_text())

    with_absent = preparations()
    edit(kernel / "kernel.yaml", "  absent: peers.py:absent\n", "")
    assert preparations() == with_absent > 0


def test_the_floor_is_the_work_at_the_datasheets_limits(cli):
    [row] = cli("bench", small_transpose(), *SMALL, "--json").json["rows"]
    assert row["floor_us"] == pytest.approx(8 * 70 * 50 / 3352e3, abs=1e-3)


@pytest.mark.parametrize(("weight_type", "flops_per_clock"), [("dense", 4096), ("int4", 4096), ("fp8", 8192)])
def test_packed_weights_have_the_floor_of_the_type_that_is_multiplied(weight_type, flops_per_clock):
    moe, card = load_manifest("moe"), SimpleNamespace(gpu=H100, bandwidth_gbs=3352, clock_mhz=1980)
    layer = {"m": 4096, "experts": 8, "top_k": 2, "hidden": 4096, "width": 14336, "weight_type": weight_type}
    floor = floor_us(Case.nominal(moe, entry(moe, layer).problem, H100), card, compare.NOT_MULTIPLIED)
    assert floor == pytest.approx(2886e9 / (flops_per_clock * 132 * 1980), rel=1e-3)


def test_a_peer_whose_error_has_several_lines_is_left_out_with_the_first(cli, kernel):
    edit(kernel / "peers.py", "import no_such_library", 'raise RuntimeError("no kernel image\\nCompile it again.\\n")')
    [row] = cli("bench", kernel, *SMALL, "--json").json["rows"]
    assert row["peer_errors"]["absent"] == "peers.py:absent raised RuntimeError: no kernel image"


def test_a_peer_reference_checks_the_peers_and_nothing_else(cli, kernel):
    (kernel / "negated.py").write_text("def transpose(x):\n    return -x.T\n")
    edit(kernel / "kernel.yaml", "peers:", "peer_reference: negated.py:transpose\npeers:")
    [row] = cli("bench", kernel, *SMALL, "--json").json["rows"]
    assert row["us"] > 0
    assert "elements are wrong" in row["peer_errors"]["right"]


def test_a_recorded_time_counts_only_where_the_peer_was_not_timed(cli, kernel):
    rows = "- {kernel: transpose, problem: {m: 70}, us: {right: 1, elsewhere: 50}}"
    Path("recorded.yaml").write_text(f"format: 1\ngpu: {H100.name}\nrows:\n{rows}")
    options = ["bench", kernel, *SMALL, "--recorded", "recorded.yaml"]
    results = cli(*options, "--json").json
    [row] = results["rows"]
    assert results["score"] == pytest.approx(50 / row["us"], abs=1e-3)
    assert results["live_over_recorded"] == {"right": pytest.approx(row["peers"]["right"])}
    assert "elsewhere µs (recorded)" in cli(*options).stdout
    assert f"are from {H100.name}, and this GPU is h200-132sm" in cli(*options, status=2, name="NVIDIA H200").stderr


def test_a_wrong_kernel_is_not_timed(cli):
    edit(small_transpose() / "reference.py", "x.T", "-x.T")
    [row] = cli("bench", "kernel", *SMALL, "--json", status=1).json["rows"]
    assert (row["us"], row["error"].partition(":")[0]) == (None, "wrong_value")


def test_an_untuned_epilogue_is_timed_with_the_config_that_a_call_would_borrow(cli):
    problem = sizes(m=16, n=64, k=64)
    write_table(gemm := load_manifest("gemm"), [entry(gemm, {"m": 16, "n": 64, "k": 64}, "mma", SPLIT_K=1)])
    asked = ["gemm", *problem, "-p", "epilogue=relu(acc)", "--tables", "tables", "--json"]
    chosen, [row] = cli("lookup", *asked).json, cli("bench", *asked).json["rows"]
    assert (row["source"], row["variant"], row["config"]) == ("borrowed", "mma", chosen["config"])


def test_bench_needs_a_gpu(cli):
    assert (
        "no usable GPU"
        in cli("bench", "gemm", "--recorded", ROOT / "profiles/peers/h100.yaml", status=3, present=False).stderr
    )


def test_where_one_time_is_unsteady_the_kernel_and_its_peers_all_get_more_turns():
    def rounds_given(of_peer, of_default=(100,) * 9):
        def timed(case, configs_or_peers, rounds, sampling):
            assert sampling == BENCHMARK
            turns = {"us": (100,) * 9, "default_us": of_default, "peer p": of_peer}
            return {key: Timing(turns[key] * rounds, turns=rounds) for key in configs_or_peers}

        results = compare._time_interleaved(
            SimpleNamespace(compare=timed), None, dict.fromkeys(["us", "default_us", "peer p"]), BENCHMARK
        )
        return [timing.turns for timing in results.values()]

    slowed = (100,) * 5 + (112,) * 4
    assert rounds_given(slowed) == [6, 2, 6]
    assert rounds_given((100,) * 8 + (150,), slowed) == [2, 2, 2]


def test_the_power_limit_is_noticed(cli):
    command = ["bench", small_transpose(), *SMALL, "--json"]
    assert [cli(*command, power_limit_us=limit).json["rows"][0]["turns"] for limit in (None, 50_000)] == [2, 6]
