"""This peer is vLLM's Triton `fused_moe_kernel`, in the steps of its `TritonExperts`, and tuned for each problem."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from kernelctl.kernels.moe.peers.layer import FP8_BLOCK, ExpertPeer, Layer, Matrix, quantized_tokens, vllm_module
from kernelctl.kernels.moe.peers.triton_tuning import Config, Shape, tuned_configs


class Triton(ExpertPeer):
    """This is a call that aligns the slots, and runs the first GEMM, the activation, the second GEMM and the sum."""

    WEIGHT_TYPES = ("dense", "fp8")

    def _check(self) -> None:
        super()._check()
        if self.weight_type == "fp8" and self.activation != "silu":
            raise ValueError("in FP8, this peer is for silu")

    def _prepare(self, layer: Layer) -> Callable[[], Any]:
        run = partial(self._run, layer)
        return partial(run, *self._once("configs", partial(tuned_configs, self._shape(), run)))

    def _shape(self) -> Shape:
        sizes = self.m, self.experts, self.global_experts, self.top_k, self.hidden, self.width
        return Shape(*sizes, is_fp8=self.weight_type == "fp8")

    def _run(self, layer: Layer, up_config: Config, down_config: Config) -> None:
        import torch

        ops, fused_moe = import_module("vllm._custom_ops"), vllm_module("fused_moe.fused_moe")
        is_fp8, is_mapped = self.weight_type == "fp8", layer.expert_map is not None
        tokens = quantized_tokens(layer.x) if is_fp8 else (layer.x, None)
        blocks = fused_moe._prepare_expert_assignment(
            layer.ids, up_config, self.m, self.top_k, self.global_experts, layer.expert_map,
            ignore_invalid_experts=is_mapped,
        )  # fmt: skip

        def multiply(rows: tuple[Any, Any], matrix: Matrix, weights: Any, top_k: int, config: Config) -> Any:
            product = layer.x.new_empty(self.m, self.top_k, matrix.values.shape[1])
            fused_moe.invoke_fused_moe_triton_kernel(
                rows[0], matrix.values, product, rows[1], matrix.scales, weights, *blocks, weights is not None, top_k,
                config, compute_type=fused_moe.tl.bfloat16, use_fp8_w8a8=is_fp8, use_int8_w8a8=False,
                use_int8_w8a16=False, use_int4_w4a16=False, per_channel_quant=False,
                block_shape=[FP8_BLOCK] * 2 if is_fp8 else None, B_bias=matrix.bias,
            )  # fmt: skip
            return product

        gate_up = multiply(tokens, layer.w1, None, self.top_k, up_config).flatten(0, 1)
        if is_fp8:
            activated = ops.silu_and_mul_per_block_quant(gate_up, FP8_BLOCK, torch.float8_e4m3fn)
        else:
            activated = self._activated(gate_up), None
        products = multiply(activated, layer.w2, layer.weights, 1, down_config)
        ops.moe_sum(products, layer.out, layer.ids if is_mapped else None, layer.expert_map)
