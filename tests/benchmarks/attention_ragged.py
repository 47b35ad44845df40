"""This script measures what uneven lengths cost `ops.attention_decode`. It needs a GPU and torch.

One graph is captured for each cache type, and only the lengths on the device change between its timings.
"""

import itertools
import statistics
import time

import torch

from kernelctl import ops

BATCH, HEADS, KV_HEADS, HEAD_SIZE, PAGE, LONGEST, SETS = 64, 32, 8, 128, 64, 32768, 2
MIXES = {"even": [1016] * BATCH, "ragged": [LONGEST] + [512] * (BATCH - 1)}


def time_mixes(kv):
    """Return the microseconds per call for each mix of lengths, with a cache of type `kv`."""
    q = torch.randn(BATCH, HEADS, HEAD_SIZE, device="cuda", dtype=torch.bfloat16)
    out, lengths = torch.empty_like(q), torch.zeros(BATCH, device="cuda", dtype=torch.int32)
    table = torch.zeros(BATCH, LONGEST // PAGE, device="cuda", dtype=torch.int32)
    # A mix reads 133 MB of each set or more, so L2 is cold.
    pool = (SETS, 2, 2048, PAGE, KV_HEADS, HEAD_SIZE)
    caches = torch.randn(pool, device="cuda", dtype=torch.bfloat16).to(kv)

    def launch():
        for k, v in [*caches] * 4:
            ops.attention_decode(q, k, v, lengths, table, typical_length=MIXES["even"][0], out=out)

    launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        launch()
    times = {}
    for name, mix in MIXES.items():
        lengths.copy_(torch.tensor(mix))
        used = torch.arange(table.shape[1], device="cuda") * PAGE < lengths[:, None]
        table[used] = torch.randperm(pool[2], device="cuda", dtype=torch.int32)[: int(used.sum())]
        torch.cuda.synchronize()
        time.sleep(0.15)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        times[name] = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events[2:]))
    return {name: 1000 * milliseconds / (4 * SETS) for name, milliseconds in times.items()}


if __name__ == "__main__":
    assert sum(MIXES["even"]) == sum(MIXES["ragged"])
    for kv in (torch.bfloat16, torch.float8_e4m3fn):
        us = time_mixes(kv)
        print(f"{kv}: even {us['even']:.1f} µs, ragged {us['ragged']:.1f} µs, ratio {us['ragged'] / us['even']:.3f}")
