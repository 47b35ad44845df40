"""This module derives all the distinct layers of a decoder from its config."""

from kernelctl.adopt.models import fields, traits
from kernelctl.adopt.models.attention import attention_layers
from kernelctl.adopt.models.config import HuggingFaceConfig
from kernelctl.adopt.models.layer_kinds import has_experts, layer_count, layer_kind
from kernelctl.adopt.models.layers import UNREAD, Layer, Linear, Uncovered, per_rank
from kernelctl.adopt.models.mlp import dense_layers, expert_layers, is_gated
from kernelctl.adopt.models.recurrent import convolution_layers, recurrent_layers
from kernelctl.errors import InputError

_MLP_KINDS = ("mlp", "moe")


def decoder_layers(config: HuggingFaceConfig, tp: int = 1, expert_parallel: bool = False) -> list[Layer]:
    """Return the distinct layers on one rank, and the parts of the model that are left out."""
    config.size("hidden_size")  # a file that is no model's config fails here, on the plainest field
    configs = [config.for_layer(layer) for layer in range(layer_count(config))]
    kinds = [layer_kind(each) for each in configs]
    mlps_stand_alone = any(kind in _MLP_KINDS for kind in kinds)
    mixers: list[Layer] = []
    dense: list[Layer] = []
    experts: list[Layer] = []
    for each, kind in zip(configs, kinds, strict=True):
        if kind not in _MLP_KINDS:
            mixers += _token_mixer(each, kind, tp)
            if mlps_stand_alone or config.model_type in traits.NO_MLP:
                continue
        is_sparse = kind == "moe" or (kind != "mlp" and has_experts(each))
        if is_sparse:
            experts += expert_layers(each, tp, expert_parallel)
        if not is_sparse or config.model_type in traits.DENSE_BESIDE_EXPERTS:
            dense += dense_layers(each, tp)
    if expert_parallel and not experts:
        raise InputError("--expert-parallel: the model has no experts")
    layers = [*_extra_layers(config), *mixers, *dense, *experts, *_per_layer_inputs(config, len(configs), tp)]
    return list(dict.fromkeys([*layers, *_head(config, tp)]))


def _token_mixer(config: HuggingFaceConfig, kind: str, tp: int) -> list[Layer]:
    """Return the layers of the attention, or of what takes its place."""
    if config.model_type in traits.OTHER_ATTENTION:
        return [Uncovered(f"{config.model_type}'s own kind of attention or recurrence, with its projections", UNREAD)]
    if config.model_type in traits.MAMBA_BESIDE_ATTENTION:
        return attention_layers(config, "full", tp) + recurrent_layers(config, tp)
    if kind in ("full", "sliding", "chunked", "indexed"):
        return attention_layers(config, kind, tp)
    if kind == "linear":
        return recurrent_layers(config, tp)
    if kind == "conv":
        return convolution_layers(config, tp)
    return [Uncovered(f"attention of the kind {kind!r}", UNREAD)]


def _per_layer_inputs(config: HuggingFaceConfig, count: int, tp: int) -> list[Layer]:
    """Return the projections that give each of `count` layers an embedding of its own."""
    hidden, width = config.size("hidden_size"), config.size("hidden_size_per_layer_input", 0)
    if not width:
        return []
    inputs = per_rank(config, "hidden_size_per_layer_input", tp, count * width)
    return [
        Linear("per_layer_model_projection", inputs, hidden, inputs),
        Linear("per_layer_input_gate", width, hidden),
        Linear("per_layer_projection", hidden, width),
    ]


def _head(config: HuggingFaceConfig, tp: int) -> list[Layer]:
    """Return the vocabulary's projection, and the layers that change the width on the way in and out."""
    hidden = config.size("hidden_size")
    has_transform = config.model_type in traits.HEAD_TRANSFORM
    width = config.size("word_embed_proj_dim", config.size("embedding_size", hidden) if has_transform else hidden)
    vocabulary = config.size("output_vocab_size", 0) or config.size("vocab_size")
    layers: list[Layer] = []
    if width != hidden:
        layers.append(Linear("project_in", hidden, config.size("input_embedding_size", width), quantizable=False))
    if width != hidden or has_transform:
        layers.append(Linear("head transform", width, hidden, quantizable=False, per_request=True))
    return [*layers, Linear("lm_head", -(-vocabulary // tp), width, quantizable=False, per_request=True)]


def _extra_layers(config: HuggingFaceConfig) -> list[Layer]:
    """Return a note for each part that the config tells of and that is not worked out, and for each assumption."""
    names = [name for key, name in fields.EXTRA_LAYERS.items() if config[key].value]
    if config.model_type in traits.EXTRA_LAYERS:
        names.append(traits.EXTRA_LAYERS[config.model_type])
    if config.flag("is_encoder_decoder") or config["add_cross_attention"].value:
        names.append("cross-attention and any encoder")
    notes: list[Layer] = [Uncovered(name, UNREAD) for name in names]
    if not config.defaults:
        mlp = "a gated MLP" if is_gated(config) else "an MLP with no gate"
        reason = f"it is read from its fields alone, and taken to have {mlp} and no layers that they do not state"
        notes.append(Uncovered(f"what is particular to the unknown model type {config.model_type!r}", reason))
        if unknown := config.unknown_shape_fields():
            notes.append(Uncovered(f"the fields {', '.join(map(repr, unknown))}", "they may change the shapes"))
    return notes
