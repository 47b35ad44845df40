"""These tests run built-in kernels on a GPU from a bundle, through Python and through its C++ header."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import to_device, to_host
from support.cpp import compile_cpp, load_library
from support.moe import SmallLayer
from support.w8a8 import Operand, within_bounds

from kernelctl.device.context import context_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("g++"), reason="needs g++"),
    pytest.mark.filterwarnings("ignore:.*using a config tuned for"),
]

CALLER = """
#define KERNELCTL_IMPLEMENTATION
#include "kernelctl.h"

extern "C" const char* call(const long* sizes, void** tensors, void* workspace) {{
    kernelctl::{kernel}_args args;
    {assignments}
    return kernelctl::{kernel}(args, nullptr, {{workspace, 1 << 26}}).message;
}}
"""


def bundled(kernel, sizes, tensors):
    """Build a bundle from the shipped tables, and return a function that calls the kernel in it from C++."""
    build = ["build", kernel, "--target", context_for().card.gpu.target, "--out", "bundle"]
    subprocess.run([sys.executable, "-m", "kernelctl", *build], check=True)
    lines = [f"args.{name} = sizes[{i}];" for i, name in enumerate(sizes)]
    lines += [f"args.{name} = static_cast<decltype(args.{name})>(tensors[{i}]);" for i, name in enumerate(tensors)]
    Path("caller.cpp").write_text(CALLER.format(kernel=kernel, assignments="\n    ".join(lines)))
    compile_cpp("-shared", "-fPIC", "caller.cpp", "-o", "caller.so")
    function, workspace = load_library("caller.so").call, to_device(np.ones(1 << 24))
    function.restype = ctypes.c_char_p

    def call(values, arrays):
        addresses = np.array([array._address for array in arrays])
        assert function(np.array(values).ctypes, addresses.ctypes, ctypes.c_void_p(workspace._address)) == b"ok"
        return to_host(arrays[-1])

    return call


def test_an_expert_layer(current_context, monkeypatch):
    sizes, tensors = ("m", "experts", "top_k", "hidden", "width"), ("x", "topk_ids", "topk_weights", "w1", "w2", "out")
    call, layer = bundled("moe", sizes, tensors), SmallLayer(np.random.default_rng(0), 8, 1040, 272)
    monkeypatch.setenv("KERNELCTL_BUNDLE", "bundle")
    weights = [to_device(*layer.tensors[name]) for name in ("w1", "w2")]
    for m in (1, 333):
        x, ids, routing = tokens = layer.tokens(m, 3)
        inputs = [to_device(x, "bf16"), to_device(ids, "i32"), to_device(routing), *weights]
        got = call([m, 8, 3, 1040, 272], [*inputs, to_device(x, "bf16")])
        assert layer.wrong_tokens(got, *layer.expected(*tokens)) == []
        assert np.array_equal(got, layer.run(*tokens))


def test_a_w8a8_gemm(current_context):
    call, rng = bundled("gemm_w8a8", "mnk", ("a", "a_scales", "b", "b_scales", "d")), np.random.default_rng(1)
    b = Operand.random(rng, 1192, 4112)
    for m in (3, 650):
        a = Operand.random(rng, m, 4112)
        got = call([m, 1192, 4112], [*a.on_device(), *b.on_device(), to_device(np.ones((m, 1192)), "bf16")])
        assert within_bounds(got, a, b)
