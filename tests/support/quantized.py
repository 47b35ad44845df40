"""This helper writes small checkpoints and reads packed weights back, straight from the formats' definitions."""

import json
from pathlib import Path

import numpy as np

from kernelctl import ops
from kernelctl.device.host_arrays import decode
from kernelctl.kernels.gemm_quant.packing import WIDTHS, Layer
from kernelctl.spec.dtypes import DTYPES
from kernelctl.spec.manifest.reader import load_manifest
from support import rounded

LAYER = "model.layers.0.mlp.up_proj"


def stream(values, bits):
    """Return values packed into a bit stream that runs down each column."""
    planes = np.asarray(values, np.uint8)[:, None, :] >> np.arange(bits, dtype=np.uint8)[:, None] & 1
    planes = planes.reshape(-1, planes.shape[-1])
    planes = np.pad(planes, ((0, -len(planes) % 32), (0, 0)))
    return np.ascontiguousarray(np.packbits(planes, axis=0, bitorder="little").T).view("<i4").T.copy()


def gptq(rng, k=256, n=64, bits=4, group_size=128, sym=False, desc_act=False, version="gptq"):
    """Return a layer's tensors, its config, and W in float64 as [K, N]. `awq` and `exl2` return the same."""
    groups = np.arange(k) // (k if group_size == -1 else group_size)
    groups, shape = rng.permutation(groups) if desc_act else groups, (groups[-1] + 1, n)
    codes = rng.integers(1 << bits, size=(k, n))
    zeros = np.full(shape, 1 << (bits - 1)) if sym else rng.integers(1, 1 << bits, size=shape)
    scales = (rng.uniform(0.5, 2, shape) / (1 << bits)).astype(np.float16)
    tensors = {"qweight": stream(codes, bits), "qzeros": stream((zeros - (version == "gptq")).T, bits).T}
    tensors |= {"scales": scales, "g_idx": groups.astype(np.int32)}
    config = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act, "checkpoint_format": version}
    return tensors, config | {"quant_method": "gptq"}, (codes - zeros[groups]) * scales[groups].astype("f8")


def awq(rng, k=256, n=64, group_size=128):
    def along_n(values):
        return stream(values.reshape(len(values), -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(values.shape).T, 4).T

    groups, shape = np.arange(k) // group_size, (k // group_size, n)
    codes, zeros = rng.integers(16, size=(k, n)), rng.integers(16, size=shape)
    scales = (rng.uniform(0.5, 2, shape) / 16).astype(np.float16)
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "GEMM"}
    tensors = {"qweight": along_n(codes), "qzeros": along_n(zeros), "scales": scales}
    return tensors, config, (codes - zeros[groups]) * scales[groups].astype("f8")


def exl2(rng, groups=((8, 32), (6, 128), (5, 64), (4, 128), (4, 128), (3, 32), (2, 64), (2, 32)), n=64):
    """Return an EXL2 layer. `groups` has each group's width and rows."""
    codes = [rng.integers(1 << bits, size=(rows, n)) for bits, rows in groups]
    words = [stream(values, bits) for values, (bits, _) in zip(codes, groups, strict=True)]
    starts = np.cumsum([0] + [len(part) for part in words[:-1]])
    roots = rng.integers(16, size=(len(groups), n))
    largest = np.array([rng.uniform(0.5, 2) / (1 << bits) for bits, _ in groups], np.float16)
    scales = ((roots + 1) ** 2 * (largest.astype("f8") / 256).astype("f2").astype("f8")[:, None]).astype("f2")
    stored = np.concatenate(
        [(q - (1 << (bits - 1))) * s.astype("f8") for q, s, (bits, _) in zip(codes, scales, groups, strict=True)]
    )
    inverse = rng.permutation(len(stored))
    tensors = {"q_weight": np.concatenate(words), "q_scale": stream(roots.T, 4).T, "q_scale_max": largest}
    tensors["q_groups"] = np.column_stack([[bits for bits, _ in groups], starts]).astype(np.int16).ravel()
    tensors["q_invperm"] = inverse.astype(np.int32)
    return tensors, {"quant_method": "exl2", "bits": 4.25}, stored[inverse]


def write(tensors, config, folder="checkpoint", file="model.safetensors"):
    from safetensors.numpy import save_file

    Path(folder).mkdir(exist_ok=True)
    save_file({f"{LAYER}.{name}": np.ascontiguousarray(value) for name, value in tensors.items()}, Path(folder) / file)
    Path(folder, "config.json").write_text(json.dumps({"quantization_config": config}))
    return Path(folder)


def random_layer(rng, n=None, most_groups=12):
    """Return a layer of any widths and group sizes, with or without zero points, a permutation and a bias."""
    n, count = n or int(rng.integers(1, 200)), int(rng.integers(1, most_groups))
    bits = rng.choice(rng.choice(WIDTHS, rng.integers(1, 5)), count)
    sizes = rng.choice([[128], [64, 256], [32, 128], [7, 16, 100]][rng.integers(4)], count)
    groups, inputs = np.arange(count).repeat(sizes), np.arange(sizes.sum())
    if rng.random() < 0.5:
        groups, inputs = rng.permutation(groups), rng.permutation(inputs)
    else:
        bits = np.sort(bits)[::-1]
    codes = rng.integers(1 << bits[groups, None], size=(len(groups), n)).astype(np.uint8)
    zeros = rng.integers(1 << bits[:, None], size=(count, n)).astype(np.uint8) if rng.random() < 0.5 else None
    scales = (rng.uniform(0.5, 2, (count, n)) / (1 << bits[:, None])).astype(np.float16)
    return Layer(codes, groups, inputs, bits, scales, zeros, rng.normal(size=n) if rng.random() < 0.5 else None)


def matrix_of_layer(layer, dtype):
    """Return the weights as [K, N], with the scales rounded to `dtype` and the products unrounded."""
    zeros = 1 << (layer.bits[:, None] - 1) if layer.zeros is None else layer.zeros
    stored = (layer.codes.astype(int) - zeros[layer.groups]) * rounded(layer.scales, dtype)[layer.groups]
    return stored[np.argsort(layer.inputs)]


def matrix_of_weight(weight):
    """Return the weights as [K, N] from the packed bytes, by the layout in docs/quantized.md."""
    problem, start, blocks = weight.problem, 0, []
    groups = 128 // problem["group"]
    row, column = np.mgrid[:128, :64]
    lane = column % 16 // 2 * 4 + row % 8 // 2
    for bits in [width for width in WIDTHS for _ in range(problem[f"rows{width}"] // 128)]:
        block = weight.data[:, start : start + 1024 * bits + 64 * groups * (2 + problem["zeros"])]
        start += block.shape[1]
        words, vector, codes = block[:, : 1024 * bits].copy().view("<u4"), 2 if bits % 2 else 4, 0
        for bit in range(bits):
            word, shift = divmod((row // 8 * 2 + column % 2) * bits + bit, 16)
            index = column // 16 * 64 * bits + (word // vector * 32 + lane) * vector + word % vector
            codes += (words[:, index] >> (row % 2 * 16 + shift) & 1) << bit
        table, entry = block[:, 1024 * bits :], row // problem["group"] * 64 + column
        scales = decode(
            table[:, : 128 * groups].copy().view(DTYPES[problem["dtype"]].storage), DTYPES[problem["dtype"]]
        )
        zeros = table[:, 128 * groups + entry] if problem["zeros"] else 1 << (bits - 1)
        blocks.append(np.hstack(list((codes - zeros) * scales[:, entry].astype("f8"))))
    assert start == weight.data.shape[1]
    stored = np.concatenate(blocks)[:, : problem["n"]]
    order = np.arange(len(stored)) if weight.order is None else weight.order
    real = (order >= 0) & (order < problem["k"])
    assert not stored[~real].any()
    assert sorted(order[real]) == list(range(problem["k"]))
    return stored[real][np.argsort(order[real])]


GEMM_QUANT, DEQUANTIZE = load_manifest("gemm_quant"), load_manifest("dequantize")


def operands(rng, m, dtype, **options):
    """Return X, the weight on the GPU, its 16-bit matrix as [K, N], and the product."""
    layer = random_layer(rng, **options)
    x, matrix = rounded(rng.normal(size=(m, len(layer.codes))), dtype), rounded(matrix_of_layer(layer, dtype), dtype)
    want = x @ matrix + (0 if layer.bias is None else rounded(layer.bias, dtype))
    return x, ops.QuantizedWeight.from_layer(layer, dtype).cuda(), matrix, want


def random_packing(rng, variant=None):
    widths = {f"rows{bits}": 128 * rng.randint(1, 6) for bits in rng.sample([8, 6, 5, 4, 4, 3, 2], rng.randint(1, 4))}
    rows, permuted = sum(widths.values()), rng.randint(0, 1)
    values = {"n": rng.randint(1, 700), "k": rows - rng.choice([0, 8, 72, 101]), "rows": rows, "permuted": permuted}
    values["n"] += -values["n"] % 8 if variant == "wgmma_staged" else 0  # which stores whole vectors
    return values | widths | {"group": rng.choice([32, 64, 128]), "zeros": rng.randint(0, 1)}
