"""This module lets a whole model run on the fake driver. Each call is checked as usual, and torch computes it."""

import re
from functools import cache
from types import SimpleNamespace

import torch
from torch.nn import functional

from kernelctl.files import KERNELS as FOLDER
from kernelctl.kernels.epilogue.specialize import spelled_out
from kernelctl.nn import eligibility, loading, quantized
from kernelctl.runtime import built_in_call, kernel
from kernelctl.runtime.loading import open_store
from support.checkpoints import matrix_of_mxfp4
from support.quantized import matrix_of_weight

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu() ** 2,
}
_unpacked = {}


def on_the_cpu(monkeypatch):
    """Make kernelctl.nn take the CPU for a GPU."""
    for module in (eligibility, loading, quantized):
        monkeypatch.setattr(module, "DEVICE_TYPE", "cpu")


def watch_calls(monkeypatch, computes):
    """Return a list that gets the kernel and the arguments of each call. With `computes`, torch does the work."""
    calls = []
    _unpacked.clear()

    @cache
    def watched(name, text=None):
        real = kernel.Kernel(_store(name, text))

        def run(arguments, *options):
            result = real._run(arguments, *options)
            given = {key: value for key, value in arguments.items() if value is not None}
            calls.append((name, given))
            if computes:
                with torch.autocast("cpu", enabled=False):
                    KERNELS[name](Arguments(given), *[text] * bool(text))
            return result

        return SimpleNamespace(_run=run, _manifest=real._manifest)

    monkeypatch.setattr(built_in_call, "built_in", watched)
    if computes:
        monkeypatch.setattr(kernel.Kernel, "_launch", lambda self, call, *rest: call.case.check_contract())
    return calls


@cache
def _store(name, text=None):
    """Return a kernel's manifest and tables, which take longer to read than most of these tests take to run."""
    return open_store(FOLDER / name, [], None, text)


class Arguments(dict):
    def __getattr__(self, name):
        return self.get(name)


def finish(a, acc, out, text):
    """Store the sums, through the epilogue if there is one. Its last expression is Python, with at most a bias."""
    if text is not None:
        inputs = {name: value.float() for name, value in a.items() if name in ("x0", "bias") and not a.biased}
        names = {**ACTIVATIONS, "acc": acc, **inputs}
        if out.shape[-1] != acc.shape[-1]:
            names["gate"], names["up"] = (acc + sum(inputs.values())).chunk(2, -1)
        acc = eval(re.split("[;=\n]", spelled_out(text).strip())[-1], names)
    out.copy_(acc)


def gemm(a, text=None):
    finish(a, a.a.float() @ a.b.float().T, a.d, text)


def unpacked(data, problem, order=None):
    """Return a packed weight as [N, K]."""
    weight = SimpleNamespace(data=data.numpy(), order=None if order is None else order.numpy(), problem=problem)
    key = (
        weight.data.tobytes(),
        data.shape,
        problem["n"],
        problem["k"],
        None if order is None else weight.order.tobytes(),
    )
    if key not in _unpacked:
        _unpacked[key] = torch.from_numpy(matrix_of_weight(weight)).float().T
    return _unpacked[key]


def gates_first(matrix):
    return torch.cat([matrix[::2], matrix[1::2]])


def gemm_quant(a, text=None):
    matrix = unpacked(a.weight, a, a.order)
    acc = a.x.float() @ (gates_first(matrix) if a.y.shape[1] < len(matrix) else matrix).T
    finish(a, acc + (a.bias if a.biased else 0), a.y, text)


def scaled(values, scales):
    """Return values times scales that cover whole rows or 128 columns, and one row or 128."""
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, values.shape[axis]):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, values.shape[axis])
    return values.float() * scales


def quantize_fp8(a):
    a.scales.copy_(torch.stack([part.float().abs().amax(1) for part in a.x.split(128, 1)], 1).clamp(1e-4) / 448)
    a.q.copy_(scaled(a.x, 1 / a.scales))


def gemm_fp8(a, text=None):
    finish(a, scaled(a.a, a.a_scales) @ scaled(a.b, a.b_scales).T, a.d, text)


def quantize_w8a8(a):
    x, is_int = a.x.float(), a.q.dtype == torch.int8
    if not a.given:
        low, high = (x if a.per_row else x.view(1, -1)).aminmax(dim=1, keepdim=True)
        a.scales.copy_((high - low) / 255 if a.zero_points else high.maximum(-low) / (127 if is_int else 448))
        if a.zero_points:
            a.zeros.copy_((-128 - low / a.scales).round())
    x = x / (a.scale if a.given else a.scales) + ((a.zero_point if a.given else a.zeros) if a.zero_points else 0)
    a.q.copy_(x.round().clamp(-128, 127) if is_int else x.clamp(-448, 448))


def gemm_w8a8(a):
    sums = a.a.float() @ a.b.float().T - (a.a_zeros * a.b_sums if a.zero_points else 0)
    a.d.copy_(sums * a.a_scales * a.b_scales.T + (a.bias if a.biased else 0))


def attention_decode(a):
    for request, length in enumerate(a.lengths.tolist()):
        if a.paged:
            k, v = (each[a.page_table[request, :length].long(), 0].transpose(0, 1) for each in (a.k_cache, a.v_cache))
        else:
            k, v = a.k_cache[request, :, :length], a.v_cache[request, :, :length]
        q = a.q[request].float().unflatten(0, (len(k), -1))
        logits = q @ k.float().mT * a.q_scale / q.shape[-1] ** 0.5
        logits = a.soft_cap * torch.tanh(logits / a.soft_cap) if a.capped else logits
        logits = torch.cat([logits, a.sinks.view(len(k), -1, 1)], -1) if a.with_sinks else logits
        a.out[request] = (logits.softmax(-1)[..., :length] @ v.float()).flatten(0, 1)


def expert_weights(a):
    """Return W1 and W2 in fp32. A packed W1 is put in the order of its bias."""
    if a.packed_w1 is None:
        fp8 = a.fp8_w1 is not None
        return (scaled(a.fp8_w1, a.w1_scales), scaled(a.fp8_w2, a.w2_scales)) if fp8 else (a.w1.float(), a.w2.float())

    def matrix(data, n, k):
        if a.weight_type == "mxfp4":
            return torch.from_numpy(matrix_of_mxfp4(data.numpy(), n, k)).float()
        rows = {f"rows{bits}": 0 for bits in (2, 3, 4, 5, 6, 8)} | {f"rows{a.weight_type[-1]}": -(-k // 128) * 128}
        return unpacked(data, {**a, **rows, "n": n, "k": k})

    hidden, order = a.x.shape[1], gates_first if a.gate_order == "gate_first" else lambda matrix: matrix
    w1 = torch.stack([order(matrix(each, 2 * a.width, hidden)) for each in a.packed_w1])
    return w1, torch.stack([matrix(each, hidden, a.width) for each in a.packed_w2])


def moe(a):
    (w1, w2), ids = expert_weights(a), a.topk_ids.long()
    first = torch.einsum("tkih,th->tki", w1[ids], a.x.float()) + (a.w1_bias[ids] if a.w1_biased else 0)
    halves = {"gate_first": first.chunk(2, -1), "interleaved": (first[..., ::2], first[..., 1::2]), "none": (first, 1)}
    gate, up = halves[a.gate_order]
    if a.activation == "swiglu_oai":
        hidden = gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7)) * (up.clamp(-7, 7) + 1)
    else:
        hidden = ACTIVATIONS[a.activation](gate) * up
    second = torch.einsum("tkhi,tki->tkh", w2[ids], hidden) + (a.w2_bias[ids] if a.w2_biased else 0)
    a.out.copy_((second * a.topk_weights.float()[..., None]).sum(1))


KERNELS = {
    each.__name__: each
    for each in (gemm, gemm_quant, quantize_fp8, gemm_fp8, quantize_w8a8, gemm_w8a8, attention_decode, moe)
}
