"""NVRTC, the cubin cache, resource usage and occupancy."""

import importlib.metadata
import os
import random
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from cuda.pathfinder import locate_nvidia_header_directory
from support import edit, sizes, small_transpose
from support.compiler import key, project

from kernelctl.compiler import cache
from kernelctl.compiler.backends import nvrtc
from kernelctl.compiler.cache import CompileFailure
from kernelctl.compiler.occupancy import blocks_per_sm
from kernelctl.compiler.request import RequestBuilder
from kernelctl.compiler.standard_headers import STAND_INS
from kernelctl.errors import MachineError
from kernelctl.spec.plan import CompileUnit
from kernelctl.spec.target import find_target, targets
from kernelctl.worker import Worker, WorkerDied, WorkerTimeout

IMPORTS = f"""from pathlib import PosixPath
from {CompileUnit.__module__} import CompileUnit
from {RequestBuilder.__module__} import RequestBuilder
"""


@pytest.fixture
def cold_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNELCTL_CACHE", str(tmp_path / "cold"))
    return tmp_path / "cold"


@pytest.mark.skipif("CI" not in os.environ, reason="a developer may use a system toolkit")
def test_the_headers_come_from_wheels():
    assert [locate_nvidia_header_directory(name).found_via for name in ("cudart", "cccl")] == ["site-packages"] * 2


def test_the_key_covers_every_header_flag_and_the_compiler_but_no_path(monkeypatch):
    unit = project()
    keys = [
        key(unit),
        *(key(replace(unit, **c)) for c in ({"flags": ("-use_fast_math",)}, {"defines": ("A=1",)}, {"target": "sm80"})),
    ]
    assert key(project("moved/elsewhere")) == keys[0]
    edit(unit.folder / "sub/inner.h", "1", "2")
    keys.append(key(unit))
    monkeypatch.setattr(nvrtc, "version", lambda: "nvrtc 13.0.99")
    keys.append(key(unit))
    assert len(set(keys)) == len(keys)


def test_a_header_in_the_working_directory_is_not_found():
    Path("stray.h").write_text("")
    assert 'cannot open source file "stray.h"' in RequestBuilder().build(project(source='#include "stray.h"\n')).reason


def test_a_bom_and_crlf_give_the_same_cubin():
    unit = project()
    clean = RequestBuilder().build(unit)
    for path in unit.folder.rglob("*.*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert RequestBuilder().build(unit).image == clean.image


def test_a_macro_may_have_the_name_of_a_built_in_functions_parameter():
    unit = project(source="__global__ void k(int* out) { *out = mode + size; }", defines=("mode=1", "size=2"))
    assert RequestBuilder().build(unit).resources.registers > 0


def test_errors_keep_their_line_numbers_and_a_wrong_entry_is_named():
    unit = project(source="\n\noops", defines=("A=1", "B=2"))
    assert RequestBuilder().build(unit).reason.startswith("k.cu(3): error")
    assert RequestBuilder().build(replace(project(), entry="missing")).reason.startswith("no kernel named missing")
    clash = replace(project(source="__global__ void norm(float* x) {}"), entry="norm")
    assert "rename the kernel" in RequestBuilder().build(clash).reason


def test_concurrent_cold_builds_leave_one_whole_entry(cold_cache):
    unit = project()
    program = IMPORTS
    command = [sys.executable, "-c", f"{program}print(RequestBuilder().build({unit!r}).hash)"]
    builders = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert {builder.communicate()[0].strip() for builder in builders} == {cache.fetch(key(unit)).hash}
    assert len([path for path in cold_cache.rglob("*") if path.is_file()]) == 1


def test_a_builder_killed_while_writing_or_a_damaged_entry_costs_only_a_rebuild(cold_cache):
    unit = project()
    program = IMPORTS
    program += f"import os\nos.fsync = lambda _: os.kill(os.getpid(), 9)\nRequestBuilder().build({unit!r})"
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert cache.fetch(key(unit)) is None
    built = RequestBuilder().build(unit)
    [path] = cold_cache.rglob(key(unit))
    path.write_bytes(path.read_bytes()[:-1])
    assert cache.fetch(key(unit)) is None
    assert RequestBuilder().build(unit) == built


def test_a_worker_is_replaced_after_a_deadline_or_a_death():
    worker = Worker(__import__, "os")
    first = worker.call("getpid", deadline=60)
    with pytest.raises(WorkerTimeout):
        worker.call("read", worker.call("pipe", deadline=60)[0], 1, deadline=0.1)
    with pytest.raises(WorkerDied, match="exit status 3"):
        worker.call("_exit", 3, deadline=60)
    assert worker.call("getpid", deadline=60) != first
    worker.stop()


def test_an_unsupported_target_is_reported_before_any_build():
    with pytest.raises(MachineError, match=r"nvrtc 13\.0\.\d+ cannot build for sm999"):
        nvrtc.check_supports(replace(find_target("sm90"), name="sm999"))


@pytest.mark.parametrize("target", targets())
def test_resources_come_from_the_build(target):
    source = """
    __global__ void other(double* x) { __shared__ double s[9]; s[threadIdx.x] = *x; __syncthreads(); *x = s[1]; }
    __global__ void __launch_bounds__(1024) k(volatile float* x, char c, double d) {
        __shared__ float s[1000];
        float held[90];
        for (int i = 0; i < 90; ++i) held[i] = x[i];
        s[threadIdx.x] = c + d;
        __syncthreads();
        for (int i = 0; i < 90; ++i) x[i] = held[89 - i] + s[0];
    }"""
    used = RequestBuilder().build(replace(project(source=source), target=target)).resources
    assert (used.static_shared, used.max_threads, used.param_sizes, used.barriers) == (4000, 1024, (8, 1, 8), 1)
    assert 0 < used.registers <= 64
    assert used.spill_bytes > 0


def test_a_failed_static_assert_rejects_its_config_with_its_message(cli):
    kernel = small_transpose()
    edit(kernel / "transpose.cu", "// Each block", 'static_assert(TILE > 16, "tile [bold]too small");\n//')
    rows = cli("candidates", kernel, *sizes(m=9, n=9), "--target", "sm89", "--compile", "--json").json
    assert [row["reason"] for row in rows] == ["static assertion failed: tile [bold]too small"] * 2 + [None] * 2
    assert (rows[3]["shared_bytes"], rows[3]["spill_bytes"], rows[3]["occupancy"] > 0) == (32 * 33 * 4, 0, True)
    assert "tile [bold]too small" in cli("candidates", kernel, *sizes(m=9, n=9), "--target", "89", "--compile").stdout


def test_ptxas_notes_are_shown(cli):
    kernel = small_transpose(targets="sm90")
    edit(kernel / "transpose.cu", "// Each block", '#include "sm90/wgmma.cuh"\n//')
    misuse = """kc::shrink_registers<40>(); float acc[4]; kc::wgmma_fence();
    kc::wgmma<kc::bf16>(acc, kc::u64(m), n, false);
    kc::wgmma_commit(); *y = acc[0]; kc::wgmma_wait<0>(); printf("%f", acc[1]);"""
    edit(kernel / "transpose.cu", "__syncthreads();", misuse)
    options = [kernel, *sizes(m=9, n=9), "--target", "sm90", "--fast"]
    for text in (cli("candidates", *options, "--compile").stdout, cli("tune", *options, "--timing", "model").stderr):
        assert "instructions are serialized" in text
        assert "'setmaxnreg' ignored" in text


def test_debug_printing_and_asserts_compile_to_nothing_without_debug():
    source = '#include "common.cuh"\n__global__ void k(int* x) { CHECKS *x = 1; }'
    plain = project(source=source.replace("CHECKS", ""))
    checked = project("checked", source.replace("CHECKS", 'KC_ASSERT(x); KC_PRINT("at %p", x);'))
    assert RequestBuilder().build(checked).image == RequestBuilder().build(plain).image
    assert b"assertion failed" in RequestBuilder(debug=True).build(checked).image


def test_occupancy_matches_cuda_occupancy_h():
    Path("main.cpp").write_text("""
    #include <cstdio>
    #include <cuda_occupancy.h>
    int main() {
        cudaOccDeviceProp gpu;
        cudaOccFuncAttributes kernel;
        gpu.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024, gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
        gpu.warpSize = 32, gpu.sharedMemPerBlock = 49152, gpu.numSms = 100;
        kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
        for (size_t threads, shared; scanf("%d.%d %d %zu %zu %zu %d %zu %d", &gpu.computeMajor, &gpu.computeMinor,
                 &gpu.maxThreadsPerMultiprocessor, &gpu.sharedMemPerMultiprocessor, &gpu.sharedMemPerBlockOptin,
                 &threads, &kernel.numRegs, &shared, &kernel.numBlockBarriers) == 9;) {
            gpu.reservedSharedMemPerBlock = gpu.computeMajor >= 8 ? 1024 : 0;
            kernel.maxDynamicSharedSizeBytes = gpu.sharedMemPerBlockOptin;
            cudaOccDeviceState state;
            cudaOccResult result;
            if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads, shared)) return 1;
            printf("%d\\n", result.activeBlocksPerMultiprocessor);
        }
    }""")
    subprocess.run(["g++", f"-I{nvrtc.include_folders()[0]}", "main.cpp", "-o", "main"], check=True)
    rng, lines, ours = random.Random(0), [], []
    for target in list(targets().values()) * 1000:
        shared = rng.choice([0, rng.randint(0, 9000), rng.randint(0, target.card.max_shared)])
        kernel = (int(2 ** rng.uniform(0, 10)), rng.randint(8, 255), shared, rng.choice([0, 1, 1, rng.randint(2, 16)]))
        gpu = (target.capabilities[0], target.threads_per_sm, target.shared_per_sm, target.card.max_shared)
        lines.append(" ".join(map(str, gpu + kernel)))
        ours.append(blocks_per_sm(target, *kernel))
    theirs = subprocess.run(["./main"], input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    assert ours == list(map(int, theirs.split()))
    assert 0 in ours


@pytest.mark.skipif(not any(importlib.metadata.distributions(name="nvidia-cuda-crt")), reason="needs nvidia-cuda-crt")
def test_wmma_cooperative_groups_and_cub_work():
    source = """
    #include <cooperative_groups.h>
    #include <cub/block/block_reduce.cuh>
    #include <mma.h>
    __global__ void k(float* x) {
        nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sums;
        nvcuda::wmma::fill_fragment(sums, cub::BlockReduce<float, 32>().Sum(*x));
        cooperative_groups::this_thread_block().sync();
        nvcuda::wmma::store_matrix_sync(x, sums, 16, nvcuda::wmma::mem_row_major);
    }
    """
    built = RequestBuilder().build(project(source=source))
    assert not isinstance(built, CompileFailure), built.log


def test_the_common_standard_headers_work():
    includes = "".join(f"#include <{name}>\n" for name in [*STAND_INS, "cuda.h", "cuda_runtime.h"])
    kernel = """
    __global__ void k(uint32_t* x, std::int64_t n, size_t size) {
        static_assert(offsetof(float4, z) == 8 && std::clamp(7, 1, 2) == 2 && sizeof(CUtensorMap) == 128);
        static_assert(std::is_same_v<std::uint8_t, uint8_t> && std::numeric_limits<int>::max() == INT_MAX);
        assert(n < INT64_MAX);
        const std::array<float, 2> pair{std::sqrt(float(n * M_PI)), n ? FLT_MAX : n > 1 ? INFINITY : NAN};
        *x = std::get<0>(std::make_tuple(std::move(pair[size]), UINT32_MAX));
    }"""
    built = RequestBuilder().build(project(source=includes + kernel))
    assert not isinstance(built, CompileFailure), built.log
    assert built.resources.param_sizes == (8, 8, 8)


def test_a_cute_kernel_compiles_against_the_cutlass_wheel():
    try:
        headers = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs `pip install --no-deps nvidia-cutlass`")
    source = """
    #include <cute/tensor.hpp>
    __global__ void k(float* y, const float* x) {
        using namespace cute;
        const auto layout = make_layout(make_shape(Int<TILE>{}, _4{}));
        const auto from = make_tensor(make_gmem_ptr(x), layout);
        auto to = make_tensor(make_gmem_ptr(y), layout);
        copy(from(threadIdx.x, _), to(threadIdx.x, _));
    }"""
    built = RequestBuilder().build(project(source=source, include=(str(headers),), defines=("TILE=32",)))
    assert not isinstance(built, CompileFailure), built.log
    assert built.resources.param_sizes == (8, 8)
