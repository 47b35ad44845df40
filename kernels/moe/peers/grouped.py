"""These peers are grouped GEMMs, which need each expert's tokens copied together. vLLM's kernels do that."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from kernelctl.kernels.moe.peers.layer import ExpertPeer, Layer, Matrix, quantized_tokens, vllm_module


class _PlainPeer(ExpertPeer):
    def _check(self) -> None:
        super()._check()
        if self.w1_bias or self.w2_bias or self.activation != "silu":
            raise ValueError("this peer is for silu with no biases")


class TorchGroupedMm(_PlainPeer):
    """This is a call of `torch._grouped_mm` for each GEMM."""

    WEIGHT_TYPES = ("dense",)

    def _prepare(self, layer: Layer) -> Callable[[], Any]:
        import torch

        permuting = vllm_module("fused_moe.moe_permute_unpermute")
        scratch = permuting.MoEPermuteScratch(self.global_experts, self.experts, layer.x.device)

        def run() -> None:
            rows, _, offsets, places, _ = permuting.moe_permute(
                layer.x, None, layer.ids, self.global_experts, self.experts, layer.expert_map, scratch=scratch
            )
            ends = offsets[1:].int()
            activated = self._activated(torch._grouped_mm(rows, layer.w1.values.mT, ends))
            products = torch._grouped_mm(activated, layer.w2.values.mT, ends)
            permuting.moe_unpermute(layer.out, products, layer.weights, places, offsets)

        return run


@dataclass
class DeepGemm(_PlainPeer):
    """This is a call of DeepGEMM's contiguous grouped GEMM, in the steps of vLLM's `DeepGemmExperts`."""

    WEIGHT_TYPES = ("fp8",)

    pdl: bool = True

    def _prepare(self, layer: Layer) -> Callable[[], Any]:
        deep_gemm, permuting = import_module("deep_gemm"), vllm_module("fused_moe.deep_gemm_utils")
        activate = vllm_module("quantization.utils.fp8_utils").silu_mul_per_token_group_quant_fp8_colmajor
        aligned_to = import_module("vllm.utils.deep_gemm").mk_alignment_scope

        def multiply(rows: tuple[Any, Any], matrix: Matrix, ends: Any) -> Any:
            product = layer.x.new_empty(len(rows[0]), matrix.values.shape[1])
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
                rows, (matrix.values, matrix.scales), product, ends, disable_ue8m0_cast=True, use_psum_layout=True
            )
            return product

        def run() -> None:
            rows, scales, ends, places, alignment = permuting.deepgemm_moe_permute(
                *quantized_tokens(layer.x), layer.ids, self.experts, layer.expert_map, None, use_psum_layout=True
            )
            deep_gemm.set_pdl(self.pdl)
            with aligned_to(alignment):
                gate_up = multiply((rows, scales), layer.w1, ends)
                activated = activate(gate_up, use_ue8m0=False, expert_ends=ends, expert_alignment=alignment)
                products = multiply(activated, layer.w2, ends)
            permuting.deepgemm_unpermute_and_reduce(
                products, layer.ids, layer.weights, places, layer.expert_map, layer.out
            )

        return run
