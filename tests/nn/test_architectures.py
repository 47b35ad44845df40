"""These tests swap small transformers models of many kinds, and hold their logits to those of an fp32 copy."""

import copy
import subprocess
import sys
from collections import Counter

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.tiny_models import CONFIGS, STEPS, error, generated_logits, in_fp32, prompts, tiny_model

from kernelctl.nn import swap

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")
QKV, GATE = "q_proj + k_proj + v_proj", "gate_proj + up_proj + silu"
# What is fused, and then how many calls of gemm, moe and attention_decode a decode step makes.
EXPECTED = {
    "llama": ({QKV, GATE}, 9, 0, 2),
    "qwen2": ({QKV, GATE}, 9, 0, 2),
    "qwen3": ({QKV, GATE}, 9, 0, 2),
    "qwen3_moe": ({QKV}, 5, 2, 2),
    "mixtral": ({QKV}, 5, 2, 2),
    "gemma2": ({QKV, "gate_proj + up_proj + gelu_tanh"}, 9, 0, 2),
    "gemma3_text": ({QKV, "gate_proj + up_proj + gelu_tanh"}, 9, 0, 2),
    "phi3": ({"gate_up_proj + silu"}, 9, 0, 2),
    "gpt_oss": ({QKV}, 5, 2, 2),
    "deepseek_v3": ({GATE}, 15, 1, 0),
    "gpt2": (set(), 9, 0, 2),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_generate_keeps_its_logits_with_either_cache_and_any_padding(kind, device, calls):
    model = tiny_model(kind, device)
    exact, original = in_fp32(model), copy.deepcopy(model)
    report = swap(model)
    fused, *per_step = EXPECTED[kind]
    assert set(report.fused.values()) == fused
    assert set(report.left.values()) <= {"its keys have 128 elements and its values 64"}
    for padded, cache in [(True, "dynamic"), (True, "static"), (False, "dynamic")]:
        wanted = generated_logits(exact, padded)
        allowed = 1.5 * error(generated_logits(original, padded), wanted)
        assert not calls
        assert error(generated_logits(model, padded, cache_implementation=cache), wanted) < allowed < 0.06
        counts = Counter(name for name, _ in calls)
        assert [counts["gemm"] / STEPS, counts["moe"] / STEPS, counts["attention_decode"] / (STEPS - 1)] == per_step
        calls.clear()


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss", "gpt2"])
def test_weights_are_held_once_and_saved_as_they_were(kind, device, calls):
    def bytes_held(model):
        return sum(
            {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.parameters()}.values()
        )

    model = tiny_model(kind, device)
    before, size, parameters = copy.deepcopy(model.state_dict()), bytes_held(model), list(model.parameters())
    assert repr(swap(model)) == repr(swap(model))
    assert bytes_held(model) == size
    assert [id(each) for each in model.parameters()] == [id(each) for each in parameters]
    assert list(model.state_dict()) == list(before)
    model.save_pretrained("saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained("saved").to(device)
    torch.testing.assert_close(saved.state_dict(), before, rtol=0, atol=0)

    other = tiny_model(kind, device, seed=1)
    model.load_state_dict(other.state_dict())
    swap(other)
    assert torch.equal(generated_logits(model), generated_logits(other))


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_backward_pass_gets_the_gradients_of_the_original(kind, device, calls):
    original = tiny_model(kind, device)
    model, tokens = copy.deepcopy(original), prompts(False)[0].to(device)
    swap(model)
    for each in (original, model):
        each(tokens, labels=tokens).loss.backward()
    assert not calls
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 0.02 * theirs.grad.norm()


def test_another_model_with_the_same_config_stays_as_it_was(device, calls):
    model = tiny_model("gpt_oss", device)
    other = copy.deepcopy(model, {id(model.config): model.config})
    before = generated_logits(other)
    swap(model)
    assert torch.equal(generated_logits(other), before)
    assert not calls


@torch.no_grad()
def test_calls_that_the_attention_kernel_cannot_serve_go_to_torch(device, calls):
    model, tokens = tiny_model("gemma2", device), prompts(False)[0].to(device)
    swap(model)

    def step(**options):
        cache = model(tokens[:, :5]).past_key_values
        calls.clear()
        return model(tokens[:, 5:6], past_key_values=cache, **options), "attention_decode" in dict(calls)

    (plain, is_ours), (with_weights, is_ours_too) = step(), step(output_attentions=True)
    assert is_ours and not is_ours_too and len(with_weights.attentions) == 2
    assert error(with_weights.logits, plain.logits.float()) < 0.03
    biased, is_ours = step(attention_mask=torch.linspace(-4, 0, 6, device=device).bfloat16().expand(3, 1, 1, 6))
    assert not is_ours and error(biased.logits, plain.logits.float()) > 0.1


def test_what_is_left_has_a_reason(device, calls):
    model = tiny_model("mixtral", device, head_dim=24, hidden_act="mish", vocab_size=259)
    report = swap(model, skip="*.layers.1")
    assert report.left == {
        "model.layers.1": "it is in `skip`",
        "model.layers.0.self_attn": "its head size, 24, is not a multiple of 16 up to 256",
        "model.layers.0.mlp.experts": "the kernel does not have its activation",
        "lm_head": "its sizes, 259 and 128, are not both multiples of 8, as the fast kernels need",
    }
    assert not any("layers.1" in name for name in report.replaced)
    assert "    1  model.layers.0.self_attn.q_proj  gemm\n" in repr(report)
    assert "    2  model.layers.*.self_attn.q_proj  gemm\n" in repr(swap(model))


@pytest.mark.parametrize("change", ["has_post_expert_norm", "limit"])
def test_experts_that_compute_something_else_are_left(change, device, calls):
    model = tiny_model("gpt_oss", device)
    setattr(model.model.layers[1].mlp.experts, change, {"has_post_expert_norm": True, "limit": 10.0}[change])
    report = swap(model)
    assert list(report.left) == ["model.layers.1.mlp.experts"]
    assert report.replaced["model.layers.0.mlp.experts"] == "moe"


@pytest.mark.parametrize("skip", [(), "*.layers.0"])
def test_a_subclass_of_transformers_attention_keeps_its_eager_function(skip, device, calls):
    model = tiny_model("gemma2", device)
    attention, wanted = model.model.layers[0].self_attn, generated_logits(in_fp32(model))
    attention.__class__ = type("Own", (type(attention),), {"__module__": __name__})
    swap(model, skip=skip)
    assert error(generated_logits(model), wanted) < 0.05


def test_pickled_experts_run_in_a_process_that_has_imported_nothing(device, calls):
    model = tiny_model("mixtral", device, num_hidden_layers=1)
    swap(model)
    torch.save(model.cpu(), "model.pt")
    script = "import torch; torch.load('model.pt', weights_only=False)(torch.ones(1, 3).long())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
