"""These tests race real streams, threads and graphs. Each needs a GPU and torch."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROW_SUMS, TRANSPOSE
from support.quantized import LAYER, gptq, write
from support.views import SCALE

import kernelctl
from kernelctl import ops
from kernelctl.device.driver import api, call
from kernelctl.device.streams import PER_THREAD_STREAM, synchronize
from kernelctl.runtime import stream_resources
from kernelctl.runtime.prepared_call import PreparedCall

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:ExternalStream")]
DELAY = 200_000_000  # cycles for which a stream is held up


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("kind", ["side", "default", "per thread"])
def test_an_output_for_another_stream_does_not_take_a_block_that_the_current_one_is_reading(torch, library, kind):
    xp, transpose = pytest.importorskip(library), kernelctl.load(TRANSPOSE)
    current, side = torch.cuda.Stream(), torch.cuda.Stream()
    stream = {"side": side, "default": torch.cuda.default_stream(), "per thread": PER_THREAD_STREAM}[kind]
    options = {"dtype": xp.float32} | ({"device": "cuda"} if xp is torch else {})
    with torch.cuda.stream(current), current if xp is torch else xp.cuda.Stream.from_external(current):
        x, saved, ones = (xp.full((512, 512), value, **options) for value in (7, 0, 1))
        warm = transpose(x=x, stream=stream)
        saved += ones
        torch.cuda.synchronize()
        torch.cuda._sleep(DELAY)
        saved += ones
        address = ones.__cuda_array_interface__["data"][0]
        del ones
        y = transpose(x=x, stream=stream)
        torch.cuda.synchronize()
        assert y.__cuda_array_interface__["data"][0] != address
        assert (saved == 2).all()
        assert (y == 7).all()
        assert type(y) is type(warm) is type(x)


@pytest.mark.parametrize("kind", ["one stream", "two streams", "per thread"])
def test_threads_keep_their_own_constants_and_workspaces(torch, kind):
    row_sums, x = kernelctl.load(ROW_SUMS), torch.ones(4096, 1024, device="cuda")
    sums, weights = torch.zeros(2, 200, 4096, device="cuda"), [torch.full_like(x[0], each) for each in (1, 2)]
    streams = {"one stream": [0, 0], "two streams": [torch.cuda.Stream(), torch.cuda.Stream()], "per thread": [2, 2]}
    row_sums(x=x, weights=x[0])
    torch.cuda.synchronize()
    both = threading.Barrier(2)

    def work(index):
        both.wait()
        for out in sums[index]:
            row_sums(x=x, weights=weights[index], sums=out, stream=streams[kind][index])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))
    torch.cuda.synchronize()
    assert [each.unique().tolist() for each in sums] == [[1024], [2048]]


def test_graphs_that_replay_at_once_keep_their_own_constants(torch):
    scale, x = kernelctl.load(SCALE), torch.ones(1 << 20, device="cuda")
    ys, factors = torch.zeros(2, 50, len(x), device="cuda"), torch.tensor([[1.0], [2.0]], device="cuda")
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, outs, c in zip(graphs, ys, factors, strict=True):
        with torch.cuda.graph(graph):
            for y in outs:
                scale(x=x, c=c, y=y)
    for graph in graphs * 3:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    assert [each.unique().tolist() for each in ys] == [[1], [2]]


def test_destroyed_graphs_give_their_workspaces_back_and_a_live_one_keeps_its_own(torch):
    row_sums, x = kernelctl.load(ROW_SUMS), torch.ones(100, 64, device="cuda")

    def capture():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, row_sums(x=x, weights=x[0])

    graph, sums = capture()
    before = len(stream_resources._resources)
    for _ in range(16):
        capture()[0].replay()
    assert len(stream_resources._resources) <= before + 3  # the driver reports a graph's end a little later
    graph.replay()
    assert (sums == 64).all()


def test_a_weight_can_be_freed_during_a_capture_by_any_thread(torch):
    host = ops.read_quantized(write(*gptq(np.random.default_rng(0))[:2]), LAYER)
    weights, x, graph = [host.cuda(), host.cuda()], torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    addresses = [each.data._address for each in weights]
    x += 1
    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as other:
        x += 1
        weights.pop()
        other.submit(weights.clear).result()
        x += 1
    assert [api().cuMemGetAddressRange(address)[0].name for address in addresses] == ["CUDA_ERROR_NOT_FOUND"] * 2
    graph.replay()
    assert (x == 3).all()


@pytest.mark.parametrize("is_current", [False, True])
def test_a_green_context_runs_no_more_blocks_than_it_has_sms(torch, monkeypatch, is_current):
    b = torch.randint(-1, 2, (4096, 128), device="cuda").bfloat16()
    deep = torch.randint(-1, 2, (256, 4096), device="cuda").bfloat16() * (torch.arange(4096, device="cuda") % 32 == 0)
    cases = [(b, b), (deep[:16], deep), (deep, deep)]
    outs = [torch.zeros_like(ops.gemm(*case)) for case in cases]
    torch.cuda.synchronize()
    whole = call("cuDeviceGetDevResource", 0, api().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    share = call("cuDevSmResourceSplitByCount", 1, whole, 0, 16)[0][:1]
    green = call("cuGreenCtxCreate", call("cuDevResourceGenerateDesc", share, 1), 0, 1)
    stream = 0 if is_current else int(call("cuGreenCtxStreamCreate", green, 1, 0))
    plans, launch = [], PreparedCall.launch
    monkeypatch.setattr(PreparedCall, "launch", lambda *args: (plans.append(args[0].executable.plan), launch(*args)))
    call("cuCtxPushCurrent", call("cuCtxFromGreenCtx", green) if is_current else call("cuCtxGetCurrent"))
    try:
        for case, out in zip(cases, outs, strict=True):
            ops.gemm(*case, out=out, stream=stream)
        synchronize(stream)
    finally:
        call("cuCtxPopCurrent")
    assert 8 <= np.prod(plans[0].steps[0].grid) <= share[0].sm.smCount
    assert all(torch.equal(out, x @ y.T) for out, (x, y) in zip(outs, cases, strict=True))


def test_calls_and_captures_leave_the_signals_alone_and_the_process_ends_cleanly_with_a_graph_alive():
    program = f"""
import torch, kernelctl
def signals():
    return [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
x, graph = torch.ones(8, 64, device="cuda"), torch.cuda.CUDAGraph()
before, row_sums = signals(), kernelctl.load({str(ROW_SUMS)!r})
with torch.cuda.graph(graph):
    row_sums(x=x, weights=x[0])
graph.replay()
assert signals() == before, (before, signals())
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
