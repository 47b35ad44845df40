"""This module maps the arguments of `ops.moe` to its kernel's."""

from typing import Any

import numpy as np

from kernelctl.errors import InputError
from kernelctl.kernels.moe.experts import Experts
from kernelctl.runtime.built_in_call import call_built_in


def moe(
    x: Any,
    experts: Experts,
    topk_ids: Any,
    topk_weights: Any,
    *,
    activation: str = "silu",
    expert_map: Any = None,
    weight_on_input: bool = False,
    out: Any = None,
    stream: Any = None,
    workspace: Any = None,
    sms: int | None = None,
) -> Any:
    """Return the sum over each token's chosen experts of `weight * W2 @ activation(W1 @ x)`, for `x` of shape [T, H].

    `topk_ids` and `topk_weights` are [T, k]. The int32 `expert_map` gives each id's index among `experts`. An id or an
    index that is out of range adds nothing. `activation` is silu, gelu, gelu_tanh, relu2 or swiglu_oai.
    `weight_on_input` applies the weight before the activation instead. `out` may be `x`, and is allocated if not given.
    """
    if not isinstance(experts, Experts):
        raise InputError(f"moe: experts must be an ops.Experts, such as Experts(w1, w2), not {type(experts).__name__}")
    if isinstance(experts.w1, np.ndarray):
        raise InputError("moe: the experts are not on a GPU; use experts.cuda()")
    arguments = {
        "x": x,
        "topk_ids": topk_ids,
        "topk_weights": topk_weights,
        "expert_map": expert_map,
        "w1_bias": experts.w1_bias,
        "w2_bias": experts.w2_bias,
        "out": out,
        "activation": activation,
        "gate_order": experts.gate_order,
        "mapped": int(expert_map is not None),
        "w1_biased": int(experts.w1_bias is not None),
        "w2_biased": int(experts.w2_bias is not None),
        "weight_on_input": 1 if weight_on_input else 0,
        **_weights(experts),
    }
    return call_built_in("moe", None, arguments, stream, workspace, sms)


def _weights(experts: Experts) -> dict[str, Any]:
    """Return the arguments that hold or describe the weights."""
    if (packing := experts.packing) is not None:
        if packing.version != 1:
            raise InputError(f"moe: the experts have packing version {packing.version}, and this release reads 1")
        return {
            "packed_w1": experts.w1,
            "packed_w2": experts.w2,
            "dtype": experts.dtype,
            "weight_type": packing.weight_type,
            "width": packing.width,
            "group": packing.group,
            "zeros": int(packing.zeros),
        }
    if experts.w1_scales is None and experts.w2_scales is None:
        return {"w1": experts.w1, "w2": experts.w2}
    rows = [getattr(each, "shape", ())[1:2] for each in (experts.w1, experts.w1_scales)]
    return {
        "fp8_w1": experts.w1,
        "fp8_w2": experts.w2,
        "w1_scales": experts.w1_scales,
        "w2_scales": experts.w2_scales,
        "weight_type": "fp8",
        "per_channel": int(tuple(rows[0]) == tuple(rows[1])),
    }
