"""This module derives how a mixture of experts routes its tokens, and what each expert computes."""

from kernelctl.adopt.models import expert_traits as traits
from kernelctl.adopt.models.config import HuggingFaceConfig
from kernelctl.adopt.models.layers import ExpertLayer, Routing, Uncovered

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_OAI_LIMIT, _OAI_ALPHA = 7, 1.702  # those of `swiglu_oai`


def routing(config: HuggingFaceConfig, choices: int, top_k: int) -> Routing | Uncovered:
    """Return the choice of `top_k` experts from the router's logits, or why `moe_route` cannot make it."""
    model_type = config.model_type
    if model_type in traits.OTHER_ROUTING:
        return Uncovered("routing", f"{model_type} chooses experts in a way of its own")
    is_sigmoid = model_type in traits.BIASED_SIGMOID | traits.PLAIN_SIGMOID
    scoring = (
        config["scoring_func"].text().lower() if "scoring_func" in config else "sigmoid" if is_sigmoid else "softmax"
    )
    method = config["topk_method"].text() if "topk_method" in config else ""
    biased = config.flag(
        "use_expert_bias", model_type in traits.BIASED_SIGMOID | traits.OTHER_BIASED or method == "noaux_tc"
    )
    groups = 1 if method == "greedy" else config.size("n_group", 0) or 1
    top_groups = config.size("topk_group", groups) if groups > 1 else 1
    return Routing(choices, top_k, scoring, biased, groups, top_groups, model_type in traits.FLOAT32_LOGITS)


def expert_layer(
    config: HuggingFaceConfig, held: int, choices: int, top_k: int, hidden: int, width: int, gated: bool
) -> ExpertLayer:
    """Return the layer that runs a rank's `held` experts as one call."""
    model_type = config.model_type
    stated = config["hidden_act"].text().lower() if "hidden_act" in config else "silu"
    activation = _ACTIVATIONS.get(stated, stated)
    limit = config.of_layer("swiglu_limit").number() if config.of_layer("swiglu_limit").value else 0
    alpha = config["swiglu_alpha"].number() if "swiglu_alpha" in config else 1
    if (limit, alpha) == (_OAI_LIMIT, _OAI_ALPHA):
        activation = "swiglu_oai"
    elif limit:
        activation += f" clamped at {limit:g}"
    if model_type in traits.NORM_AFTER_EXPERT:
        activation += " with a norm after each expert"
    is_interleaved = model_type in traits.INTERLEAVED_WITH_BIASES
    order = "none" if not gated else "interleaved" if is_interleaved else "gate_first"
    on_input = model_type in traits.WEIGHT_ON_INPUT
    return ExpertLayer(held, choices, top_k, hidden, width, activation, order, is_interleaved, on_input)
