"""These tests run swapped models under torch.compile and in CUDA graphs, against their own plain calls."""

from collections import Counter

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.tiny_models import PROMPT, STEPS, error, generated_logits, prompts, tiny_model

from kernelctl.nn import swap

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")


def decode(model, wrap):
    """Return the logits of decode steps from a static cache. `wrap` may replace the step, whose inputs never move."""
    tokens, prompt_mask = (each.to(model.device) for each in prompts(padded=True))
    cache = transformers.StaticCache(model.config, max_cache_len=PROMPT + STEPS)
    mask, token = torch.nn.functional.pad(prompt_mask, (0, STEPS), value=1), tokens[:, :1].clone()
    step = None
    for _ in range(2):  # the first time is to warm up and capture
        cache.reset()
        model(tokens[:, :PROMPT], attention_mask=prompt_mask, past_key_values=cache)
        step = step or wrap(lambda: model(token, attention_mask=mask, past_key_values=cache).logits)
    logits = []
    for position in range(PROMPT, PROMPT + STEPS):
        token.copy_(tokens[:, position, None])
        logits.append(step().clone())
    return torch.cat(logits, 1).float()


@pytest.mark.parametrize(("kind", "bits"), [("qwen3", None), ("qwen2", 4), ("gpt_oss", None)])
@torch.no_grad()
def test_a_compiled_step_is_one_graph_with_the_same_calls(kind, bits, device, calls):
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    model = tiny_model(kind, device, **one_layer)
    swap(model, bits=bits)
    wanted, counts = decode(model, lambda step: step), Counter(name for name, _ in calls)
    calls.clear()
    backend = "inductor" if device == "cuda" else "eager"
    assert error(decode(model, lambda step: torch.compile(step, fullgraph=True, backend=backend)), wanted) < 0.02
    assert Counter(name for name, _ in calls) == counts


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "bits"), [("qwen3", None), ("qwen3", 4), ("qwen3_moe", None)])
@torch.no_grad()
def test_one_cuda_graph_serves_every_step(kind, bits):
    def captured(step):
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = step()
        return lambda: (graph.replay(), logits)[1]

    model = tiny_model(kind, "cuda")
    swap(model, bits=bits)
    assert torch.equal(decode(model, captured), decode(model, lambda step: step))


@pytest.mark.gpu
def test_generate_compiles_itself_into_cuda_graphs():
    model = tiny_model("qwen3", "cuda", num_hidden_layers=1)
    swap(model)
    wanted = generated_logits(model).float()
    for _ in range(2):
        assert error(generated_logits(model, cache_implementation="static", disable_compile=False), wanted) < 0.02
    assert hasattr(model, "_compiled_call")
