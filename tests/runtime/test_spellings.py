"""Python takes a choice in any spelling that a workload does, and `preload` takes an epilogue."""

import numpy as np
import pytest
from support import to_device
from support.quantized import LAYER, gptq, write
from support.views import Interface

import kernelctl
from kernelctl import ops
from kernelctl.runtime.loading import built_in, open_store


@pytest.mark.parametrize(
    ("usual", "other"),
    [({}, {"rope": "none"}), ({}, {"rope": " None"}), ({}, {"layout": "NHD"}), ({"layout": "hnd"}, {"layout": "HND "})],
)
def test_attention_runs_the_same_launch_for_either_spelling(fake, usual, other):
    q, out = (to_device(np.zeros((1, 4, 64)), "f16") for _ in range(2))
    cache, lengths = to_device(np.zeros((1, 2, 4, 64)), "f16"), to_device([1], "i32")
    for options in (usual, other):
        assert ops.attention_decode(q, cache, cache, lengths, out=out, **options) is out
    assert fake.launches[0] == fake.launches[1]


def test_a_number_may_be_text_or_numpys(fake):
    x = to_device(np.ones((256, 128)), "bf16")
    assert [ops.quantize_fp8(x, block_rows=each)[1].shape for each in ("128", np.int64(128))] == [(2, 1)] * 2


def test_a_type_may_have_any_letter_case_or_a_librarys_name(fake):
    folder = write(*gptq(np.random.default_rng(0))[:2])
    assert [ops.read_quantized(folder, LAYER, dtype=each).problem["dtype"] for each in ("BF16", "bfloat16")] == [
        "bf16"
    ] * 2
    given = {"batch": 1, "length": 64, "heads": 4, "kv_heads": 1, "KV": "float8_e4m3fn"}
    assert kernelctl.load("attention_decode")._problem(given)["kv"] == "fp8"


def test_after_preloading_an_epilogue_its_first_call_loads_nothing(fake):
    ops.preload("gemm", dtype="f32", layout="nt", epilogue="b: row; relu(b + acc)")
    models = (model for table in open_store("gemm", [], None).tables for model in table.models)
    fitted = {entry.cubins for model in models if model.problem["dtype"] == "f32" for entry in model.entries}
    # None of the bf16 table's tensor-core configs is legal for f32.
    assert fake.calls.count("cuModuleLoadData") - len(fitted) < 10
    a, bias = to_device(np.ones((64, 64))), to_device(np.ones(64))
    fake.calls.clear()
    for row in (bias, Interface(bias, shape=(1, 64), strides=None)):
        assert ops.gemm(a, a, epilogue="relu(acc + bias)", bias=row).shape == (64, 64)
    assert fake.calls.count("cuLaunchKernelEx") == 2
    assert "cuModuleLoadData" not in fake.calls


def test_with_no_names_preload_takes_the_kernels_that_have_the_choices(monkeypatch):
    loaded = []
    monkeypatch.setattr(kernelctl.Kernel, "preload", lambda kernel, **_: loaded.append(kernel))
    ops.preload(head_size=64)
    ops.preload(epilogue="bias_gelu", dtype="F16")
    fused = [built_in(name, "bias_gelu") for name in ("gemm", "gemm_quant", "gemm_w8a8")]
    assert loaded == [built_in("attention_decode"), *fused]
    with pytest.raises(kernelctl.InputError, match="no built-in kernel takes head_size=40"):
        ops.preload(head_size=40)
    with pytest.raises(kernelctl.InputError, match="takes no text"):
        ops.preload("dequantize", epilogue="relu(acc)")
