"""This script times `read_quantized` on a layer with K = 4096 and N = 14336, read from the page cache."""

import json
import tempfile
import timeit
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from kernelctl.ops import read_quantized

K, N = 4096, 14336
rng = np.random.default_rng(0)


def words(*shape):
    return rng.integers(1 << 32, size=shape, dtype=np.uint32).view(np.int32)


def gptq(bits, act_order):
    groups = np.arange(K, dtype=np.int32) // 128
    tensors = {"qweight": words(K * bits // 32, N), "qzeros": words(K // 128, N * bits // 32)}
    tensors |= {"scales": np.ones((K // 128, N), "f2"), "g_idx": rng.permutation(groups) if act_order else groups}
    return tensors, {"bits": bits, "group_size": 128}


def awq():
    tensors = {"qweight": words(K, N // 8), "qzeros": words(K // 128, N // 8), "scales": np.ones((K // 128, N), "f2")}
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": 128}


def exl2():
    bits = np.repeat([5, 4, 3], [32, 64, 32])
    tensors = {"q_weight": words(bits.sum(), N), "q_scale": words(128, N // 8), "q_scale_max": np.ones(128, "f2")}
    tensors["q_groups"] = np.column_stack([bits, bits.cumsum() - bits]).astype("i2").ravel()
    return tensors | {"q_invperm": rng.permutation(K).astype("i4")}, {}


layers = {f"GPTQ, {bits} bits, act-order": gptq(bits, True) for bits in (2, 3, 4, 8)}
for name, (tensors, config) in (layers | {"GPTQ, 4 bits": gptq(4, False), "AWQ": awq(), "EXL2": exl2()}).items():
    with tempfile.TemporaryDirectory() as folder:
        save_file({f"layer.{key}": value for key, value in tensors.items()}, Path(folder, "model.safetensors"))
        Path(folder, "quantize_config.json").write_text(json.dumps(config))
        times = timeit.repeat(lambda: read_quantized(folder, "layer"), number=1, repeat=3)
        print(f"{name}: {np.median(times):.2f} s")
