"""These peers are Humming's two GEMMs for experts, in the steps that vLLM runs them in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

from kernelctl.kernels.gemm_quant.peers import GROUP
from kernelctl.kernels.moe.peers.layer import FP8_BLOCK, MX_GROUP, ExpertPeer, Layer, Matrix, vllm_module
from kernelctl.spec.expr.tree import cdiv

_FORMATS: dict[str, dict[str, Any]] = {
    "fp8": {"dtype": "float8e4m3", "group_size": FP8_BLOCK, "group_size_n": FP8_BLOCK},
    "int4": {"dtype": "uint4", "group_size": GROUP},
    "mxfp4": {"dtype": "float4e2m1", "group_size": MX_GROUP, "scale_dtype": "float8e8m0"},
}
GROUPED_FROM_ROWS = 64  # of an expert; with fewer, and no expert_map, a copy of the tokens cannot pay


def _repacked(matrix: Matrix, weight_type: str) -> Any:
    """Return W1 or W2 as a `HummingLayer`, padded as vLLM pads it."""
    import torch

    is_fp8, (experts, n, stored) = weight_type == "fp8", matrix.values.shape
    x_format = {"dtype": "float8e4m3", "group_size": FP8_BLOCK} if is_fp8 else None
    with matrix.values.device:
        layer = import_module("humming.layer").HummingLayer(
            n, stored if is_fp8 else 8 * stored, dict(_FORMATS[weight_type]), x_format, pad_n_to_multiple=256,
            pad_k_to_multiple=128, num_experts=experts, has_bias=matrix.bias is not None, torch_dtype=torch.bfloat16,
        )  # fmt: skip
    scales = matrix.scales.view(torch.float8_e8m0fnu) if weight_type == "mxfp4" else matrix.scales
    bias = {} if matrix.bias is None else {"bias": matrix.bias}
    layer.load_from_tensors({"weight": matrix.values.view(torch.int32), "weight_scale": scales, **bias})
    layer.transform()
    return layer


class _Gemm:
    """This is a `HummingLayer`, with the config that its table has for this many rows."""

    def __init__(self, layer: Any, gemm_type: str, rows: int, pdl: bool) -> None:
        self._layer = layer
        # Given the whole table, it would compile every config in it.
        table = import_module("humming.tune").get_heuristics_config(self._layer.humming_config, gemm_type=gemm_type)
        [config] = [config | {"use_pdl": pdl} for above, up_to, config in table if above < rows <= up_to]
        self.block_rows = config["block_shape"][0]
        self._options = {"compute_config": {"gemm_type": gemm_type}, "tuning_config": config, "valid_shape_m": rows}

    def process(self, x: Any, **options: Any) -> tuple[Any, Any]:
        """Return the GEMM's input and any scales, after one kernel that activates, scatters and quantises as needed."""
        rows, scales, _ = import_module("humming.forward").may_process_input(self._layer.humming_config, x, **options)
        return rows, scales

    def __call__(self, rows: tuple[Any, Any], **grouping: Any) -> Any:
        return self._layer(rows[0], input_scale=rows[1], **self._options, **grouping)


@dataclass
class HummingIndexed(ExpertPeer):
    """This is a call whose GEMMs gather their rows. vLLM chooses it unless the experts are split among GPUs."""

    WEIGHT_TYPES = ("fp8", "int4", "mxfp4")
    GEMM_TYPE: ClassVar[str] = "indexed"

    pdl: bool = True

    def _prepare(self, layer: Layer) -> Callable[[], Any]:
        import torch

        up, down, activation = self._parts(layer)
        align = partial(
            vllm_module("fused_moe.moe_align_block_size").moe_align_block_size,
            layer.ids, num_experts=self.global_experts, expert_map=layer.expert_map, ignore_invalid_experts=True,
        )  # fmt: skip
        add_slots = vllm_module("fused_moe.moe_fused_mul_sum").moe_fused_mul_sum
        sms = torch.cuda.get_device_properties(layer.x.device).multi_processor_count
        skips_absent = layer.expert_map is not None and self.slots > 2 * sms
        names = ("sorted_ids", "expert_ids", "num_tokens_padded")

        def run() -> None:
            blocks = align(up.block_rows, return_scatter_idx=skips_absent)
            down_blocks = blocks if down.block_rows == up.block_rows else align(down.block_rows)
            gate_up = up(up.process(layer.x), top_k=self.top_k, **dict(zip(names, blocks, strict=False)))
            scatter = {"layout": "scatter", "scatter_idx": blocks[3]} if skips_absent else {}
            products = down(
                down.process(gate_up, **activation, **scatter), **dict(zip(names, down_blocks, strict=False))
            )
            add_slots(products.view(self.m, self.top_k, -1), layer.weights, layer.out, layer.ids, layer.expert_map)

        return run

    def _parts(self, layer: Layer) -> tuple[_Gemm, _Gemm, dict[str, str]]:
        """Return the two GEMMs, and the options that make `process` apply the activation."""
        rows = cdiv(self.slots * self.experts, self.global_experts)
        repack = partial(_repacked, weight_type=self.weight_type)
        layers = self._once(("humming", layer.w1.address), lambda: (repack(layer.w1), repack(layer.w2)))
        up, down = (_Gemm(each, self.GEMM_TYPE, rows, self.pdl) for each in layers)
        activations = vllm_module("quantization.utils.humming.activation")
        return up, down, activations.get_humming_activation(self.vllm_activation)


class HummingGrouped(HummingIndexed):
    """This is a call that first copies each expert's tokens together. vLLM chooses it under expert parallelism."""

    GEMM_TYPE = "grouped_contiguous"

    def _check(self) -> None:
        super()._check()
        if not self.expert_map and self.rows_of_expert < GROUPED_FROM_ROWS:
            raise ValueError(f"this peer is for an expert_map, or {GROUPED_FROM_ROWS} or more tokens for each expert")

    def _prepare(self, layer: Layer) -> Callable[[], Any]:
        up, down, activation = self._parts(layer)
        permuting = vllm_module("fused_moe.moe_permute_unpermute")
        scratch = permuting.MoEPermuteScratch(self.global_experts, self.experts, layer.x.device)

        def run() -> None:
            offsets, places = permuting.moe_prepare_scatter(layer.ids, layer.expert_map, scratch)
            tokens = up.process(layer.x, layout="scatter", scatter_idx=places, num_valid_tokens=offsets[-1:])
            gate_up = up(tokens, expert_layout=offsets)
            products = down(down.process(gate_up, **activation, num_valid_tokens=offsets[-1:]), expert_layout=offsets)
            permuting.moe_unpermute(layer.out, products, layer.weights, places.flatten(), offsets)

        return run
