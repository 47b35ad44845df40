"""These tests read checkpoints that compressed-tensors and transformers write, and compare with what those decode."""

from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import matrices_of, matrix_of, random_mxfp4, save

from kernelctl import InputError, ops

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
libraries = pytest.importorskip("support.libraries")

EXPERTS = "model.layers.0.mlp.experts"


def llama(layers=1):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 8, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=layers, attention_bias=True, **sizes)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.data.normal_()
    return model


def compress(model, groups, **options):
    pytest.importorskip("compressed_tensors")
    weights = libraries.compress(model, groups, "checkpoint", **options)
    return ops.Checkpoint("checkpoint"), weights


def assert_reads(checkpoint, weights):
    assert sorted(checkpoint.quantized_layers) == sorted(weights)
    for name, want in weights.items():
        assert np.array_equal(matrix_of(checkpoint.read(name)).astype("f4"), want), name


def integers(bits, strategy, inputs=None, targets=("Linear",), **weights):
    weights = {"num_bits": bits, "type": "int", "strategy": strategy, **weights}
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


@pytest.mark.parametrize(
    ("preset", "kind", "activations"),
    [
        *[(name, ops.QuantizedWeight, None) for name in ("W4A16", "W4A16_ASYM", "W8A16", "W4A8", "MXFP4A16")],
        ("W8A8", ops.W8A8Weight, "token"),
        ("FP8_DYNAMIC", ops.W8A8Weight, "token"),
        ("FP8", ops.W8A8Weight, "static"),
        ("FP8_BLOCK", ops.BlockFp8Weight, None),
    ],
)
def test_each_preset_reads_and_stacks(preset, kind, activations):
    checkpoint, weights = compress(model := llama(), {preset: ["Linear"]}, shard_size="100KB")
    assert len(list(Path("checkpoint").glob("*.safetensors"))) > 1
    assert_reads(checkpoint, weights)
    names = [f"model.layers.0.self_attn.{name}_proj" for name in "qk"]
    stacked = checkpoint.read(names)
    assert (type(stacked), getattr(stacked, "activations", None)) == (kind, activations)
    assert np.array_equal(matrix_of(stacked).astype("f4"), torch.cat([weights[name] for name in names]))
    assert torch.equal(stacked.to_torch().bias, torch.cat([model.get_submodule(name).bias for name in names]))
    assert torch.equal(checkpoint.read("lm_head").to_torch().data, model.lm_head.weight)


def test_several_groups_apply_by_name_then_pattern_then_class():
    static = {"num_bits": 8, "type": "int", "strategy": "tensor", "symmetric": False}
    groups = {
        "a": integers(4, "group", group_size=32),
        "b": integers(3, "group", targets=["re:.*0.mlp"], group_size=64, symmetric=False),
        "c": integers(8, "channel", targets=["model.layers.0.mlp.up_proj"], symmetric=False),
        "d": integers(8, "tensor", static, targets=["re:.*1.mlp.(gate|up)"]),
        "e": integers(2, "channel", targets=["re:.*0.self_attn.q"]),
        "f": integers(5, "tensor", targets=["re:.*1.self_attn.q"], symmetric=False),
        "g": integers(6, "group", targets=["re:.*o_proj"], group_size=16, actorder="weight"),
        "h": integers(7, "channel", targets=["re:.*v_proj"], symmetric=False),
        "i": integers(8, "group", static, targets=["re:.*1.mlp.down"], group_size=128),
    }
    checkpoint, weights = compress(model := llama(2), groups, ignore=["lm_head", r"re:.*1\.self_attn\.k"])
    assert_reads(checkpoint, weights)
    assert isinstance(checkpoint.read("model.layers.1.self_attn.k_proj"), ops.DenseWeight)
    weight, layer = checkpoint.read("model.layers.1.mlp.up_proj").to_torch(), model.model.layers[1].mlp.up_proj
    assert (weight.input_scale.item(), weight.input_zero_point.item()) == (layer.input_scale.item(), -64)
    assert torch.equal(weight.sums, layer.weight.sum(1, dtype=torch.int32))
    with pytest.raises(InputError, match=r"up_proj cannot be stacked with .*gate_proj: their widths or groups differ"):
        checkpoint.read([f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up")])


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"MXFP8": ["Linear"]}, "format is 'mxfp8-quantized'"),
        ({"a": {"targets": ["Linear"], "weights": {"type": "float", "strategy": "channel"}}}, "are not quantised"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(group, message):
    checkpoint, _ = compress(llama(), group)
    with pytest.raises(InputError, match=f"q_proj.weight cannot be read: .*{message}"):
        checkpoint.read("model.layers.0.self_attn.q_proj")


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "FP8", "FP8_BLOCK", "MXFP4A16"])
def test_experts_of_each_preset(preset):
    model = llama(2)
    model.model.layers[0].mlp = torch.nn.ModuleDict({"experts": torch.nn.ModuleList(e.mlp for e in model.model.layers)})
    del model.model.layers[1]
    checkpoint, weights = compress(model, {preset: ["re:.*experts.*proj"]})
    w1, _, w2, _ = matrices_of(checkpoint.read_experts(EXPERTS), 256)
    for index in range(2):
        gate, up, down = (weights[f"{EXPERTS}.{index}.{name}_proj"] for name in ("gate", "up", "down"))
        assert np.array_equal(w1[index].astype("f4"), torch.cat([gate, up]))
        assert np.array_equal(w2[index].astype("f4"), down)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_block_fp8_as_transformers_writes_it(scale_fmt):
    shapes = {
        "layer.weight": (256, 384),
        f"{EXPERTS}.gate_up_proj": (2, 256, 384),
        f"{EXPERTS}.down_proj": (2, 384, 128),
    }
    tensors = {name: torch.randn(shape) * torch.rand(shape[-1]).cumsum(0) for name, shape in shapes.items()}
    want = libraries.quantize_to_fp8_blocks(tensors, "checkpoint", scale_fmt=scale_fmt).values()
    checkpoint = ops.Checkpoint("checkpoint")
    got = [matrix_of(checkpoint.read("layer")), *matrices_of(checkpoint.read_experts(EXPERTS), 384)[::2]]
    assert all(np.array_equal(each.astype("f4"), matrix) for each, matrix in zip(got, want, strict=True))


def test_mxfp4_as_transformers_decodes_it():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng, tensors, want = np.random.default_rng(0), {}, []
    for name, shape in (("gate_up_proj", (2, 128, 96)), ("down_proj", (2, 96, 64))):
        pair = tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = random_mxfp4(rng, *shape)[:2]
        want.append(convert_moe_packed_tensors(*map(torch.from_numpy, pair), dtype=torch.float32).mT)
    w1, _, w2, _ = matrices_of(ops.read_experts(save({EXPERTS: tensors}), EXPERTS), 96)
    assert np.array_equal(w1, torch.cat([want[0][:, 0::2], want[0][:, 1::2]], 1))
    assert np.array_equal(w2, want[1])


MODELS = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 3},
    "deepseek_v3": {"n_routed_experts": 3, "moe_intermediate_size": 16, "first_k_dense_replace": 0, "n_group": 1},
    "gpt_oss": {"num_local_experts": 3},
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 8},
    "granitemoe": {"num_local_experts": 3},
    "nemotron_h": {"n_routed_experts": 3, "moe_intermediate_size": 16, "layers_block_type": ["moe"]},
}


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("model_type", MODELS)
def test_each_models_experts_compute_what_its_module_does(model_type, as_published):
    # With a hidden size of twice the width, W1 is square, so its own shape cannot tell which way round it is.
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 8, "num_hidden_layers": 1, "num_experts_per_tok": 1, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").requires_grad_(False)
    module = next(module for name, module in model.named_modules() if name.endswith(".experts"))
    for tensor in module.parameters():
        tensor.copy_(torch.randn_like(tensor).bfloat16() / 4)
    model.save_pretrained("checkpoint", save_original_format=as_published)

    checkpoint, x = ops.Checkpoint("checkpoint"), torch.randn(3, 32)
    (name,) = checkpoint.expert_layers
    w1, b1, w2, b2 = (torch.tensor(each).float() for each in matrices_of(checkpoint.read_experts(name), 32))
    gate, up = (torch.einsum("enk,ek->en", w1, x) + b1).tensor_split([16], 1)
    if model_type == "gpt_oss":
        hidden = (up.clamp(-7, 7) + 1) * gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7))
    else:
        hidden = gate.relu() ** 2 if model_type == "nemotron_h" else torch.nn.functional.silu(gate) * up
    want = module(x) if model_type == "llama4_text" else module(x, torch.arange(3)[:, None], torch.ones(3, 1))
    torch.testing.assert_close(torch.einsum("enk,ek->en", w2, hidden) + b2, want, rtol=1e-4, atol=1e-4)
