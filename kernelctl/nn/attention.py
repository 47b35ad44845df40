"""This module runs the decode steps of a transformers model on `ops.attention_decode`.

It registers `kernelctl_sdpa` and `kernelctl_eager`, which hand every other call to the function they are named for.
"""

import inspect
import math
import re
import sys
from functools import cache
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from kernelctl import ops
from kernelctl.nn.call_memo import CallMemo
from kernelctl.nn.eligibility import DTYPES, CannotSwap, check_device, takes_call

_PREFIX = "kernelctl_"
_HEAD_SIZES = range(16, 257, 16)
_MAX_GROUP = 32  # query heads for each KV head
# Any other tensor that a model passes, such as a position bias, may change the result.
_KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")


class DecodeMemo(CallMemo):
    """A `DecodeMemo` holds the page tables that all the layers of one step share. It also marks a swapped layer."""


def is_attention(module: torch.nn.Module) -> bool:
    """Return whether a module computes attention, through transformers' registry or by itself."""
    is_named_so = type(module).__name__.endswith("Attention") and type(module).__module__.startswith("transformers")
    return uses_registry(module) or (is_named_so and not any(map(is_attention, module.children())))


def uses_registry(module: torch.nn.Module) -> bool:
    """Return whether a module's `forward` takes its attention function from transformers' registry."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def swap_attention(module: Any, model: PreTrainedModel | None) -> None:
    """Send a module's decode steps to the kernel. `model` is the innermost transformers model that holds it."""
    if not uses_registry(module) or not hasattr(module, "config"):
        raise CannotSwap("it does not use transformers' attention registry")
    if model is None:
        raise CannotSwap("it is not inside a transformers model")
    if not getattr(module, "is_causal", True):
        raise CannotSwap("it is not causal, so it has no decode step")
    original = str(module.config._attn_implementation).removeprefix(_PREFIX)
    _check_implementation(module, model, original)
    _check_heads(module)
    if model.dtype not in DTYPES:
        raise CannotSwap("the model is not in bfloat16 or float16")
    check_device(model.device)
    if not hasattr(model, "_kernelctl_steps"):
        model._kernelctl_steps = DecodeMemo(model)
    module._kernelctl_steps = model._kernelctl_steps
    module.config._attn_implementation_internal = _PREFIX + original


def _check_implementation(module: Any, model: PreTrainedModel, original: str) -> None:
    if original not in ("sdpa", "eager"):
        raise CannotSwap(f"it runs on {original}")
    source = sys.modules[inspect.unwrap(type(module).forward).__module__]
    if re.search(rf"_attn_implementation\s*(==|!=|in|not in)\s.*[\"']{original}[\"']", _text_of(source)):
        raise CannotSwap(f"the model's own code depends on its attention being {original}")
    # A model that can run on FlashAttention states all of its attention in the arguments that it passes.
    if original == "eager" and not (model._supports_flash_attn and hasattr(source, "eager_attention_forward")):
        raise CannotSwap("its eager attention may do more than its arguments say")
    if original == "sdpa" and getattr(module, "attn_logit_softcapping", None):
        raise CannotSwap('sdpa has no soft cap for prefill to match; load the model with attn_implementation="eager"')
    if "position_bias" in inspect.unwrap(type(module).forward).__code__.co_varnames:
        raise CannotSwap("it adds a position bias")
    if module.config.output_attentions:
        raise CannotSwap("the config asks for the attention weights")


@cache
def _text_of(source: Any) -> str:
    try:
        return inspect.getsource(source)
    except (OSError, TypeError):
        raise CannotSwap("its source cannot be read") from None


def _check_heads(module: Any) -> None:
    key_size = getattr(module, "qk_head_dim", None) or getattr(module, "head_dim", None)
    value_size = getattr(module, "v_head_dim", key_size)
    if key_size != value_size:
        raise CannotSwap(f"its keys have {key_size} elements and its values {value_size}")
    if key_size is not None and key_size not in _HEAD_SIZES:
        raise CannotSwap(f"its head size, {key_size}, is not a multiple of 16 up to 256")
    if getattr(module, "num_key_value_groups", 1) > _MAX_GROUP:
        raise CannotSwap(f"it has more than {_MAX_GROUP} query heads for each KV head")


def _sdpa(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **options: Any) -> Any:
    is_plain = not args and options.get("softcap") is None and options.get("s_aux") is None
    if is_plain and _is_decode_step(module, query, key, value, attention_mask, options):
        return _decode(module._kernelctl_steps, query, key, value, attention_mask, options), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)


def _eager(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **options: Any) -> Any:
    if not args and _is_decode_step(module, query, key, value, attention_mask, options):
        return _decode(module._kernelctl_steps, query, key, value, attention_mask, options), None
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = torch.where(attention_mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    # The config is shared, so this also serves layers that were left, whose classes may extend transformers'.
    sources = (sys.modules[kind.__module__] for kind in type(module).__mro__ if "forward" in kind.__dict__)
    original = next(each for each in sources if hasattr(each, "eager_attention_forward")).eager_attention_forward
    return original(module, query, key, value, attention_mask, *args, **options)


def _eager_mask(**arguments: Any) -> Any:
    """Return eager attention's additive mask, or for a decode step a boolean one, which cannot hide a bias."""
    if arguments["q_length"] == 1:
        return sdpa_mask(**arguments)
    return eager_mask(**arguments)


def _is_decode_step(module: Any, query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]) -> bool:
    """Return whether a call has one query token for each request, and asks for nothing that the kernel lacks."""
    if not hasattr(module, "_kernelctl_steps") or query.dim() != 4 or query.shape[2] != 1:
        return False
    (batch, heads, _, size), (_, kv_heads, length, _) = query.shape, key.shape
    if key.shape != value.shape or key.shape[0] != batch or key.shape[3] != size or batch == 0 or length == 0:
        return False
    if size % 16 or size > _HEAD_SIZES[-1] or heads % kv_heads or heads > _MAX_GROUP * kv_heads:
        return False
    if mask is not None and (mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1:] != (1, 1, length)):
        return False
    if options.get("dropout") or options.get("output_attentions"):
        return False
    if any(isinstance(each, torch.Tensor) and name not in _KNOWN_TENSORS for name, each in options.items()):
        return False
    return takes_call(query, [key, value])


def _decode(memo: DecodeMemo, query: Any, key: Any, value: Any, mask: Any, options: dict[str, Any]) -> Any:
    """Return the attention of one token for each request, as [batch, 1, heads, head size]."""
    batch, kv_heads, length, size = key.shape
    key, value = key.contiguous(), value.contiguous()
    lengths, page_table = _visible_tokens(memo, mask, key)
    if page_table is None:
        layout = "hnd"
    else:
        # Each token is a page. Those of one request's other heads are never named, so pages may overlap.
        shape, strides = (((batch - 1) * kv_heads + 1) * length, 1, kv_heads, size), (size, size, length * size, 1)
        layout, key, value = "nhd", key.as_strided(shape, strides), value.as_strided(shape, strides)
    scaling, sinks = options.get("scaling"), options.get("s_aux")
    out = ops.attention_decode(
        query[:, :, 0].contiguous(),
        key,
        value,
        lengths,
        page_table,
        layout=layout,
        q_scale=1.0 if scaling is None else scaling * math.sqrt(size),
        soft_cap=options.get("softcap"),
        sinks=None if sinks is None else sinks.detach().float(),
    )
    return out[:, None]


def _visible_tokens(memo: DecodeMemo, mask: Any, key: Any) -> Any:
    """Return how many tokens each request sees and, if there is a mask, a page table that lists them first."""
    batch, kv_heads, length, _ = key.shape
    values = memo.values()
    known = [] if values is None else values.setdefault("tables", [])
    for known_mask, known_key, tables in known:
        if known_mask is mask and known_key == (key.shape[:3], key.device):
            return tables
    if mask is None:
        tables = torch.full((batch,), length, dtype=torch.int32, device=key.device), None
    else:
        visible = mask[:, 0, 0].expand(batch, length)
        # A request's nth visible token is the first at which the running count reaches n.
        counts = visible.cumsum(1, dtype=torch.int32)
        ranks = torch.arange(1, length + 1, dtype=torch.int32, device=key.device).repeat(batch, 1)
        starts = torch.arange(batch, dtype=torch.int32, device=key.device)[:, None] * (kv_heads * length)
        tables = counts[:, -1].contiguous(), torch.searchsorted(counts, ranks, out_int32=True) + starts
    known.append((mask, (key.shape[:3], key.device), tables))
    return tables


AttentionInterface.register(_PREFIX + "sdpa", _sdpa)
AttentionInterface.register(_PREFIX + "eager", _eager)
AttentionMaskInterface.register(_PREFIX + "sdpa", sdpa_mask)
AttentionMaskInterface.register(_PREFIX + "eager", _eager_mask)
