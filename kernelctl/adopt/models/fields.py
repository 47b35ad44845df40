"""This module lists the config fields that decide a decoder's shapes, under every name that models give them."""

# Each line is one field: the name that the code uses, then its other names. A dot leads into a nested mapping.
_LINES = """
hidden_size d_model n_embd emb_dim embed_dim
num_hidden_layers decoder_layers num_decoder_layers n_layer n_layers num_layers layers
vocab_size padded_vocab_size
output_vocab_size decoder_vocab_size unpadded_vocab_size
word_embed_proj_dim output_embedding_size
embedding_size
input_embedding_size
hidden_size_per_layer_input
is_encoder_decoder
add_cross_attention cross_attention_layers cross_layer_interval

num_attention_heads decoder_attention_heads num_decoder_attention_heads n_head n_heads num_heads attention_heads
num_attention_heads_per_layer
num_key_value_heads num_kv_heads n_head_kv n_kv_heads attn_config.kv_n_heads multi_query_group_num num_attention_groups
multi_query
new_decoder_architecture
head_dim dim_head kv_channels
v_head_dim
global_head_dim
num_global_key_value_heads
attention_k_eq_v
num_kv_shared_layers
kv_source_layers
attn_logit_softcapping
alibi attn_config.alibi
attn_output_gate
use_attention_gate gating
sliding_window sliding_window_size attention_window_size window_size
local_attention
attention_chunk_size
use_bidirectional_attention
attention_other_setting
num_sliding_attention_heads

q_lora_rank
kv_lora_rank
qk_nope_head_dim
qk_rope_head_dim
no_rope_layers
index_n_heads
index_head_dim

layer_types layers_block_type attention_layers block_types
hybrid_override_pattern
attn_layer_period
attn_layer_offset
attn_layer_indices full_attn_idxs
full_attention_interval layer_group_size
use_sliding_window
max_window_layers
sliding_window_pattern _sliding_window_pattern global_attn_every_n_layers global_attention_every_n_layers

linear_num_heads linear_attn_config.num_heads
linear_head_dim linear_attn_config.head_dim
linear_num_key_heads
linear_num_value_heads
linear_key_head_dim
linear_value_head_dim
state_size mamba_d_state ssm_state_size
mamba_expand expand
mamba_d_ssm
mamba_num_heads mamba_n_heads
mamba_head_dim
mamba_n_groups n_groups
time_step_rank mamba_dt_rank

intermediate_size decoder_ffn_dim ffn_dim ffn_hidden_size n_inner d_inner dim_ff dff feed_forward_size
intermediate_multiple_size
hidden_act hidden_activation activation_function activation mlp_hidden_act
block_auto_adjust_ff_dim
block_ffn_dim_multiplier
block_multiple_of
use_double_wide_mlp
dense_intermediate_size block_ff_dim intermediate_size_mlp prefix_dense_intermediate_size \
    mlp_only_intermediate_size first_dense_intermediate_size

num_experts n_routed_experts num_local_experts moe_num_experts ffn_config.moe_num_experts
num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_top_k moe_k ffn_config.moe_top_k
zero_expert_num
scoring_func score_function expert_selection_fn
topk_method
use_expert_bias moe_router_enable_expert_bias
n_group num_expert_group
topk_group
swiglu_limit swiglu_limits expert_swiglu_limit_list
swiglu_alpha
moe_intermediate_size expert_ffn_hidden_size ffn_config.ffn_hidden_size
moe_latent_size moe_hidden_size
n_shared_experts num_shared_experts moe_num_shared_experts num_shared_expert
shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size \
    shared_experts_intermediate_size share_expert_dim share_expert_dims
enable_moe_block
mlp_layer_types
first_k_dense_replace num_dense_layers num_dense_blocks moe_layer_start_index
moe_layer_end_index
mlp_only_layers
moe_layers
decoder_sparse_step interleave_moe_layer_step moe_layer_interval
moe_layer_freq
expert_layer_period
expert_layer_offset
"""
NAMES = {names[0]: names for line in _LINES.splitlines() if (names := line.split())}
NAMES["hidden_size"].insert(0, "n_embed")  # BLOOM's older name wins where a config has both

# These fields, where they are set, add layers that are not worked out. Each is listed as not covered.
EXTRA_LAYERS = {
    "num_nextn_predict_layers": "the multi-token prediction layers",
    "num_mtp_layers": "the multi-token prediction layers",
    "mtp_num_hidden_layers": "the multi-token prediction layers",
    "hc_mult": "the hyper-connections",
    "hc_count": "the hyper-connections",
    "altup_num_inputs": "the AltUp projections",
    "laurel_rank": "the low-rank residual projections",
    "ple_layer_ids": "the projections of the n-gram embeddings",
    "adapter_reduction_factor": "the adapters",
    "use_prompt": "the prompt projections",
    "is_moe": "the experts that is_moe adds",
    "vision_config": "the vision model",
    "audio_config": "the audio model",
}
ALL_NAMES = {name for names in NAMES.values() for name in names} | set(EXTRA_LAYERS)
