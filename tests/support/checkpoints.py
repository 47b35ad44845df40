"""This helper writes checkpoints with tensors of any type, and gives the matrix that any weight stands for."""

import json
from pathlib import Path

import numpy as np

from kernelctl import ops
from kernelctl.device.host_arrays import decode
from kernelctl.kernels.checkpoints.files import TYPE_NAMES
from kernelctl.spec.dtypes import DTYPES
from support.quantized import matrix_of_weight

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save(modules, quantization=None, folder="checkpoint", file="model.safetensors", **config):
    """Write each module's tensors, and a config. The library cannot write NumPy arrays of the narrow floats."""
    header, body, types = {}, b"", {name: stored for stored, name in TYPE_NAMES.items()}
    for module, tensors in modules.items():
        for name, values in tensors.items():
            span = [len(body), len(body := body + values.tobytes())]
            header[f"{module}.{name}"] = {
                "dtype": types[values.dtype.name],
                "shape": values.shape,
                "data_offsets": span,
            }
    Path(folder).mkdir(parents=True, exist_ok=True)
    text = json.dumps(header).encode()
    Path(folder, file).write_bytes(len(text).to_bytes(8, "little") + text + body)
    Path(folder, "config.json").write_text(json.dumps({"quantization_config": quantization, **config}))
    return Path(folder)


def random_mxfp4(rng, *shape, exponents=(119, 125)):
    """Return blocks and scales in gpt-oss's layout, and the matrices of this shape that they stand for."""
    blocks = rng.integers(256, size=(*shape[:-1], shape[-1] // 32, 16), dtype=np.uint8)
    scales = rng.integers(*exponents, size=blocks.shape[:-1], dtype=np.uint8, endpoint=True)
    values = FP4[np.stack([blocks & 15, blocks >> 4], -1)] * 2.0 ** (scales[..., None, None] - 127.0)
    return blocks, scales, values.reshape(shape)


def matrix_of_mxfp4(data, n, k):
    """Return packed MXFP4 as [N, K], with the steps that a lane of the kernel takes."""
    blocks = data.reshape(len(data), -1, 4352)
    words = blocks[..., :4096].copy().view("<u4").reshape(*blocks.shape[:2], 4, 2, 8, 4, 2, 2)
    first, second = np.moveaxis(words.astype("u8"), -1, 0)
    sources = [first] * 3 + [second] * 3 + [first & 0x06030603 | second & 0xF9FCF9FC] * 2
    turned = [word << turn | word >> 32 - turn for word, turn in zip(sources, (0, 4, 10, 2, 6, 12, 8, 14), strict=True)]
    halves = (np.stack(turned, -1) & 0x81C081C0).astype("<u4").view("<u2")
    # The axes: panel, block, strip, vector, lane // 4, lane % 4, group in the vector, row // 8, column % 2, row % 2.
    values = decode(halves, DTYPES["bf16"]).astype("f8").reshape(*first.shape, 4, 2, 2) * 2.0**126
    values = values.transpose(0, 2, 4, 8, 1, 3, 6, 7, 5, 9).reshape(64 * len(data), -1)
    exponents = blocks[..., 4096:].reshape(*blocks.shape[:2], 64, 4).swapaxes(1, 2).reshape(len(values), -1)
    assert not values[n:].any()
    assert not values[:, k:].any()
    return (values * 2.0 ** (exponents.repeat(32, 1) - 127.0))[:n, :k]


def floats(bits, dtype):
    return decode(bits, DTYPES[dtype]).astype("f8")


def scaled(values, scales):
    """Return a matrix times its scales, which are for rows or for blocks."""
    n, k = values.shape
    return values * (scales if scales.shape == (n, 1) else scales.repeat(128, 0).repeat(128, 1)[:n, :k])


def matrix_of(weight):
    """Return any weight on the host as float64 [N, K], with its columns as they are stored."""
    if isinstance(weight, ops.QuantizedWeight):
        is_mxfp4 = weight.problem.get("weight_format") == "mxfp4"
        return matrix_of_mxfp4(weight.data, *weight.shape) if is_mxfp4 else matrix_of_weight(weight).T
    if isinstance(weight, ops.DenseWeight):
        return floats(weight.data, weight.dtype)
    return scaled(
        weight.data if weight.data.dtype == np.int8 else floats(weight.data, "e4m3"), weight.scales.astype("f8")
    )


def matrices_of(experts, hidden):
    """Return W1 and its bias with the gate's rows first, and W2 and its bias, for experts on the host."""
    packing, found = experts.packing, []
    width = packing.width if packing else experts.w2.shape[2]
    rows = np.arange(width if experts.gate_order == "none" else 2 * width)
    orders = {"interleaved": rows.reshape(-1, 2).T.ravel(), "up_first": np.roll(rows, width)}
    for name, n, k in (("w1", len(rows), hidden), ("w2", hidden, width)):
        data, scales, bias = (getattr(experts, name + part) for part in ("", "_scales", "_bias"))
        if packing is None:
            values = floats(data, experts.dtype if scales is None else "e4m3")
            values = values if scales is None else np.stack(list(map(scaled, values, scales)))
        elif packing.weight_type == "mxfp4":
            values = np.stack([matrix_of_mxfp4(each, n, k) for each in data])
        else:
            problem = {f"rows{bits}": 0 for bits in range(9)} | {f"rows{packing.weight_type[3]}": k + -k % 128}
            problem |= {"n": n, "k": k, "dtype": experts.dtype, "group": packing.group, "zeros": int(packing.zeros)}
            values = np.stack([matrix_of(ops.QuantizedWeight(each, None, None, problem)) for each in data])
        bias = np.zeros(values.shape[:2]) if bias is None else floats(bias, experts.dtype)
        if name == "w1" and experts.gate_order != "none":
            values = values[:, orders.get("interleaved" if packing else experts.gate_order, rows)]
            bias = bias[:, orders.get(experts.gate_order, rows)]
        found += [values, bias]
    return found
