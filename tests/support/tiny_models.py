"""This helper builds small transformers models with random weights, and compares their logits."""

import copy

import torch
import transformers

SIZES = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
SHARED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
CONFIGS = {
    "llama": HEADS,
    "qwen2": HEADS | {"tie_word_embeddings": True},
    "qwen3": HEADS,
    "qwen3_moe": HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    "mixtral": HEADS | EXPERTS,
    "gemma2": HEADS | WINDOWS | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 32},
    "gemma3_text": HEADS | WINDOWS,
    "phi3": {"num_attention_heads": 2, "num_key_value_heads": 1},
    "gpt_oss": HEADS | EXPERTS | WINDOWS,
    "deepseek_v3": LATENT | SHARED | {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 256},
    "gpt2": {"num_attention_heads": 2, "n_inner": 256},
}
PROMPT, STEPS = 7, 4


def tiny_model(kind, device="cpu", dtype=torch.bfloat16, seed=0, **changes):
    """Return a model in which every layer matters to the logits, its biases included."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | TOKENS | CONFIGS[kind] | changes)
    eager = {"attn_implementation": "eager"} if kind == "gemma2" else {}  # sdpa would drop its soft cap
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **eager).eval()
    return randomized(model, seed).to(device)


def randomized(model, seed=0):
    noise = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "norm" not in name and "ln_" not in name:
            parameter.data.copy_(torch.randn(parameter.shape, generator=noise) * (1 if "sinks" in name else 0.08))
    return model


def in_fp32(model):
    exact = copy.deepcopy(model).float()
    exact.set_experts_implementation("eager")
    return exact


def prompts(padded):
    """Return three prompts, each followed by the tokens to decode, and their mask, with padding and a hole if asked."""
    tokens = torch.randint(2, 256, (3, PROMPT + STEPS), generator=torch.Generator().manual_seed(1))
    mask = torch.ones(3, PROMPT, dtype=torch.long)
    if padded:
        mask[0, :5] = mask[2, 2:5] = 0
    return tokens, mask


def generated_logits(model, padded=True, **options):
    """Return the logits of each step of `generate`, as [request, step, token]. It is made to pick the same tokens."""
    tokens, mask = (each.to(model.device) for each in prompts(padded))

    def pick(so_far, scores):
        return torch.zeros_like(scores).scatter(1, tokens[:, so_far.shape[1], None], 1)

    options = {
        "max_new_tokens": STEPS,
        "do_sample": False,
        "disable_compile": True,
        "logits_processor": [pick],
    } | options
    result = model.generate(
        tokens[:, :PROMPT], attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
    )
    return torch.stack(result.logits, 1)


def error(logits, exact):
    """Return the worst request's relative error at its median step, since rounding may now and then flip a router."""
    by_step = (logits.float() - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert by_step.isfinite().all()
    return float(by_step.median(dim=1).values.max())
