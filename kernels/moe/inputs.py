"""This module makes an expert layer's routings, scales and packed weights for `tune` and `bench`."""

from typing import Any

import numpy as np

from kernelctl.device.host_arrays import Array
from kernelctl.kernels.gemm_quant.inputs import DISTINCT_PANELS, random_weight
from kernelctl.kernels.gemm_quant.packing import WIDTHS, PanelLayout
from kernelctl.kernels.gemm_quant.panels import BLOCK_ROWS, PANEL_COLUMNS
from kernelctl.spec.expr.tree import cdiv, round_up

SPREAD = 0.5  # the deviation of the logarithm of an expert's popularity


def routing(
    rng: np.random.Generator, m: int, top_k: int, experts: int, global_experts: int, mapped: int, draw: int
) -> dict[str, Array]:
    """Return ids and weights as a router with uneven preferences gives them, and the map if there is one.

    It takes `draw` so that each launch of a timing has its own routing, and so reads other experts.
    """
    copies = cdiv(top_k, global_experts)  # a token repeats an expert only if there are too few
    logits = rng.standard_exponential((m, copies * global_experts), np.float32)
    logits /= np.tile(rng.lognormal(0, SPREAD, global_experts), copies)
    ids = np.argpartition(logits, top_k - 1, axis=1)[:, :top_k] % global_experts
    _spread_over(ids.reshape(-1), min(experts, global_experts), active_experts(m * top_k, experts, global_experts), rng)
    weights = rng.lognormal(0, 0.5, ids.shape)
    inputs = {"topk_ids": ids, "topk_weights": weights / weights.sum(axis=1, keepdims=True)}
    if mapped:
        own = np.arange(global_experts)
        inputs["expert_map"] = np.where(own < experts, experts - 1 - own, -1)
    return inputs


def active_experts(slots: int, experts: int, global_experts: int) -> int:
    """Return about how many of a GPU's experts get a token. The manifest's `work` counts their weights."""
    local = cdiv(slots * experts, global_experts)
    odds = local * (local + 2 * experts)  # odds / (odds + 2 * experts**2) is close to 1 - exp(-local / experts)
    return min(cdiv(experts * odds, odds + 2 * experts**2), slots)


def _spread_over(ids: Array, experts: int, least: int, rng: np.random.Generator) -> None:
    """Give a few slots to idle experts, until at least that many of the first `experts` have one."""
    used, firsts = np.unique(ids, return_index=True)
    idle = np.setdiff1d(np.arange(experts), used)
    if (missing := min(least - (experts - len(idle)), len(idle))) > 0:
        spare = np.setdiff1d(np.arange(len(ids)), firsts[used < experts])
        ids[rng.choice(spare, missing, replace=False)] = rng.choice(idle, missing, replace=False)


def w1_scales(shape: tuple[int, ...], rng: np.random.Generator, hidden: int) -> Any:
    """Return FP8 scales that vary 16-fold, and make the first GEMM's outputs about 1 in size."""
    return 2 ** rng.uniform(-2.5, 1.5, shape) / (64 * hidden**0.5)


def w2_scales(shape: tuple[int, ...], rng: np.random.Generator, width: int) -> Any:
    return w1_scales(shape, rng, width)


def packed_w1(
    shape: tuple[int, ...], rng: np.random.Generator, weight_type: str, dtype: str, group: int, zeros: int, hidden: int
) -> Array:
    """Return packed weights that make a GEMM's outputs about 1 in size."""
    rows, bits, is_mxfp4 = round_up(hidden, BLOCK_ROWS), 8 if weight_type == "int8" else 4, weight_type == "mxfp4"
    panels = random_weight(
        rng,
        n=DISTINCT_PANELS * PANEL_COLUMNS,
        k=rows,
        dtype=dtype,
        rows=rows,
        **{f"rows{each}": rows * (each == bits) for each in WIDTHS},
        group=64 if is_mxfp4 else group,
        zeros=zeros,
        permuted=0,
        weight_format="mxfp4" if is_mxfp4 else "integer",
    )["weight"]
    halvings = max(round(np.log2(hidden) / 2) - 1, 0)
    layout = PanelLayout([rows * (each == bits) for each in WIDTHS], 64 if is_mxfp4 else group, bool(zeros))
    for _, _, scales, _ in layout.blocks(panels):
        scales -= min(halvings, 5 if dtype == "f16" else 9) * (0x0101 if is_mxfp4 else 128 if dtype == "bf16" else 1024)
    return panels[rng.integers(DISTINCT_PANELS, size=shape[:2])]


def packed_w2(
    shape: tuple[int, ...], rng: np.random.Generator, weight_type: str, dtype: str, group: int, zeros: int, width: int
) -> Array:
    return packed_w1(shape, rng, weight_type, dtype, group, zeros, width)
