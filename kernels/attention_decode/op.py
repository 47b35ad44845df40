"""This module maps the arguments of `ops.attention_decode` to its kernel's."""

from typing import Any

from kernelctl.errors import InputError
from kernelctl.runtime.built_in_call import call_built_in


def attention_decode(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any,
    page_table: Any = None,
    *,
    layout: str = "nhd",
    typical_length: int | None = None,
    q_scale: float = 1.0,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    window: int | None = None,
    sinks: Any = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
    q_tokens: int = 1,
    tree_mask: Any = None,
    beams: int = 1,
    beam_sources: Any = None,
    rope: str | None = None,
    rope_table: Any = None,
    k_new: Any = None,
    v_new: Any = None,
    out: Any = None,
    lse: Any = None,
    stream: Any = None,
    workspace: Any = None,
    sms: int | None = None,
) -> Any:
    """Return the attention of each request's newest tokens over its KV cache. docs/attention.md has the options.

    `q` is [batch * q_tokens, heads, head_size]. The caches are [pages, page_size, kv_heads, head_size], with the middle
    two swapped for `layout="hnd"`; without a `page_table`, page i is the whole of request i. `lengths` are int32 on the
    device, and count the newest tokens. `typical_length` only selects the config.

    The result is `out`, or `(out, lse)` if `return_lse` is set or `lse` is given. Each is allocated if it is not given.
    """
    shape: tuple[int, ...] = getattr(k_cache, "shape", ())
    if len(shape) != 4:
        raise InputError(f"attention_decode: k_cache must be a GPU tensor with 4 axes, not {len(shape)}")
    if soft_cap is not None and not 0 < soft_cap < float("inf"):
        raise InputError(f"attention_decode: soft_cap must be positive and finite, not {soft_cap}")
    page_size, kv_heads = (shape[2], shape[1]) if _is(layout, "hnd") else (shape[1], shape[2])
    if typical_length is None:
        table_shape = getattr(page_table, "shape", ())
        typical_length = page_size * (table_shape[-1] if table_shape else 1)
    with_lse = return_lse or lse is not None
    appends = rope is not None and not _is(rope, "none")
    arguments = {
        "q": q,
        "k_append" if appends else "k_cache": k_cache,
        "v_append" if appends else "v_cache": v_cache,
        "lengths": lengths,
        "page_table": page_table,
        "sinks": sinks,
        "tree_mask": tree_mask,
        "beam_sources": beam_sources,
        "k_new": k_new,
        "v_new": v_new,
        "rope_table": rope_table,
        "out": out,
        "lse": lse,
        "q_scale": q_scale,
        "k_scale": k_scale,
        "v_scale": v_scale,
        "soft_cap": soft_cap,
        "length": typical_length,
        "kv_heads": kv_heads,
        "page_size": page_size,
        "q_tokens": q_tokens,
        "window": window,
        "beams": beams,
        "layout": layout,
        "paged": int(page_table is not None),
        "windowed": int(window is not None),
        "with_sinks": int(sinks is not None),
        "capped": int(soft_cap is not None),
        "with_lse": int(with_lse),
        "draft": "tree" if tree_mask is not None else "causal" if q_tokens != 1 else "none",
        "beam_search": int(beam_sources is not None),
        "rope": rope,
    }
    written = call_built_in("attention_decode", None, arguments, stream, workspace, sms)
    if not appends:
        return written
    return written[2:] if with_lse else written[2]  # after the two caches


def _is(value: Any, choice: str) -> bool:
    """Return whether a value spells a choice, as a workload may: in any letter case."""
    return str(value).strip().lower() == choice
