# A router's logits to each token's experts and their weights, as the moe kernel takes them.
format: 2
name: moe_route
problem:
  dtype: [bf16, f16, f32]
  scoring: [softmax, sigmoid, sqrtsoftplus]
  biased: [0, 1]
  bias_type: [f32, bf16, f16]
  tokens: int
  experts: int
  top_k: int
  groups: {type: int, default: 1}
  top_groups: {type: int, default: groups}
tensors:
  logits: {type: "in dtype[tokens, experts]", strides: [any, any]}
  bias: {type: "in bias_type[experts]", when: biased, fill: "normal(0, 0.05)"}
  ids: {type: "out i32[tokens, top_k]", strides: [any, 1]}
  weights: {type: "out f32[tokens, top_k]", strides: [any, 1]}
scalars:
  renormalize: {type: bool, default: true}
  scale: {type: float, default: 1}
let:
  group_size: experts // max(groups, 1)
  # The lanes of a warp that share a group.
  group_lanes: 32 if groups <= 1 else 16 if groups <= 2 else 8 if groups <= 4 else 4 if groups <= 8 else 2 if groups <= 16 else 1
require:
  - tokens <= 2**30: tokens are limited to 2^30
  - 1 <= groups <= 32 and experts % groups == 0: groups must be from 1 to 32, and divide the number of experts
  - 1 <= top_groups <= groups: top_groups must be from 1 to groups
  - 1 <= top_k <= min(32, top_groups * group_size): top_k must be from 1 to 32, and at most the number of experts that can be chosen
  - group_size <= 32 * group_lanes: there can be 1024 experts, counting the groups as the next power of two
  - not biased or top_groups == groups or group_size >= 2: with a bias, a group needs two experts
work:
  bytes: tokens * (experts * sizeof(dtype) + 8 * top_k)
reference: reference.py:route
tolerance: {relative: 1.0e-5, of_scale: 1.0e-7}
variants:
  warp:
    targets: sm80+
    source: route.cu
    entry: moe_route
    params:
      WARPS: [1, 2, 4, 8]
    default: {WARPS: 4}
    grid: cdiv(tokens, WARPS)
    block: 32 * WARPS
    pdl: true
    args: >-
      struct(logits=logits, bias=bias, ids=ids, weights=weights, token_stride=i64(stride(logits, 0)),
      expert_stride=i64(stride(logits, 1)), ids_stride=i64(stride(ids, 0)), weights_stride=i64(stride(weights, 0)),
      tokens=i32(tokens), top_k=i32(top_k), groups=i32(groups), top_groups=i32(top_groups), group_size=i32(group_size),
      group_lanes=i32(group_lanes), scale=f32(scale), renormalize=bool(renormalize))
