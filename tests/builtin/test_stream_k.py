"""These tests cover stream-K: where its tiles are cut, and on a GPU, how their pieces add up."""

import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import H100, entry, to_device, to_host, write_table
from support.cpp import compile_cpp
from support.gpu_checks import case_here, check_config

import kernelctl
from kernelctl.files import KERNELS
from kernelctl.spec.expr.tree import cdiv
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text
from kernelctl.spec.plan import make_plan
from kernelctl.spec.problem import Case

GEMM, FP8, W8A8, GEMM_QUANT = (load_manifest(name) for name in ("gemm", "gemm_fp8", "gemm_w8a8", "gemm_quant"))
VARIANT = "wgmma_stream_k"
# For each plan that it reads, this prints every piece: its worker, tile, steps, order and slot, and its tile's pieces.
WALK = r"""
#include <cstdio>
#include "stream_k.cuh"
int main() {
    kc::StreamK p{};
    for (unsigned workers; scanf("%u %u %u %u %u %u %u %u", &workers, &p.whole_tiles, &p.cut_tiles, &p.parts,
                                 &p.first_steps, &p.part_steps, &p.tail_steps, &p.helper_steps) == 8; puts("")) {
        for (unsigned worker = 0; worker < workers; ++worker)
            for (kc::PieceIterator pieces; !pieces.is_over(p, worker);) {
                const kc::Piece each = pieces.take(p, worker);
                printf("%u %u %d %d %u %u %u ", worker, each.tile, each.steps.begin, each.steps.end, each.order,
                       p.slot(each.tile, each.order), p.pieces(each.tile));
            }
    }
}
"""
HOST_SCHEDULER = """
#include <algorithm>
#define KC_DEVICE
struct float4;
namespace kc { using u32 = unsigned; using std::min; struct Span { int begin, end; }; }
"""


def walked(sizes):
    """Yield the plan of a GEMM of each size and cap on SMs, with its pieces as stream_k.cuh itself walks them."""
    Path("scheduler.cuh").write_text(HOST_SCHEDULER)
    shutil.copy(KERNELS / "include" / "stream_k.cuh", ".")
    Path("walk.cpp").write_text(WALK)
    compile_cpp("walk.cpp", "-o", "walk")
    plans, lines = [], []
    for problem, sms in sizes:
        chosen = entry(GEMM, problem, VARIANT, CLUSTER_M=1)
        plans.append(make_plan(Case.nominal(GEMM, chosen.problem, H100.capped(sms)), chosen.candidate))
        [step] = plans[-1].steps
        cuts = step.args[-2].fields[-1].fields[:7]
        lines.append(" ".join(map(str, [step.grid[0], *(each.value for each in cuts)])))
    printed = subprocess.run(["./walk"], input="\n".join(lines), text=True, capture_output=True, check=True).stdout
    for plan, line in zip(plans, printed.splitlines(), strict=True):
        yield plan, np.array(line.split(), int).reshape(-1, 7)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_pieces_cover_each_cut_tile_once_in_order_and_have_slots_of_their_own():
    rng = random.Random(0)
    sizes = [
        ({"m": 128 * rng.randint(1, 400), "n": 256, "k": 8 * int(2 ** rng.uniform(0, 13))}, rng.choice([1, 7, 50, 132]))
        for _ in range(1500)
    ]
    sizes.append(({"m": 128 * 67, "n": 256, "k": 2**30}, 132))
    most_pieces = 0
    for (problem, sms), (plan, pieces) in zip(sizes, walked(sizes), strict=True):
        _, tiles, begins, ends, orders, slots, counts = pieces[np.lexsort((pieces[:, 4], pieces[:, 1]))].T
        assert set(tiles) == set(range(problem["m"] // 128 % sms))
        is_first, is_last = orders == 0, orders == counts - 1
        assert np.array_equal(orders, np.arange(len(tiles)) - np.searchsorted(tiles, tiles))
        assert np.array_equal(counts, np.bincount(tiles)[tiles])
        assert np.array_equal(begins, np.where(is_first, 0, np.roll(ends, 1)))
        assert all(ends[is_last] == cdiv(problem["k"], 64))
        assert all(begins < ends)
        assert len(set(slots)) == len(slots)
        if len(slots):
            assert (max(slots) + 1) * 4 * 128 * 256 <= plan.workspace_bytes
        most_pieces = max([most_pieces, *counts])
    assert most_pieces >= 8


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_no_worker_has_much_more_than_an_even_share_of_a_long_k():
    sizes = [({"m": 128 * tiles, "n": 256, "k": 16384}, 132) for tiles in range(22, 132)]
    for (problem, _), (_, pieces) in zip(sizes, walked(sizes), strict=True):
        steps = np.bincount(pieces[:, 0], pieces[:, 3] - pieces[:, 2])
        assert steps.max() <= problem["m"] // 128 * 256 / 132 + 9


# With 20 to 40 tiles, these caps give whole waves alone, and one to several parts, each with and without a tail.
CAPS = [None, 6, 8, 14, 22, 28, 36]
PACKING = {"rows": 4224, "rows8": 640, "rows3": 1280, "group": 64, "zeros": 1, "biased": 1}


@pytest.mark.gpu
@pytest.mark.parametrize(("base", "text", "config", "values"), [
    (GEMM, None, {}, {}),
    (GEMM, None, {"TILE_M": 256, "TILE_N": 128, "CLUSTER_M": 1, "CLUSTER_N": 2}, {"batch": 2, "layout": "tn"}),
    (GEMM, None, {"TILE_N": 192, "CLUSTER_M": 1}, {"dtype": "tf32"}),
    (GEMM, "silu_mul_add", {"TILE_N": 128}, {}),
    (GEMM, "bias_gelu", {}, {}),
    (FP8, None, {}, {}),
    (FP8, "silu_mul_add", {"TILE_N": 192, "CLUSTER_M": 1}, {}),
    (W8A8, None, {}, {"q_dtype": "i8", "zero_points": 1, "biased": 1}),
    (W8A8, None, {"TILE_N": 128}, {"q_dtype": "e4m3"}),
    (GEMM_QUANT, None, {}, PACKING),
    (GEMM_QUANT, "silu_mul_add", {"TILE_N": 256, "TILE_M": 96, "SLABS": 2}, {}),
], ids=lambda value: getattr(value, "name", str(value)))  # fmt: skip
def test_every_kind_of_cut_adds_up(base, text, config, values):
    problems = [{"m": 648, "n": 1192, "k": k} | values for k in ([4112] if "rows" in values else [144, 4112])]
    check_config(for_text(base, text) if text else base, config | {"variant": VARIANT}, problems, CAPS)


@pytest.mark.gpu
@pytest.mark.parametrize(("text", "config", "values"), [
    (None, {}, PACKING),
    (None, {"TILE_M": 96, "TILE_N": 256, "SLABS": 2}, {"dtype": "f16", "permuted": 1}),
    ("silu_mul_add", {"TILE_M": 192, "TILE_N": 128}, {}),
])  # fmt: skip
def test_staged_stores_write_whole_and_cut_tiles_and_nothing_past_the_edges(text, config, values):
    problems = [{"m": 649, "n": 1192, "k": k} | values for k in ([4112] if "rows" in values else [128, 4112])]
    manifest = for_text(GEMM_QUANT, text) if text else GEMM_QUANT
    check_config(manifest, config | {"variant": "wgmma_staged"}, problems, CAPS)


@pytest.mark.gpu
def test_the_bits_are_the_same_whichever_piece_arrives_last():
    """Calls on two streams hold up each other's blocks, which changes the order of arrival."""
    torch = pytest.importorskip("torch")
    problem = {"m": 1024, "n": 1280, "k": 8192}
    write_table(GEMM, [entry(GEMM, problem, VARIANT, case_here(GEMM, problem, VARIANT).gpu)])
    gemm = kernelctl.load("gemm", tables=Path("tables"))
    assert gemm.explain(**problem)["variant"] == VARIANT
    rng = np.random.default_rng(0)
    a, b = (to_device(rng.normal(size=(problem[rows], 8192)), "bf16") for rows in "mn")
    first, streams = to_host(gemm(a=a, b=b)), [torch.cuda.Stream() for _ in range(2)]
    results = [gemm(a=a, b=b, stream=stream) for _ in range(20) for stream in streams]
    torch.cuda.synchronize()
    assert all(np.array_equal(to_host(result), first) for result in results)
