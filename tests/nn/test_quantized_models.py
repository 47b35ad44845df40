"""These tests load quantised checkpoints of small models, and quantise 16-bit models as they are swapped."""

import copy
import json
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file
from support import tiny_checkpoints as formats
from support.tiny_models import error, generated_logits, in_fp32, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

from kernelctl import InputError
from kernelctl.nn import load, swap

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")
# Where activations are rounded to e4m3, each layer adds an error of about 3%.
CASES = [
    ("qwen2", formats.gptq, {"gemm_quant, 4-bit"}, 0.03),
    ("llama", formats.gptq_act_order, {"gemm_quant, 4-bit"}, 0.03),
    ("phi3", formats.awq, {"gemm_quant, 4-bit"}, 0.03),
    ("mixtral", formats.gptq, {"gemm_quant, 4-bit", "moe, int4"}, 0.03),
    ("qwen3_moe", formats.block_fp8, {"gemm_fp8, float8_e4m3fn", "moe, float8_e4m3fn"}, 0.15),
    ("qwen2", formats.block_fp8, {"gemm_fp8, float8_e4m3fn"}, 0.15),
    ("gemma3_text", formats.w4a16, {"gemm_quant, 4-bit"}, 0.03),
    ("qwen2", formats.w8a8, {"gemm_w8a8, int8"}, 0.05),
    ("llama", formats.static_fp8, {"gemm_w8a8, float8_e4m3fn"}, 0.15),
    ("gpt_oss", None, {"moe, mxfp4"}, 0.03),
]


def alter(folder, tensors, config):
    """Replace some of a checkpoint's tensors and config's fields. A tensor that is None is removed."""
    stored = {name: each.clone() for name, each in load_file(folder / "output.safetensors").items()} | tensors
    save_file({name: each for name, each in stored.items() if each is not None}, folder / "output.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def exact_logits(folder, device):
    return generated_logits(
        in_fp32(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").to(device))
    )


@pytest.mark.parametrize(("kind", "layer_format", "operators", "allowed"), CASES)
def test_a_checkpoint_gives_the_logits_of_the_weights_it_stands_for(
    kind, layer_format, operators, allowed, device, calls
):
    model = tiny_model(kind, num_hidden_layers=1, layer_types=["full_attention"])
    folder, exact = formats.write_checkpoint(model, layer_format)
    model = load(folder)
    report = swap(model)
    assert set(report.replaced.values()) - {"gemm", "attention_decode"} == operators
    assert bool(report.left) == (layer_format is formats.gptq_act_order)  # each layer here has its own order
    assert error(generated_logits(model), exact_logits(exact, device)) < allowed


def test_a_padded_quantised_head_is_untied_from_the_embedding(device, calls):
    model = tiny_model("qwen2", vocab_size=264, num_hidden_layers=1)
    model.generation_config.max_length = 77
    folder, exact = formats.write_checkpoint(model, formats.exl2, head=True)
    model = load(folder, dtype=torch.float16)
    assert swap(model).replaced["lm_head"] == "gemm_quant, 5-bit"
    assert model.dtype == torch.float16 and model.generation_config.max_length == 77
    assert error(generated_logits(model), exact_logits(exact, device)) < 0.01


def test_the_16_bit_weights_are_never_allocated(device, calls):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    shapes, model = set(), tiny_model("llama", intermediate_size=384, num_hidden_layers=1)
    folder, _ = formats.write_checkpoint(model, formats.awq)
    with Watch():
        model = load(folder)
    assert (256, 128) in shapes and not {(384, 128), (128, 384)} & shapes
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained("again")


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({"model.norm.weight": None}, {}, "lacks model.norm.weight"),
        ({"model.layers.0.self_attn.k_proj.bias": None}, {}, "k_proj.bias is missing"),
        ({"model.layers.0.mlp.act.scales": torch.ones(256)}, {}, "does not use, such as model.layers.0.mlp.act.scales"),
        ({"model.layers.0.mlp.down_proj.lora_A.weight": torch.ones(8, 256)}, {}, "does not use, such as .*lora_A"),
        ({"model.layers.0.mlp.down_proj.pre_quant_scale": torch.ones(256)}, {}, "pre_quant_scale cannot be run"),
        ({}, {"hidden_size": "128"}, "cannot read config.json"),
        ({}, {"vocab_size": 512}, "another shape than the config gives for .*model.embed_tokens.weight"),
        ({}, {"intermediate_size": 128}, "mlp.(gate|down)_proj"),
        ({}, {"model_type": "unheard_of"}, "cannot read config.json"),
        ({}, {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_model_is_refused(tensors, config, message, calls):
    folder, _ = formats.write_checkpoint(tiny_model("qwen2", num_hidden_layers=1), formats.awq)
    alter(folder, tensors, config)
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("kind", "layer_format", "tensors", "config", "message"),
    [
        ("gpt_oss", None, {"model.layers.0.mlp.experts.down_proj_bias": None}, {}, "biases are missing"),
        ("gpt_oss", None, {"model.layers.0.mlp.experts.shift": torch.ones(4)}, {}, "does not use, such as .*shift"),
        ("mixtral", formats.gptq, {}, {"intermediate_size": 512}, "width=256, and the config gives 512"),
    ],
)
def test_experts_that_do_not_fit_their_model_are_refused(kind, layer_format, tensors, config, message, calls):
    model = tiny_model(kind, num_hidden_layers=1, layer_types=["full_attention"])
    folder, _ = formats.write_checkpoint(model, layer_format)
    alter(folder, tensors, config)
    with pytest.raises(InputError, match=message):
        load(folder)


def test_settings_for_generate_may_be_in_the_config_and_an_adapter_is_never_ignored(calls):
    folder, _ = formats.write_checkpoint(tiny_model("qwen2", num_hidden_layers=1), formats.awq)
    (folder / "generation_config.json").unlink()
    alter(folder, {}, {"repetition_penalty": 1.5})
    model = load(folder)
    assert (model.generation_config.repetition_penalty, model.name_or_path) == (1.5, str(folder))
    with pytest.raises(InputError, match="device must be one GPU"):
        load(folder, device="auto")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="has an adapter"):
        load(folder)


def test_a_model_whose_inner_part_is_quantised_cannot_overwrite_its_checkpoint(device, calls):
    model = tiny_model("llama", device, num_hidden_layers=1)
    model.save_pretrained("own", max_shard_size="200KB")
    before = {path: path.read_bytes() for path in Path("own").glob("model*")}
    swap(model.model, bits=8)
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained("own")
    assert {path: path.read_bytes() for path in Path("own").glob("model*")} == before


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss", "deepseek_v3", "gpt2"])
def test_rounding_to_8_bits_keeps_the_logits_and_halves_the_layers(kind, device, calls):
    def layer_bytes(model):
        return sum(each.nbytes for name, each in model.state_dict().items() if ".layers." in name or ".h." in name)

    model = tiny_model(kind, device)
    wanted, size, other = generated_logits(in_fp32(model)), layer_bytes(model), tiny_model(kind, device, seed=1)
    report = swap(model, bits=8)
    dense = {name: text for name, text in report.replaced.items() if text.split(",")[0] in ("gemm", "moe")}
    assert {name: text for name, text in dense.items() if "int8" not in text} == {
        "lm_head": "gemm, not quantised: it is the output head"
    }
    assert layer_bytes(model) < 0.53 * size
    logits = generated_logits(model)
    assert error(logits, wanted) < 0.06
    swap(other, bits=8)
    other.load_state_dict(copy.deepcopy(model.state_dict()))
    assert torch.equal(generated_logits(other), logits)
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained("saved")
