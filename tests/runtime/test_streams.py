"""Streams, threads and graphs share nothing that a call writes. test_streams_on_gpu.py races them for real."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROW_SUMS, TRANSPOSE, to_device, to_host
from support.views import SCALE, Interface

import kernelctl
from kernelctl import ops
from kernelctl.device.context import context_for
from kernelctl.device.streams import LEGACY_STREAM, PER_THREAD_STREAM, Graph, new_stream


def sums_operands():
    return {"x": to_device(np.ones((3, 4))), "weights": to_device([1, 1, 1, 2]), "sums": to_device(np.zeros(3))}


def workspace_of(launch):
    return int.from_bytes(launch.args[-2], "little")


def test_another_thread_cannot_come_between_a_constants_copy_and_its_launch(fake, monkeypatch):
    scale, x, ys = kernelctl.load(SCALE), to_device([1]), [to_device([0]), to_device([0])]
    intruder = threading.Thread(target=lambda: scale(x=x, c=to_device([3]), y=ys[1]))
    copy = fake.cuMemcpyDtoDAsync

    def copy_and_give_way(*args):
        copy(*args)
        if intruder.ident is None:
            intruder.start()
            intruder.join(0.3)  # it would finish now, if it were let in

    monkeypatch.setattr(fake, "cuMemcpyDtoDAsync", copy_and_give_way)
    scale(x=x, c=to_device([2]), y=ys[0])
    intruder.join()
    assert [to_host(y)[0] for y in ys] == [2, 3]


def test_each_stream_and_graph_has_its_own_constants_and_a_destroyed_graphs_are_used_again(fake):
    operands, modules = {"x": to_device([1]), "c": to_device([2]), "y": to_device([0])}, []

    def call(stream):
        kernelctl.load(SCALE)(**operands, stream=stream)  # separate objects still share the loaded cubin
        modules.append(id(fake.launches[-1].module))

    with context_for().entered():
        for stream in (5, 5, 6):
            call(stream)
        first = Graph(5, lambda: call(5))
        Graph(5, lambda: call(5))
        assert modules[0] == modules[1]
        assert len(set(modules)) == 4
        first.destroy()
        Graph(5, lambda: call(5))
    assert modules[-1] == modules[3]


def test_each_threads_default_stream_has_its_own_workspace_and_is_drained_when_the_thread_ends(fake):
    row_sums, operands, both = kernelctl.load(ROW_SUMS), sums_operands(), threading.Barrier(2)

    def work(_):
        row_sums(**operands, stream=PER_THREAD_STREAM)
        both.wait()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))
    assert len({workspace_of(launch) for launch in fake.launches if "finish" in launch.name}) == 2
    assert fake.calls.count("cuStreamSynchronize") == 2


@pytest.mark.parametrize("stream", [None, 0])
def test_the_null_stream_is_named_as_the_legacy_one_which_no_setting_makes_per_thread(fake, stream):
    kernelctl.load(TRANSPOSE)(x=Interface(to_device(np.ones((3, 4))), stream=None), stream=stream)
    assert fake.launches[-1].stream == LEGACY_STREAM


def test_a_tensor_from_another_stream_is_waited_for_and_that_stream_then_waits_for_the_call(fake):
    x, y = Interface(to_device(np.ones((3, 4))), stream=7), Interface(to_device(np.ones((4, 3))), stream=9)
    kernelctl.load(TRANSPOSE)(x=x, y=y)
    assert (fake.launches[-1].stream, fake.waits) == (7, [(7, 9), (9, 7)])


def test_a_graphs_workspace_is_freed_after_the_graph_and_not_before(fake):
    row_sums, operands = kernelctl.load(ROW_SUMS), sums_operands()
    with context_for().entered():
        Graph(5, lambda: row_sums(**operands, stream=5))
        kept, before = workspace_of(fake.launches[-1]), len(fake.allocations)
        for _ in range(8):
            Graph(5, lambda: row_sums(**operands, stream=5)).destroy()
    assert kept in fake.allocations
    assert len(fake.allocations) == before + 1  # the last one goes with the next capture


def test_an_array_can_be_freed_during_a_capture(any_driver):
    scale, x, c, y, doomed = (
        kernelctl.load(SCALE),
        to_device([1, 2]),
        to_device([2]),
        to_device([0, 0]),
        [to_device([0])],
    )

    def work():
        doomed.clear()
        scale(x=scale(x=x, c=c, stream=stream), c=c, y=y, stream=stream)

    with context_for().entered():
        stream = new_stream()
        graph = Graph(stream, work)
        gc.collect()  # the graph must keep its temporary
        graph.launch(stream)
    assert to_host(y).tolist() == [4, 8]


def test_an_array_that_is_dropped_during_a_capture_is_really_freed(fake):
    doomed = [to_device([0])]
    address = doomed[0]._address
    with context_for().entered():
        Graph(5, doomed.clear)
    assert address not in fake.allocations


def test_a_call_that_is_interrupted_between_its_launches_does_not_spoil_the_next(fake, monkeypatch):
    row_sums, operands, launch = kernelctl.load(ROW_SUMS), sums_operands(), fake.cuLaunchKernelEx

    def launch_once(*args):
        if fake.launches:
            raise KeyboardInterrupt
        launch(*args)

    with monkeypatch.context() as patch:
        patch.setattr(fake, "cuLaunchKernelEx", launch_once)
        with pytest.raises(KeyboardInterrupt):
            row_sums(**operands)
    assert to_host(row_sums(**operands)).tolist() == [5, 5, 5]


def test_a_green_contexts_stream_gets_a_grid_for_its_share_of_the_sms(fake):
    a, d, grids = to_device(np.ones((2048, 8)), "bf16"), to_device(np.ones((2048, 2048)), "bf16"), []
    for share, sms in ((None, None), (16, None), (16, 8), (16, 100), (32, None), (None, None)):
        fake.green_streams = {7: share} if share else {}  # the driver may give a destroyed stream's handle to another
        ops.gemm(a, a, out=d, stream=7, sms=sms)
        grids.append(int(np.prod(fake.launches[-1].grid)))
    assert all(cap / 2 < grid <= cap for grid, cap in zip(grids[1:5], (16, 8, 16, 32), strict=True))
    assert grids[0] == grids[5] > 32


def test_explain_keeps_to_the_current_green_context(fake):
    gemm, problem = kernelctl.load("gemm"), {"m": 16, "n": 4096, "k": 4096}
    capped, whole = gemm.explain(**problem, sms=16), gemm.explain(**problem)
    fake.green_streams = {LEGACY_STREAM: 16}
    green = gemm.explain(**problem)
    assert [green[key] for key in ("config", "source")] == [capped[key] for key in ("config", "source")]
    assert green["config"] != whole["config"]
