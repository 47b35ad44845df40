"""This module maps the arguments of `ops.attention_decode` to its kernel's."""

from typing import Any

from kernelctl.errors import InputError
from kernelctl.runtime.built_in_call import call_built_in
from kernelctl.runtime.interop import is_torch


def attention_decode(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    lengths: Any = None,
    page_table: Any = None,
    *,
    page_indptr: Any = None,
    page_indices: Any = None,
    last_page_lengths: Any = None,
    layout: str = "nhd",
    typical_length: int | None = None,
    q_scale: Any = 1.0,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    window: int | None = None,
    sinks: Any = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
    q_tokens: int | None = None,
    query_starts: Any = None,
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
    device, and count the newest tokens. `typical_length` only selects the config. FlashInfer's `page_indptr`,
    `page_indices` and `last_page_lengths` may take the place of `lengths` and `page_table`. A scale is a number, or an
    f32 tensor on the device with one element or one for each KV head.

    The result is `out`, or `(out, lse)` if `return_lse` is set or `lse` is given. Each is allocated if it is not given.
    """
    shape: tuple[int, ...] = getattr(k_cache, "shape", ())
    if len(shape) != 4:
        raise InputError(f"attention_decode: k_cache must be a GPU tensor with 4 axes, not {len(shape)}")
    if soft_cap is not None and not 0 < soft_cap < float("inf"):
        raise InputError(f"attention_decode: soft_cap must be positive and finite, not {soft_cap}")
    page_size, kv_heads = (shape[2], shape[1]) if _is(layout, "hnd") else (shape[1], shape[2])
    csr = page_indptr is not None or page_indices is not None or last_page_lengths is not None
    if csr and (page_indptr is None or page_indices is None or last_page_lengths is None):
        raise InputError("attention_decode: a CSR page table needs page_indptr, page_indices and last_page_lengths")
    if csr and beam_sources is not None:
        raise InputError("attention_decode: beam search cannot be combined with a CSR page table")
    if not csr and lengths is None:
        raise InputError("attention_decode: lengths is missing")
    if query_starts is not None and q_tokens is None:
        raise InputError("attention_decode: query_starts needs q_tokens, the most query tokens that a request has")
    if typical_length is None and csr:
        typical_length = page_size * _extent(page_indices, 0) // max(_extent(last_page_lengths, 0), 1)
    elif typical_length is None:
        typical_length = page_size * _extent(page_table, -1)
    q_tokens = 1 if q_tokens is None else q_tokens
    paged = csr or page_table is not None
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
        "soft_cap": soft_cap,
        "length": typical_length,
        "kv_heads": kv_heads,
        "page_size": page_size,
        "q_tokens": q_tokens,
        "window": window,
        "beams": beams,
        "layout": layout,
        "paged": int(paged),
        "windowed": int(window is not None),
        "with_sinks": int(sinks is not None),
        "capped": int(soft_cap is not None),
        "with_lse": int(with_lse),
        "draft": "tree" if tree_mask is not None else "causal" if q_tokens != 1 or query_starts is not None else "none",
        "beam_search": int(beam_sources is not None),
        "rope": rope,
    }
    # The rest are added only when they are used, since every argument costs each call some time.
    if paged and page_size == 1:
        arguments["token_pages"] = 1
    if csr:
        arguments.update(csr=1, page_indptr=page_indptr, page_indices=page_indices, last_page_lengths=last_page_lengths)
    if query_starts is not None:
        arguments.update(ragged_q=1, query_starts=query_starts, queries=_extent(q, 0))
    for name, scale in (("q_scale", q_scale), ("k_scale", k_scale), ("v_scale", v_scale)):
        if isinstance(scale, (float, int)) or not _is_tensor(scale):
            arguments[name] = scale
        else:
            arguments[f"{name}s"], arguments[f"with_{name}s"] = scale, 1
    written = call_built_in("attention_decode", None, arguments, stream, workspace, sms)
    if not appends:
        return written
    return written[2:] if with_lse else written[2]  # after the two caches


def _extent(tensor: Any, axis: int) -> Any:
    """Return the extent of a tensor's first or last axis, or 1 if it has none."""
    shape = getattr(tensor, "shape", ())
    return shape[axis] if shape else 1


def _is_tensor(value: Any) -> bool:
    return is_torch(value) or hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def _is(value: Any, choice: str) -> bool:
    """Return whether a value spells a choice, as a workload may: in any letter case."""
    return str(value).strip().lower() == choice
