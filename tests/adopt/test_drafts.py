"""These tests cover what `init --from` reads in a source, and what it drafts from that."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelctl.adopt.cuda.source import CudaSource
from kernelctl.adopt.draft.files import BuildSettings, Draft
from kernelctl.cli import main
from kernelctl.errors import InputError
from kernelctl.spec import yaml_text
from kernelctl.spec.manifest.reader import load_manifest

MATMUL = """
#include <torch/extension.h>
#define CEIL(a, b) (((a) + (b) - 1) / (b))
constexpr int TILE = 16;
constexpr int WARP_SIZE = 32;
template <typename T, int STEPS, bool ADD, std::enable_if_t<std::is_floating_point_v<T>, int> = 0>
__global__ void matmul(T* c, T* a, T* b, int m, int n, int k, int pitch, float alpha) {
    extern __shared__ char bytes[];
    const int row = blockIdx.y * TILE + threadIdx.y, column = blockIdx.x * TILE + threadIdx.x % WARP_SIZE;
    if (row >= m || column >= n) return;
    for (int i = 0; i < k; i += STEPS) c[row * pitch + column] += alpha * a[row * k + i] * b[i * n + column];
}
#define LAUNCH(steps) matmul<scalar_t, steps, true><<<grid, block, TILE * sizeof(scalar_t)>>>( \\
    z.data_ptr<scalar_t>(), x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), rows, columns, depth, columns, 0.5f)
void run(torch::Tensor z, torch::Tensor x, torch::Tensor y) {
    int rows = x.size(0), columns = y.size(1), depth = x.size(1);
    constexpr int kSteps = 2 * 2;
    assert(depth % kSteps == 0 && "a message");
    assert(depth % kSteps == 0);
    { dim3 block(1); }
    dim3 block(TILE, TILE), grid(CEIL(columns, block.x));
    grid.y = (rows + TILE - 1) / TILE;
#if 0
    LAUNCH(3);
#endif
    if (depth > 64) { LAUNCH(kSteps); } else { LAUNCH(1); }
}
"""
BODY = "{ y[blockIdx.x * blockDim.x + threadIdx.x] = 1; }"


def draft(text, entry=None):
    """Return the manifest that is drafted for a source, which is not compiled, and its variant."""
    Path("k").mkdir(exist_ok=True)
    Path("f.cu").write_text(text)
    source = CudaSource(text)
    for name, content in (
        Draft(source, source.kernel(entry), BuildSettings([])).files("k", Path("f.cu"), Path("k")).items()
    ):
        Path("k", name).write_text(content)
    load_manifest("k")
    manifest = yaml_text.load(Path("k/kernel.yaml"))
    return manifest, manifest["variants"]["main"]


def init(*args):
    result = CliRunner().invoke(main, ["init", "k", "--json", "--from", *args], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout), yaml_text.load(Path("k/kernel.yaml"))["variants"]["main"]


@pytest.mark.parametrize("text", [MATMUL, "\ufeff// é\r\n" + MATMUL.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_draft_follows_the_sources_own_launch(text):
    manifest, variant = draft(text)
    assert manifest["tensors"] == {"c": "inout f32[m, n]", "a": "in f32[m, k]", "b": "in f32[k, n]"}
    assert manifest["scalars"] == {"alpha": {"type": "float", "default": 0.5}}
    assert variant == {
        "source": "../f.cu",
        "entry": "matmul<float, {STEPS}, true>",
        "params": {"TILE": [8, 16, 32], "STEPS": {"values": [1, 4], "scope": "template"}},
        "default": {"TILE": 16, "STEPS": 4},
        "require": ["k % STEPS == 0"],
        "grid": "cdiv(n, TILE), cdiv(m, TILE)",
        "block": "TILE, TILE",
        "shared": "TILE * 4",
        "args": "c, a, b, i32(m), i32(n), i32(k), i32(n), f32(alpha)",
    }


@pytest.mark.parametrize(
    ("text", "block", "values"),
    [
        ("__global__ void __launch_bounds__(96, 2) f(float* y)", "96", None),
        ("#define MOST (2 * 32)\n__launch_bounds__(MOST) __global__ void f(float* y)", "64", None),
        ("template <int N = 64> __global__ void __launch_bounds__(2 * N) f(float* y)", "2 * N", [64]),
        ("__global__ void f(float* y)", "THREADS", [128, 256, 512, 1024]),
    ],
)
def test_with_no_launch_the_block_keeps_within_the_launch_bounds(text, block, values):
    _, variant = draft(text + BODY)
    assert str(variant["block"]) == block
    assert [each["values"] for each in variant.get("params", {}).values()] == [values] * bool(values)


def test_a_block_size_that_the_launcher_chooses_is_tuned_within_the_launch_bounds():
    host = "void run(float* y, int n) { const int threads = 64; f<<<(n + threads - 1) / threads, threads>>>(y, n); }"
    _, variant = draft(f"__global__ void __launch_bounds__(256) f(float* y, int size) {BODY} {host}")
    assert variant["params"] == {"threads": {"values": [64, 128, 256], "scope": "runtime"}}
    assert (variant["grid"], variant["block"]) == ("cdiv(size, threads)", "threads")


def test_explicit_instances_give_values_and_functions():
    _, variant = draft(f"""
        using real = double;
        template <class T> __device__ T twice(T x);
        template <class T, T (*F)(T), int WIDTH> __global__ void f(T* y) {BODY}
        template __global__ void f<real, twice<real>, 1 << 3>(real*);
        template __global__ void f<real, twice<real>, 2>(real*);""")
    assert (variant["entry"], variant["default"]["WIDTH"]) == ("f<real, twice<real>, {WIDTH}>", 8)
    assert "y: out f64[n]" in Path("k/kernel.yaml").read_text()


def test_shared_memory_may_be_a_struct_and_a_launch_may_go_through_a_variable():
    _, variant = draft(f"""namespace lib {{
        template <class T, int N, int PAD> struct Stages {{ T data[N + PAD]; }};
        template <int DEPTH> __global__ void f(float* y) {BODY}
        void run(float* y) {{
            constexpr int kDepth = 3, kPad = 1;
            auto* kernel = f<kDepth>;
            size_t bytes = sizeof(Stages<half, kDepth, kPad>);
            kernel<<<132, 128, bytes + 16>>>(y);
        }} }}""")
    assert (variant["grid"], variant["shared"]) == (132, "sizeof(lib::Stages<half, {DEPTH}, 1>) + 16")


STRUCTS = """
    struct P { const float* x; int n; };
    struct Outer { P inner; int steps[2]; float scale; };
    struct Made { int pitch, n; Made(int n, int pitch) : pitch(pitch), n(n) {} };
    template <class T> struct MadeOf { T pitch, n; MadeOf(T n, T pitch) : pitch(pitch), n(n) {} };
    __global__ void other(float* y, P p);
"""


def draft_passing(kind, host, argument, size="n"):
    """Return the draft of a kernel that takes a `kind`, and whose grid covers `size`."""
    launch = f"f<<<({size} + 255) / 256, 256>>>(y, {argument});"
    launcher = f"void run(float* y, const float* x, int n, int m, P given) {{ {host} {launch} }}"
    return draft(f"{STRUCTS} __global__ void f(float* y, {kind} p) {BODY} {launcher}")


@pytest.mark.parametrize(
    ("host", "argument", "size"),
    [
        ("", "P{x, n}", "n"),
        ("", "{x, n,}", "n"),
        ("", "(P){x, (int)n}", "n"),
        ("", "P{x, static_cast<int>(m)}", "m"),
        ("", "P{.x = x, .n = m}", "m"),
        ("", "{.n{n}}", "n"),
        ("P p{x, n};", "p", "n"),
        ("const P p = {x, n};", "p", "p.n"),
        ("auto p = P{.x = x, .n = n};", "p", "n"),
        ("P p; p.x = x; p.n = n;", "p", "n"),
        ("P p{x, m}; p.n = n; other<<<1, 1>>>(y, p);", "p", "n"),
        ("P p; memset(&p, 0, sizeof(p)); p.n = n; P copy = p;", "copy", "n"),
        ("", "given", "given.n"),
        ("int count = given.n;", "given", "count"),
    ],
)
def test_a_size_that_is_passed_in_a_struct_is_the_grids_size(host, argument, size):
    manifest, variant = draft_passing("P", host, argument, size)
    assert (manifest["problem"], manifest["tensors"]["y"]) == ({"n": "int"}, "out f32[n]")
    assert (variant["grid"], variant["args"]) == ("cdiv(n, 256)", "y, struct(x=x, n=i32(n))")


@pytest.mark.parametrize(
    ("host", "argument"),
    [
        ("", "Outer{{x, n}, {m, n}, 0.5f}"),
        ("P p{x, n}; Outer o{p}; o.inner = p; o.steps[0] = m; o.steps[1] = n; o.scale = 0.5f;", "o"),
        ("Outer o = {.steps = {m, n}, .scale = 0.5f}; o.inner.n = n;", "o"),
    ],
)
def test_sizes_and_scalars_are_followed_into_nested_members(host, argument):
    manifest, variant = draft_passing("Outer", host, argument)
    assert (list(manifest["problem"]), variant["grid"]) == (["n", "steps_0"], "cdiv(n, 256)")
    assert "steps=struct(i32(steps_0), i32(n))" in variant["args"]
    assert manifest["scalars"]["scale"]["default"] == 0.5


@pytest.mark.parametrize(
    ("kind", "host", "argument", "size"),
    [("int2", "", "make_int2(m, n)", "p_y"), ("dim3", "dim3 d(m, n, 1);", "d", "p_y"), ("int", "", "(int)n", "p")],
)
def test_a_size_is_followed_into_a_vector_and_through_a_cast(kind, host, argument, size):
    assert draft_passing(kind, host, argument)[1]["grid"] == f"cdiv({size}, 256)"


@pytest.mark.parametrize(
    ("kind", "host", "argument", "twins"),
    [
        ("P", "", "make_params(x, n)", "n"),
        ("P", "", "given", "n"),
        ("P", "", "P{x, 2 * n}", "n"),
        ("P", "P p{x, n}; fill(&p);", "p", "n"),
        ("P", "P p{x, n}; adjust(p);", "p", "n"),
        ("P", "P p{x, n}; p.n *= 2;", "p", "n"),
        ("P", "P p{x, n}; n /= 4;", "p", "n"),
        ("P", "P p; if (m) { p.n = n; }", "p", "n"),
        ("Made", "", "Made{n, m}", "pitch or n"),
        ("MadeOf<int>", "MadeOf<int> p{n, m};", "p", "pitch or n"),
    ],
)
def test_a_link_that_the_source_does_not_show_gets_a_todo(kind, host, argument, twins):
    assert draft_passing(kind, host, argument)[1]["grid"] == "cdiv(n_, 256)"
    assert f"  n_: int  # TODO: the launch uses this, and may pass it as {twins};" in Path("k/kernel.yaml").read_text()


def test_a_size_that_only_the_grid_has_needs_no_todo():
    manifest, _ = draft_passing("P", "", "P{x, n}", "m")
    assert list(manifest["problem"]) == ["n", "m"]
    assert "may pass it" not in Path("k/kernel.yaml").read_text()


def test_default_arguments_need_nothing_from_the_caller():
    manifest, variant = draft(f"""__global__ void f(
        float* y, int n = 8, float eps = 1e-5f, const float* bias = nullptr, long step = 0,
        uint2 pair = make_uint2(0, 0)) {BODY}""")
    assert variant["args"] == "y, i32(n), f32(eps), u64(0), i64(0), uint2(0, 0)"
    assert (manifest["problem"]["n"]["default"], manifest["scalars"]["eps"]["default"]) == (8, 1e-5)


def test_kernels_are_found_as_the_compiler_sees_them():
    kernels = CudaSource("""
        #define KERNEL(name) __global__ void name##_kernel(half* y) {}
        KERNEL(made)
        #if 0
        __global__ void skipped(float* y) {}
        #endif
        const char* text = R"(__global__ void quoted(float* y) {})";
        namespace a::b { namespace { __global__ auto hidden(const unknown_t* __restrict__ x) -> void {} } }
        template <int N> __global__ typename std::enable_if<(N > 1)>::type chosen(at::BFloat16 y[]) {}""").kernels()
    found = {name: [(p.type, p.dtype, p.stars, p.is_const) for p in each.parameters] for name, each in kernels.items()}
    assert found == {
        "made_kernel": [("__half", "f16", 1, False)],
        "a::b::hidden": [("unknown_t", None, 1, True)],
        "chosen": [("c10::BFloat16", "bf16", 1, False)],
    }


def test_undefined_values_in_any_case_become_tunables_and_types_do_not():
    Path("f.cu").write_text("__global__ void f(float* y) { y[block_size_x * tile_size_x] = 1;\n#if fast\n#endif\n}")
    made, variant = init("f.cu")
    assert (made["fault"], made["guessed"]) == (None, ["block_size_x", "tile_size_x"])
    assert list(variant["params"]) == ["block_size_x", "tile_size_x", "fast"]
    source = CudaSource("__global__ void f(float* y) { real* a; index i; y[tile] = helper(1); }")
    assert [name for name in ("index", "tile", "helper") if source.is_used_as_value(name)] == ["tile"]


def test_host_code_gets_nvcc_and_the_projects_headers_are_found():
    for folder in ("project/include", "project/src/kernels"):
        Path(folder).mkdir(parents=True)
    Path("project/include/one.h").write_text("#define ONE 1")
    text = '#include "one.h"\n#include <unistd.h>\n__global__ void f(float* y) { *y = ONE; }'
    Path("project/src/kernels/f.cu").write_text(text + "int main() { f<<<1, 1>>>(0); }")
    made, variant = init("project/src/kernels/f.cu")
    assert (made["fault"], variant["compiler"], variant["include"]) == (None, "nvcc", ["../project/include"])
    assert "unistd.h" in made["why_nvcc"]


def test_a_header_gives_way_to_the_file_that_instantiates_its_kernel():
    Path("lib").mkdir()
    Path("lib/f.cuh").write_text("template <int N> __global__ void f(float* y) { static_assert(N % 3 == 0); *y = N; }")
    Path("a_copy.cu").write_text("template <int N> __global__ void f(int* y) {} template __global__ void f<5>(int*);")
    Path("main.cu").write_text('#include "lib/f.cuh"\ntemplate __global__ void f<6>(float*);')
    made, variant = init("lib/f.cuh")
    assert (made["fault"], variant["source"], variant["params"]["N"]["values"]) == (None, "../main.cu", [6])


def test_an_error_that_nvcc_has_too_is_reported_for_nvrtc():
    Path("f.cu").write_text("__global__ void f(float* y) { *y = helper(); }")
    made, variant = init("f.cu")
    assert ('"helper" is undefined' in made["fault"], made["why_nvcc"], "compiler" in variant) == (True, None, False)


def test_small_vector_and_complex_types_have_the_sizes_that_the_kernel_takes():
    Path("f.cu").write_text("""#include <cuComplex.h>
        #include <cuda_bf16.h>
        struct Options { char shift; float4 scale; int steps[2]; };
        __global__ void f(cuComplex* y, const bool* mask, const float4* x,
                          cuComplex z, nv_bfloat162 pair, Options o) {}""")
    made, variant = init("f.cu")
    options = (
        "shift=i8(shift), scale=float4(scale_x, scale_y, scale_z, scale_w), steps=struct(i32(steps_0), i32(steps_1))"
    )
    assert variant["args"] == f"y, mask, x, float2(z_x, z_y), bfloat162(pair_x, pair_y), struct({options})"
    tensors = yaml_text.load(Path("k/kernel.yaml"))["tensors"]
    assert (made["fault"], [*tensors.values()]) == (None, ["out c64[shift]", "in bool[shift]", "in f32[shift, 4]"])


def test_a_string_in_a_python_file_is_copied_out_and_the_file_is_not_run():
    code = f"__global__ void f(float* y) {BODY}"
    Path("model.py").write_text(f"open('ran', 'w')\nload_inline(cuda_sources={code!r}, cpp_sources='void f();')")
    made, variant = init("model.py")
    assert (made["fault"], Path("k", variant["source"]).read_text(), Path("ran").exists()) == (None, code, False)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, len(MATMUL)), st.integers(0, 12), st.sampled_from(["", "(", ")", "<", ">>>", "{", "}", ",", "0"]))
def test_a_damaged_source_is_drafted_or_refused_clearly(start, length, filler):
    source = CudaSource(MATMUL[:start] + filler + MATMUL[start + length :])
    with suppress(InputError):
        assert "args: " in Draft(source, source.kernel(), BuildSettings([])).files("k", Path(), Path())["kernel.yaml"]
