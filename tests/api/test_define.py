"""`kernelctl.define` infers what is left out, and refuses what it cannot."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import to_device, to_host
from support.defined import TIMES, define_norm, define_times

import kernelctl
from kernelctl import InputError

VECTOR = {"tensors": {"x": "in f32[n]", "y": "out f32[n]"}, "grid": "cdiv(n, 64)", "block": 64}


def test_the_name_the_sizes_the_entry_and_the_args_are_inferred():
    manifest = define_norm()._manifest
    assert (manifest.name, manifest.sizes) == ("rms_norm", ("m", "n"))
    variant = manifest.document["variants"]["main"]
    assert (variant["entry"], variant["args"]) == ("rms_norm<{BLOCK}>", "y, x, w, i32(n)")
    assert variant["params"]["BLOCK"]["scope"] == "template"


@pytest.mark.parametrize("is_file", [False, True])
def test_a_kernel_can_be_called_before_it_is_tuned(any_driver, is_file):
    Path("my kernel.cu").write_text(TIMES)
    times = kernelctl.define("my kernel.cu" if is_file else TIMES, params={"MODE": range(1)}, **VECTOR)
    x = np.arange(100, dtype="f4")
    np.testing.assert_array_equal(to_host(times(x=to_device(x), alpha=3)), 3 * x)


def test_args_follow_template_types_structs_params_and_letter_case():
    source = """struct In { const float* x; long long N; };
    namespace a { template <class T, int U = 2> __global__ void f(T* y, In in, T gain, unsigned STEP) {} }"""
    kernel = kernelctl.define(
        source, "a::f<float>", params={"STEP": {"values": np.array([1, 2]), "scope": "runtime"}}, **VECTOR
    )
    assert kernel._manifest.document["variants"]["main"]["args"] == "y, struct(x=x, N=i64(n)), f32(gain), u32(STEP)"
    assert (kernel._manifest.name, list(kernel._manifest.scalars)) == ("f", ["gain"])


def test_a_rule_about_sizes_binds_callers_and_one_about_params_binds_configs():
    manifest = define_times(require=["n % 4 == 0", "n >= BLOCK"])._manifest
    assert [rule.condition.text for rule in manifest.require] == ["n % 4 == 0"]
    assert [rule.condition.text for rule in manifest.variants["main"].require] == ["n >= BLOCK"]


@pytest.mark.parametrize(
    ("source", "result", "problem", "relative"),
    [
        ("f32", "f32", {}, 1e-4),
        ("f32", "f64", {}, 1e-10),
        ("bf16", "f32", {}, 1.6e-2),
        ("f32", "e4m3", {}, 0.125),
        ("f32", "i32", {}, None),
        ("T", "T", {"T": "f16"}, 2e-3),
        ("T", "f32", {"T": "bf16"}, 1.6e-2),
        ("T", "f32", {"T": "f32"}, 1e-4),
    ],
)
def test_the_tolerance_suits_the_types(source, result, problem, relative):
    tensors = {"x": f"in {source}[n]", "y": f"out {result}[n]"}
    tolerance = define_times(tensors=tensors, problem={"T": ["bf16", np.float16, "f32"]})._manifest.tolerance["y"]
    assert (tolerance and tolerance.relative(problem)) == relative


def test_tensors_may_be_named_like_keys():
    tensors = {"source": "in f32[n]", "include": "out f32[n]"}
    assert list(define_times(tensors=tensors, args="include, source, f32(1), i32(n)")._manifest.tensors) == [*tensors]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gird": "n"}, "unknown key 'gird'; did you mean 'grid'"),
        ({"grid": lambda n: n}, "write it as an expression in text"),
        ({"reference": abs}, "pass a Python function to `kernelctl.tune`"),
        ({"grid": "cdiv(n, BLOKC)"}, "BLOKC"),
        ({"tensors": {"x": "f32[n]"}}, "expected a tensor such as"),
        ({"params": ["MODE"]}, "params: expected a mapping"),
        ({"source": "missing.cu"}, "no such file"),
        ({"source": 3}, "a path or CUDA code"),
        ({"entry": None, "params": None}, "as in 'times<MODE>'"),
        ({"args": None, "tensors": {"a": "in f32[n]", "y": "out f32[n]"}}, r"`float\* x` of times is none of the"),
        ({"args": None, "tensors": {"x": "in f32[k]", "y": "out f32[k]"}}, "`int n` of times is none of the sizes"),
    ],
)
def test_a_bad_definition_says_what_is_wrong(keys, message):
    with pytest.raises(InputError, match=message):
        define_times(**keys)


def test_importing_the_package_loads_none_of_this():
    program = "import sys, kernelctl; print(*{'numpy', 'rich', 'clang', 'kernelctl.api'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout == b"\n"
