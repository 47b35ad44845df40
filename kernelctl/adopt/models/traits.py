"""This module holds what transformers fixes in a model's code, and so no field of its config says.

A type that is not named here is read from its fields alone. `tests/benchmarks/check_decoders.py` checks every entry.
"""


def model_types(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The head has a square layer before the vocabulary's.
HEAD_TRANSFORM = model_types("""
    bert big_bird blip_text_model camembert data2vec-text electra ernie megatron-bert modernbert-decoder rembert roberta
    roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl xmod
""")
# The MLP has no gate.
UNGATED_MLP = (HEAD_TRANSFORM - {"modernbert-decoder"}) | model_types("""
    apertus apertus1p5_text arcee bart bert-generation bigbird_pegasus biogpt blenderbot blenderbot-small bloom codegen
    cosmos3_edge_text ctrl ergo falcon git gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gptj jais2
    kosmos_2_5_text_model kosmos_2_text_model marian mbart mpt mvp nanochat nemotron nemotron_h openai-gpt opt pegasus
    persimmon phi plbart prophetnet rwkv starcoder2 trocr whisper xglm xlm xlnet
""")
# The config's width is that of the gate and up projections together.
DOUBLED_MLP_WIDTH = model_types("moshi qwen recurrent_gemma")
# The layers have no MLP.
NO_MLP = model_types("falcon_mamba mamba mamba2")
# Every layer has a dense MLP beside its experts.
DENSE_BESIDE_EXPERTS = model_types("gemma4_text longcat_flash")
# With no experts, the layers are dense. Other mixtures of experts cannot run so.
EXPERTS_OPTIONAL = model_types("flint granitemoehybrid jamba qwen2_moe qwen3_moe qwen3_next")
# With no experts, the shared expert is the MLP.
SHARED_EXPERT_ALWAYS = model_types("granitemoehybrid")
# There is one shared expert, as wide as the others.
ONE_SHARED_EXPERT = model_types("deepseek_v4 hunyuan_v1_moe llama4_text")
# The list of expert widths is for text and then for images, and not for each layer.
EXPERTS_BY_MODALITY = model_types("ernie4_5_vl_moe_text")
# The router is more than one layer with an output for each expert.
OTHER_ROUTER = model_types("inkling_text zaya")
# A layer with one output scales the shared expert.
SHARED_EXPERT_GATE = model_types("qwen2_moe qwen3_next qwen3_5_moe_text qwen4_exp_text qwen4_moe_text")

# The query projection also gives a gate for the attention's output.
GATE_IN_QUERY = model_types("""
    minicpm5_moe qwen3_5_moe_text qwen3_5_text qwen3_next qwen4_exp_text qwen4_moe_text qwen4_text
""")
# A projection of its own gives that gate, with a value for each output or for each head.
GATE_PER_OUTPUT = model_types("afmoe beam dory hrm_text hy_v4 hy_v4_vl_text muse_glimmer_text muse_spark_text")
GATE_PER_HEAD = model_types("bailing_hybrid dots3_note_text step3p5")
# The gated query projection of latent attention has further inputs.
GATED_LATENT_QUERY = model_types("axk2")
# Attention has a learned sink for each head.
SINKS = model_types("flint gpt_oss granite_swa granitemoe_swa")
# Attention's scores get a bias or a mask that `attention_decode` cannot apply.
BIASED_SCORES = model_types("bloom cpmant doge prophetnet")
# With use_sliding_window, layers with a window alternate with full ones.
SOME_LAYERS_SLIDE = model_types("qwen2_moe smollm3")
# Sliding-window layers have sinks and twice the KV heads.
WIDER_SLIDING_LAYERS = model_types("mimo_v2_flash")
# Linear attention has the heads of full attention, and a gate on its output.
LIGHTNING_ATTENTION = model_types("minimax")
# The gates of Kimi's delta attention are single layers, not low-rank pairs.
FULL_RANK_DELTA_GATES = model_types("bailing_hybrid")
# Every layer runs Mamba and attention side by side.
MAMBA_BESIDE_ATTENTION = model_types("falcon_h1")
# Layers are Mamba unless the config says otherwise.
MAMBA_BY_DEFAULT = NO_MLP | {"bamba"}

# These draft models wrap a language model whose layers all read another model's KV cache.
DRAFTS_WITHOUT_KV = model_types("gemma4_assistant gemma4_unified_assistant")

# These mix tokens in a way of their own, so only their MLPs and heads are read.
OTHER_ATTENTION = model_types("""
    deepseek_v4 inkling2_loop_text inkling2_text inkling_text jetmoe rwkv xlnet zamba zamba2 zaya
""")
# These have further layers, which are listed as not covered.
EXTRA_LAYERS = {
    "axk2": "the gated norms",
    "doge": "the projection of the dynamic mask",
    "inkling2_loop_text": "the gates between loops",
    "blip_text_model": "cross-attention",
    "ernie4_5_vl_moe_text": "the experts for image tokens",
    "kolibri1_1": "the layers that reuse a KV cache, unless kv_source_layers names them",
    "prophetnet": "the projection of relative positions",
    "roc_bert": "the projection that joins the embeddings",
    "rwkv": "the gate of the MLP's output",
    "trocr": "cross-attention",
    "zamba2": "the adapters",
}
# These fields do not mean what they do elsewhere, so the type is refused.
REFUSED = {
    "blt": "it is four transformers, which see different numbers of tokens",
    "reformer": "its layers carry two streams and hash their attention",
    "xlstm": "it has neither attention nor a stated MLP width",
}
