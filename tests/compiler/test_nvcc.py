"""These tests check that nvcc builds whole programs, whose cubins are cached and bundled as NVRTC's are."""

import json
import os
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import TESTS, to_device, to_host
from support.cli import Cli
from support.compiler import KERNEL, image, project
from support.cpp import compile_cpp, implementation

import kernelctl
from kernelctl.compiler import cache
from kernelctl.compiler.backends import nvcc
from kernelctl.compiler.request import RequestBuilder
from kernelctl.runtime.bundle import INDEX

PROGRAM = """
#include <cassert>
#include <vector>
namespace { __constant__ float weights[4]; }
namespace ns {
template <class T> __device__ T twice(T x) { return 2 * x; }
template <class T> __device__ T same(T x) { return x; }
template <class A, int N> struct Pair { A values[N]; };
namespace { template <class T, float (*F)(float)> __global__ void apply(float* y, const float* x) {
    __shared__ T kept[32];
    assert(x);
    *(volatile char*)&kept[threadIdx.x] = 1;
    y[threadIdx.x] = F(x[threadIdx.x]) + weights[1];
} }
}
static __global__ void __launch_bounds__(64) plain(float* y, int n) { *y = n; }
"""
HOST = "int main() { std::vector<float> v(1); plain<<<1, 1>>>(v.data(), 1); }\n"
APPLY = "ns::apply<float4, ns::twice<float>>"


def program(folder="project", entry=APPLY, **fields):
    return replace(project(folder, PROGRAM + HOST, compiler="nvcc", **fields), entry=entry)


@pytest.mark.parametrize(("entry", "facts"), [(APPLY, ((8, 8), 512, 0)), ("plain", ((8, 4), 0, 64))])
def test_a_kernel_is_found_in_a_whole_program(entry, facts):
    cubin = RequestBuilder().build(program(entry=entry))
    used = cubin.resources
    assert (used.param_sizes, used.static_shared, used.max_threads) == facts
    assert used.registers and cubin.kernel_count == 1


@pytest.mark.parametrize("entry", ["missing", "main", "ns::twice<float>"])
def test_what_is_no_kernel_is_refused(entry):
    assert RequestBuilder().build(program(entry=entry)).reason.startswith(f"no kernel named {entry}")


@pytest.mark.empty_cache
def test_a_cubin_is_the_same_from_any_folder_and_holds_no_path(monkeypatch, tmp_path):
    images = []
    for folder in ("original", "an other"):
        monkeypatch.setenv("KERNELCTL_CACHE", str(tmp_path / folder / "cache"))
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / folder))
        images.append(RequestBuilder(debug=True).build(program(folder, flags=("-G",))).image)
        assert not list(tmp_path.glob(f"{folder}/kernelctl-*"))
    assert images[0] == images[1]
    assert not any(os.fsencode(path) in images[0] for path in (tmp_path, nvcc.executable().parents[1]))


@pytest.mark.empty_cache
def test_a_header_outside_the_snapshot_makes_the_cached_cubin_stale(tmp_path):
    (header := tmp_path / "host/value.h").parent.mkdir()
    header.write_text("#define VALUE 1\n")
    unit = project(source="#include <value.h>" + KERNEL, flags=(f"-Xcompiler=-I{header.parent}",), compiler="nvcc")
    built, key = image(unit), RequestBuilder()(unit).key
    assert cache.fetch(key).image == built
    header.write_text("#define VALUE 22\n")
    assert cache.fetch(key) is None


@pytest.mark.empty_cache
def test_a_deadline_ends_the_compiler_and_removes_its_files(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    os.mkfifo(tmp_path / "never.h")
    unit = project(source=f'#include "{tmp_path}/never.h"' + KERNEL, compiler="nvcc")
    assert "timed out" in RequestBuilder(deadline=1).build(unit).reason
    assert not list(tmp_path.glob("kernelctl-*"))
    give_up = time.monotonic() + 30  # a killed process takes a moment to go
    while any(folder.startswith(f"{tmp_path}/kernelctl-") for folder in working_directories()):
        assert time.monotonic() < give_up
        time.sleep(0.05)


def working_directories():
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            yield str(link.readlink())


def test_struct_members_are_checked(cli):
    shutil.copytree(TESTS.parent / "docs/examples/split_k", "split_k")
    document = yaml.safe_load(Path("split_k/kernel.yaml").read_text())
    for variant in document["variants"].values():
        variant["compiler"] = "nvcc"
    Path("split_k/kernel.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
    cli("build", "./split_k", "--target", "sm90", "--out", "bundle")
    source = Path("split_k/split_k.cu")
    source.write_text(source.read_text().replace("struct Params {", "struct Params { void* added;"))
    assert "the source does not" in cli("build", "./split_k", "--target", "sm90", "--out", "bundle", status=1).stderr


MANIFEST = """
name: apply
problem: {n: int}
tensors: {x: "in f32[32]", y: "out f32[32]"}
reference: reference.py:expected
tolerance: exact
variants:
  main:
    compiler: COMPILER
    source: k.cu
    entry: ns::apply<{T}, {F}>
    params:
      T: ["ns::Pair<unsigned int, 2>", const float*]
      F: [ns::twice<float>]
    grid: 1
    block: 32
    args: y, x
"""


def write_kernel(compiler):
    project("apply", PROGRAM + HOST if compiler == "nvcc" else PROGRAM.replace("#include <vector>", ""))
    Path("apply/kernel.yaml").write_text(MANIFEST.replace("COMPILER", compiler))
    Path("apply/reference.py").write_text("def expected(x):\n    return {'y': 2 * x}\n")


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_types_and_functions_go_through_tables_and_bundles_with_their_compiler(cli, compiler):
    write_kernel(compiler)
    cli("tune", "./apply", "-p", "n=1", "--timing", "model", "--target", "sm90")
    [entry] = yaml.safe_load(Path("profiles/tables/sm90/apply.yaml").read_text())["entries"]
    assert entry["config"] == {"T": "ns::Pair<unsigned int, 2>", "F": "ns::twice<float>"}
    assert entry["compiler"].startswith(f"{compiler} ")
    cli("build", "./apply", "--check", "--out", "bundle")
    assert json.loads(Path("bundle", INDEX).read_text())["targets"]["sm90"]["compiler"] == entry["compiler"]
    answer = json.loads(cli("lookup", "apply", "-p", "n=1", "--bundle", "bundle", "--target", "sm90", "--json").stdout)
    assert (answer["config"], answer["stale"]) == (entry["config"], False)
    assert '"T=ns::Pair<unsigned int, 2> F=ns::twice<float>"' in Path("bundle/kernelctl.h").read_text()
    if compiler == "nvcc":
        compile_cpp("-fsyntax-only", implementation())
        write_kernel("nvrtc")
        assert "it was built with nvcc" in cli("build", "./apply", "--check", status=1).stderr


@pytest.mark.parametrize("value", ["ns::Pair<float", "float> x", "a; b", "f()", "a, b", "'a\"'", "a<b//>"])
def test_a_value_is_one_type_or_function_and_no_other_code(value):
    write_kernel("nvrtc")
    Path("apply/kernel.yaml").write_text(
        MANIFEST.replace("COMPILER", "nvrtc").replace("const float*", json.dumps(value))
    )
    with pytest.raises(kernelctl.InputError, match=r"params.T\[1\]"):
        kernelctl.load("./apply")


@pytest.mark.gpu
def test_a_kernel_with_internal_linkage_is_tuned_and_called(tmp_path):
    write_kernel("nvcc")
    on_gpu = Cli(False, tmp_path)
    on_gpu("tune", "./apply", "-p", "n=1")
    on_gpu("build", "./apply", "--check", "--out", "bundle")
    x = np.arange(32, dtype=np.float32)
    y = kernelctl.load("apply", bundle="bundle")(x=to_device(x, "f32"), n=1)
    assert np.array_equal(to_host(y), 2 * x)
