"""This swaps a tiny random model of every causal language model that transformers has, and checks its logits.

    PYTHONPATH=tests python tests/benchmarks/check_swap.py [MODEL_TYPE...]

It needs no GPU: calls are checked on the fake driver, and torch computes them. A model that cannot be made tiny by the
usual fields of its config, or that does not generate as it is, is listed as not tried.
"""

import copy
import sys
import warnings
from collections import Counter

import pytest
import torch
import transformers
from support import TESTS
from support.kernels_in_torch import on_the_cpu, watch_calls
from support.tiny_models import error, generated_logits, in_fp32, randomized
from support.torch_on_fake import cpu_tensors_as_gpu
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kernelctl.device.driver import api
from kernelctl.nn import swap

TINY = {
    64: "hidden_size n_embd d_model moe_intermediate_size shared_expert_intermediate_size q_lora_rank kv_lora_rank "
    "word_embed_proj_dim embedding_size embed_dim shared_intermediate_size mamba_d_ssm",
    128: "intermediate_size ffn_dim n_inner d_ff ffn_hidden_size decoder_ffn_dim intermediate_size_mlp",
    256: "vocab_size vocab_size_per_layer_input",
    16: "head_dim rotary_dim mamba_chunk_size chunk_size mamba_d_state",
    8: "sliding_window",
    # Every token takes every expert, so that no rounding error can change a routing.
    4: "num_experts_per_tok moe_topk moe_k "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads num_hidden_layers n_layer n_layers "
    "num_layers decoder_layers num_experts num_local_experts n_routed_experts num_key_value_heads mamba_n_heads",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
MOST_PARAMETERS = 20_000_000


def tiny_model(kind):
    default = transformers.AutoConfig.for_model(kind).get_text_config(decoder=True)
    fields = {name: value for value, names in TINY.items() for name in names.split() if name in vars(default)}
    if "kv_lora_rank" in fields:
        fields.pop("head_dim", None)
    elif "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = 2
    config = type(default)(**fields, eos_token_id=None)
    config.is_decoder = True
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < MOST_PARAMETERS
    return randomized(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval())


def check(kind, calls):
    """Return the verdict on one kind of model, and what there is to say of it."""
    try:
        model = tiny_model(kind)
        wanted = generated_logits(in_fp32(model))
        allowed = 2 * error(generated_logits(model), wanted) + 0.002
    except Exception as fault:
        return "not tried", repr(fault)[:80]
    try:
        rounded = copy.deepcopy(model)
        report, _ = swap(model), swap(rounded, bits=8, group=32)
        calls.clear()
        errors = [error(generated_logits(each), wanted) for each in (model, rounded)]
    except Exception as fault:
        return "FAILED", repr(fault)[:300]
    kernels = " ".join(sorted({name for name, _ in calls}))
    fused, left = set(report.fused.values()), set(report.left.values())
    text = f"errors {errors[0]:.3f} and {errors[1]:.3f} in 8 bits; {kernels}; fused {fused}; left {left}"
    return "right" if errors[0] < allowed and errors[1] < 3 * allowed else "FAILED", text


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    sys.path.append(str(TESTS / "fake"))
    from fake_driver import FakeDriver

    patch, verdicts = pytest.MonkeyPatch(), Counter()
    FakeDriver(api()).install(patch.setattr)
    cpu_tensors_as_gpu(patch)
    on_the_cpu(patch)
    calls = watch_calls(patch, computes=True)
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, text = check(kind, calls)
        verdicts[verdict] += 1
        print(f"{verdict:9} {kind}: {text}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(verdicts)}")
    sys.exit(verdicts["FAILED"] > 0)


if __name__ == "__main__":
    main()
