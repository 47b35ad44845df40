"""Structs by value, whose layout the compiler checks, and the split-K example that takes one."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import H100, ROOT, copy_kernel, edit, sizes
from support.cpp import compile_cpp

from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.request import RequestBuilder
from kernelctl.errors import InputError
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import units_of

EXAMPLE = ROOT / "docs/examples/split_k"
NESTED = """
struct alignas(64) Map { char opaque[128]; };
struct Shape { int rows; bool wide; long long dims[2]; };
struct Params { const float* __restrict__ in; Shape shape; Map map; double scale; float* const out; };
extern "C" __global__ void f(int first, const __grid_constant__ Params p) { *p.out = *p.in * p.scale * first; }
"""


def build(folder):
    manifest = load_manifest(folder)
    [variant] = manifest.variants.values()
    return RequestBuilder().build(units_of(manifest, Candidate(variant, variant.default), {}, H100.target)[0])


def test_the_checks_pass_and_leave_the_cubin_as_it_is():
    unnamed = copy_kernel(EXAMPLE, args="struct(a, b, partial, i32(m), i32(n), i32(k), i32(SPLITS), f32(alpha), c)")
    assert build(EXAMPLE).image == build(unnamed).image


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("m, n, k;", "m, k, n;", "args gives n the offset 28"),
        ("float alpha;", "int alpha;", "args gives alpha as a float"),
        ("std::int32_t splits;", "short splits;", "args gives splits 4 bytes"),
        ("float alpha;", "float alpha, beta;", "the source has members that args lacks"),
        ("splits", "slices", 'has no member "splits"'),
        ("float alpha;", "flaot alpha;", 'identifier "flaot" is undefined'),
        ("multiply", "product", "no kernel named"),
    ],
)
def test_a_struct_of_the_right_size_and_the_wrong_layout_does_not_compile(old, new, message):
    kernel = copy_kernel(EXAMPLE)
    edit(kernel / "split_k.cu", old, new)
    failure = build(kernel)
    assert isinstance(failure, CompileFailure)
    assert message in failure.reason


def test_members_may_be_structs_arrays_and_tensor_maps():
    shape = "struct(rows=i32(m), wide=bool(1), dims=struct(i64(n), i64(k)))"
    launch = {"entry": "f", "grid": 1, "block": 1}
    launch["args"] = f"i32(m), struct(in_=a, shape={shape}, map=tiles, scale=f64(alpha), out=c)"
    kernel = copy_kernel(EXAMPLE, launches=[launch], tensor_maps={"tiles": {"tensor": "a", "box": [8, 8]}})
    (kernel / "split_k.cu").write_text(NESTED)
    assert not isinstance(build(kernel), CompileFailure), build(kernel)
    edit(kernel / "split_k.cu", "int rows;", "float rows;")
    assert "argument 2.shape: args gives rows as neither a pointer nor a float" in build(kernel).reason


@pytest.mark.parametrize("args", ["struct()", "struct(a, b=b)", "struct(a=a, a=b)", "struct(**a)"])
def test_a_struct_names_each_member_once_or_none(args):
    with pytest.raises(InputError, match=r"variants\.tiled\.args"):
        load_manifest(copy_kernel(EXAMPLE, args=args))


def test_the_examples_program_compiles_against_its_bundle(cli):
    cli("build", EXAMPLE, "--target", "sm90", "--out", "bundle")
    compile_cpp("-c", EXAMPLE / "call.cpp")
    assert Path("call.o").stat().st_size


@pytest.mark.gpu
def test_the_example_is_tuned_and_called_from_python_and_cpp():
    pytest.importorskip("torch")

    def output(*command):
        return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout

    output(sys.executable, "-m", "kernelctl", "tune", EXAMPLE, *sizes(m=64, n=64, k=16384), "--tables", "tables")
    output(sys.executable, "-m", "kernelctl", "build", EXAMPLE, "--tables", "tables", "--check", "--out", "bundle")
    compile_cpp("-O2", EXAMPLE / "call.cpp", "-l:libcuda.so.1", "-o", "call")
    for command in ([sys.executable, EXAMPLE / "call.py"], ["./call"]):
        assert output(*command).endswith("(exact): 0 wrong elements\n")
