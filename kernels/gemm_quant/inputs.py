"""This module makes random packed weights for `tune` and `bench`."""

import numpy as np

from kernelctl.device.host_arrays import Array, encode
from kernelctl.kernels.gemm_quant.packing import PanelLayout
from kernelctl.kernels.gemm_quant.panels import PANEL_COLUMNS
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.expr.tree import cdiv

DISTINCT_PANELS = 61  # a larger weight is drawn from this many, since making each afresh would take seconds


def random_weight(
    rng: np.random.Generator,
    *,
    n: int,
    k: int,
    dtype: str,
    rows: int,
    rows8: int,
    rows6: int,
    rows5: int,
    rows4: int,
    rows3: int,
    rows2: int,
    group: int,
    zeros: int,
    permuted: int,
    weight_format: str = "integer",
) -> dict[str, Array]:
    """Return a packed weight, and its row order if it is permuted.

    Scales vary fourfold, and shrink with the width so that every width counts alike in the result.
    """
    layout = PanelLayout((rows8, rows6, rows5, rows4, rows3, rows2), group, bool(zeros))
    panels = cdiv(n, PANEL_COLUMNS)
    shape = (min(panels, DISTINCT_PANELS), layout.panel_bytes // 8)
    weight = rng.integers(1 << 64, size=shape, dtype=np.uint64).view(np.uint8)
    for bits, _, scales, points in layout.blocks(weight):
        if weight_format == "mxfp4":
            exponents = scales.view(np.uint8)
            exponents[...] = 123 + exponents % 3
            continue
        scales[...] = encode(rng.uniform(0.5, 2, scales.shape) / (1 << bits), DTYPES[dtype]).view("<u2")
        points &= (1 << bits) - 1
    if panels > len(weight):
        weight = weight[rng.integers(len(weight), size=panels)]
    if not permuted:
        return {"weight": weight}
    order = rng.permutation(rows)
    return {"weight": weight, "order": np.where(order < k, order, -1)}
