"""This peer is Marlin's expert layer, as vLLM's `fused_marlin_moe` runs it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from kernelctl.kernels.gemm_quant.peers import GROUP
from kernelctl.kernels.moe.peers.layer import MX_GROUP, ExpertPeer, Layer, Matrix, vllm_module
from kernelctl.spec.expr.tree import round_up


class Marlin(ExpertPeer):
    """This is a call on repacked weights. MXFP4 is padded as vLLM pads it, and padding the tokens is not timed."""

    WEIGHT_TYPES = ("int4", "mxfp4")

    def _check(self) -> None:
        super()._check()
        if self.width % 128 and self.gate_order != "interleaved":
            raise ValueError("this peer pads only an interleaved W1")

    def _prepare(self, layer: Layer) -> Callable[[], Any]:
        import torch

        ops, types = import_module("vllm._custom_ops"), import_module("vllm.scalar_type").scalar_types
        is_int4 = self.weight_type == "int4"
        hidden = self.hidden if is_int4 else round_up(self.hidden, 256)
        w1, w2 = self._once(
            ("marlin", layer.w1.address),
            lambda: (_int4(layer.w1), _int4(layer.w2)) if is_int4 else self._mxfp4(layer, hidden),
        )

        def add_slots(products: Any, out: Any, ids: Any, expert_map: Any) -> None:
            if hidden == self.hidden:
                ops.moe_sum(products, out, None if expert_map is None else ids, expert_map)
            else:
                torch.sum(products[..., : self.hidden], 1, out=out)

        if hidden != self.hidden and layer.expert_map is not None:
            raise ValueError("this peer pads the hidden size only with no expert_map")
        return partial(
            vllm_module("fused_moe.experts.marlin_moe").fused_marlin_moe,
            layer.x if hidden == self.hidden else _padded(layer.x, self.m, hidden),
            *(w1.values, w2.values, w1.bias, w2.bias, w1.scales, w2.scales, layer.weights, layer.ids),
            quant_type_id=(types.uint4b8 if is_int4 else types.float4_e2m1f).id,
            global_num_experts=self.global_experts,
            activation=self.vllm_activation,
            moe_sum=add_slots,
            expert_map=layer.expert_map,
            workspace=vllm_module("quantization.utils.marlin_utils").get_marlin_workspace(layer.x.device),
            output=layer.out,
        )

    def _mxfp4(self, layer: Layer, hidden: int) -> tuple[Matrix, Matrix]:
        import torch

        width = round_up(self.width, 128)
        w1, w2 = (
            Matrix(
                _padded(matrix.values, self.experts, n, k // 8).view(torch.uint8),
                _padded(matrix.scales, self.experts, n, k // MX_GROUP),
                None if matrix.bias is None else _padded(matrix.bias, self.experts, n),
            )
            for matrix, n, k in ((layer.w1, 2 * width, hidden), (layer.w2, hidden, width))
        )
        repack = vllm_module("quantization.utils.marlin_utils_fp4").prepare_moe_mxfp4_layer_for_marlin
        parts = repack(
            SimpleNamespace(params_dtype=layer.x.dtype), w1.values, w2.values, w1.scales, w2.scales, w1.bias, w2.bias
        )
        return Matrix(*parts[::2]), Matrix(*parts[1::2])


def _int4(matrix: Matrix) -> Matrix:
    utils, ops = vllm_module("quantization.utils.marlin_utils"), import_module("vllm._custom_ops")
    n, k = matrix.values.shape[1], 8 * matrix.values.shape[2]
    return Matrix(
        ops.gptq_marlin_moe_repack(matrix.values.mT.contiguous(), k, n, 4),
        utils.marlin_moe_permute_scales(matrix.scales.mT.contiguous(), k, n, GROUP),
        None if matrix.bias is None else utils.marlin_permute_bias(matrix.bias),
    )


def _padded(tensor: Any, *shape: int) -> Any:
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded
