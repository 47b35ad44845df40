"""This script rewrites the layers beside it, each with its format's own packer. test_checkpoints.py reads them.

Run it in an environment of its own, with torch, transformers, a C++ compiler, what GPTQModel needs to import, and
`pip install --no-deps auto-gptq==0.7.1 gptqmodel==7.7.0 autoawq==0.2.9 exllamav2==0.3.2`. It needs no GPU.

digests.json has the SHA-256 of each layer's weights, as fp16 of shape [K, N], from before they were packed.
"""

import ctypes
import hashlib
import importlib
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent
K, N, GROUP = 64, 32, 32


def module_alone(name):
    """Import a module without running its packages' __init__, which load models or build CUDA extensions."""
    top, *rest = name.split(".")
    folder = Path(sys.modules[top].__path__[0] if top in sys.modules else importlib.util.find_spec(top).origin)
    folder = folder if folder.is_dir() else folder.parent
    for depth in range(len(rest)):
        package = sys.modules.setdefault(".".join([top, *rest[:depth]]), ModuleType(top))
        package.__path__ = [str(folder.joinpath(*rest[:depth]))]
    return importlib.import_module(name)


def quantized_linear(bits, lowest_zero, act_order):
    """Return a linear layer whose weights lie on the grid, with scales of three significant bits."""
    groups = torch.arange(K) // GROUP
    groups = groups[torch.randperm(K)] if act_order else groups
    scales = torch.randint(4, 8, (N, K // GROUP)) / 2 ** (bits + 2)
    zeros = torch.randint(lowest_zero, 2**bits, scales.shape).float()
    zeros[::5, 0] = lowest_zero
    linear = torch.nn.Linear(K, N, bias=False, dtype=torch.half).requires_grad_(False)
    linear.weight.copy_((torch.randint(2**bits, (N, K)) - zeros[:, groups]) * scales[:, groups])
    return linear, scales, zeros, groups.int()


def gptq_config(bits, version):
    return {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": True, "checkpoint_format": version}


def auto_gptq():
    packer = module_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    for bits in (2, 3, 4, 8):
        linear, *grid = quantized_linear(bits, 1, True)  # it cannot store a zero point of 0
        packed = packer(bits, GROUP, K, N, False)
        packed.pack(linear, *grid)
        yield f"auto_gptq_{bits}", packed.state_dict(), gptq_config(bits, "gptq"), linear.weight.T


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for bits in (2, 3, 4, 8):
        linear, *grid = quantized_linear(bits, 0, True)
        packed = TorchLinear(bits, GROUP, False, True, K, N)
        packed.pack_original(linear, *grid)
        yield f"gptqmodel_v2_{bits}", packed.state_dict(), gptq_config(bits, "gptq_v2"), linear.weight.T
        convert_gptq_v2_to_v1_format_module(packed, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
        yield f"gptqmodel_v1_{bits}", packed.state_dict(), gptq_config(bits, "gptq"), linear.weight.T


def autoawq():
    packer = module_alone("awq.modules.linear.gemm").WQLinear_GEMM
    linear, scales, zeros, _ = quantized_linear(4, 0, False)
    packed = packer.from_linear(linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    config = module_alone("awq.models._config").AwqConfig(q_group_size=GROUP).to_transformers_dict()
    yield "autoawq", packed.state_dict(), config, linear.weight.T


def exl2_kernels():
    """ExLlamaV2 packs in CUDA. Its threads are independent, so its source runs on the CPU in loops."""
    source = (Path(sys.modules["exllamav2"].__path__[0]) / "exllamav2_ext/cuda/pack_tensor.cu").read_text()
    source = re.sub(r"(\w+(<\d>)?)<<<.*>>>(\(.*\));", r"LAUNCH(\1\3);", source.replace("#include", "//"))
    prelude = """
        #include <cstdint>
        #define __global__
        #define __device__
        #define __forceinline__
        #define DIVIDE(a, b) (((a) + (b) - 1) / (b))
        #define EACH(i, n) for (i.y = 0; i.y < n.y; ++i.y) for (i.x = 0; i.x < n.x; ++i.x)
        #define LAUNCH(call) { blockDim = threads; EACH(blockIdx, blocks) EACH(threadIdx, threads) call; }
        struct dim3 { int x, y; dim3(int x = 0, int y = 0) : x(x), y(y) {} } blockIdx, threadIdx, blockDim;
        using cudaStream_t = int;
    """
    with tempfile.TemporaryDirectory() as folder:
        text = prelude + re.sub(r"void (pack_\w+_cuda)", r'extern "C" void \1', source)
        subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", f"-o{folder}/p.so"], input=text.encode(), check=True)
        library = ctypes.CDLL(f"{folder}/p.so")

    def at(tensor):
        return ctypes.c_void_p(tensor.data_ptr())

    return SimpleNamespace(
        pack_rows_4=lambda a, b: library.pack_rows_4_cuda(0, at(a), at(b), *a.shape),
        pack_columns=lambda a, b, bits: library.pack_columns_cuda(0, at(a), at(b), len(a), *b.shape, bits),
        quantize_err=lambda *_: None,  # only picks how far to shrink the scales
    )


def exllamav2():
    module_alone("exllamav2.version")
    sys.modules["exllamav2.ext"] = SimpleNamespace(exllamav2_ext=exl2_kernels(), none_tensor=None)
    sys.modules["exllamav2.util"] = SimpleNamespace(list_live_tensors=None)
    theirs = module_alone("exllamav2.conversion.adaptivegptq")
    sizes = {8: 32, 6: 32, 5: 64, 4: 128, 3: 32, 2: 64}
    groups = [(8, 32), (6, 32), (5, 64), (4, 128), (3, 32), (3, 32), (2, 32)]
    parts = []
    for bits, rows in groups:
        weights, quantizer = torch.randn(rows, 40) * torch.rand(40) * 0.02, theirs.AdaptiveQuantizer(bits)
        quantizer.find_params(weights)
        codes = (weights / quantizer.scale + quantizer.qzero).round().clamp(0, quantizer.maxq)
        parts.append(
            (codes.short(), (codes - quantizer.qzero) * quantizer.scale, quantizer.qscale, quantizer.qscale_max)
        )
    codes, values, roots, largest = zip(*parts, strict=True)
    k = sum(rows for _, rows in groups)
    state = SimpleNamespace(rows=k, columns=40, group_size=sizes, device="cpu", invperm=torch.randperm(k))
    state.qweight, state.qscale, state.qscale_max = torch.cat(codes), torch.stack(roots), torch.stack(largest).half()
    state.qgroups = mock.Mock(to=lambda _: torch.tensor([[bits, 0] for bits, _ in groups], dtype=torch.short).ravel())
    state.layer = SimpleNamespace(bias=torch.ones(40, dtype=torch.half))
    tensors = theirs.AdaptiveGPTQ.pack(state, "", SimpleNamespace(scale_bits=4))
    yield "exllamav2", {name[1:]: value for name, value in tensors.items()}, {}, torch.cat(values)[state.invperm]


if __name__ == "__main__":
    torch.manual_seed(0)
    tensors, layers = {}, {}
    for packer in (gptqmodel, auto_gptq, autoawq, exllamav2):
        for name, own, config, matrix in packer():
            tensors |= {f"{name}.{key}": value.clone().contiguous() for key, value in own.items()}
            digest = hashlib.sha256((matrix.half() + 0).contiguous().numpy().tobytes()).hexdigest()
            layers[name] = {"config": config, "sha256": digest}
    save_file(tensors, HERE / "layers.safetensors")
    lines = [f"  {json.dumps(name)}: {json.dumps(layer)}" for name, layer in layers.items()]
    (HERE / "digests.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
