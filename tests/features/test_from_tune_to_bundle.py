"""These tests take the kernels of this folder through `tune`, `build`, a bundle and the C++ header."""

import ctypes
import runpy
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import FEATURES, H100, copy_kernel, edit, entry, to_device, to_host, write_table
from support.cpp import compile_cpp, fake_libcuda
from support.schemas import validator

import kernelctl
from kernelctl.build.bundled_kernel import compile_all, gather
from kernelctl.build.writer import write_bundle
from kernelctl.compiler.pool import CompilerPool
from kernelctl.device.context import context_for
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.tables.folders import find_tables

NAMES = ("echo", "squares", "block_sums", "center")
N = 1_000_003
CALLS = """
#define KERNELCTL_IMPLEMENTATION
#include "kernelctl.h"
using Int = std::int64_t;

extern "C" const char* echo(double* y, Int shift, double alpha) {
    kernelctl::echo_args args;
    args.y = y, args.n = 200, args.shift = shift, args.seed = Int(1) << 60, args.alpha = alpha, args.negate = true;
    return kernelctl::echo(args, nullptr).message;
}
extern "C" const char* block_sums(float* sums, const float* x, Int n, Int missing_rows) {
    kernelctl::block_sums_args args;
    args.sums = sums, args.x = x, args.n = n;
    if (kernelctl::block_sums_sums_rows(args, args.sums_rows).code != kernelctl::Code::ok) return "no rows";
    args.sums_rows -= missing_rows;
    return kernelctl::block_sums(args, nullptr).message;
}
extern "C" const char* center(float* y, const float* x, Int n, void* workspace, Int sms) {
    kernelctl::center_args args;
    args.y = y, args.x = x, args.n = n;
    kernelctl::Options options;
    options.workspace = workspace, options.workspace_bytes = 1 << 20, options.sms = sms;
    return kernelctl::center(args, nullptr, options).message;
}
"""
RECORD = """
std::string fake_take_record();
extern "C" const char* record() {
    static std::string kept;
    return (kept = fake_take_record()).c_str();
}
"""


def header_calls(gpu, on_fake_driver):
    """Build a bundle of all the kernels, and return a function that calls one of CALLS."""
    kernels = []
    for manifest in (load_manifest(FEATURES / name) for name in NAMES):
        write_table(manifest, [entry(manifest, {"n": 200}, gpu=gpu)])
        kernels.append(gather(manifest, find_tables(manifest, [Path("tables")]), [gpu.target], [], False))
    with CompilerPool(1) as pool:
        compile_all(kernels, pool)
    write_bundle(Path("bundle"), kernels, "kernelctl", False)
    Path("calls.cpp").write_text(CALLS + RECORD * on_fake_driver)
    driver = ["-Wl,-Bsymbolic", *fake_libcuda()] if on_fake_driver else []
    compile_cpp("-shared", "-fPIC", "-pthread", "calls.cpp", *driver, "-o", "calls.so")
    library = ctypes.CDLL(str(Path("calls.so").absolute()))

    def call(name, *args):
        function = library[name]
        function.restype = ctypes.c_char_p
        typed = (
            ctypes.c_double(a) if isinstance(a, float) else ctypes.c_int64(getattr(a, "_address", a)) for a in args
        )
        return function(*typed).decode()

    return call


@pytest.mark.parametrize("name", NAMES)
def test_the_schema_accepts_it(name):
    validator("manifest").validate(yaml.safe_load((FEATURES / name / "kernel.yaml").read_text()))


def test_tuned_tables_pass_the_check_until_a_type_changes(any_cli):
    copy_kernel(FEATURES / "block_sums", "block_sums")
    copy_kernel(FEATURES / "center", "center")
    rows = any_cli("candidates", "block_sums", "-p", "n=1000", "--compile", "--json").json
    assert {row["shared_bytes"] for row in rows} == {60016 + 4 * 64, 60016 + 4 * 256}
    for name, n in (("block_sums", 5000), ("center", 200_000)):
        any_cli("tune", name, "-p", f"n={n}", "--tables", "tables")
    [table] = find_tables(load_manifest("block_sums"), [Path("tables")])
    assert table.entries[0].candidate.config["SKIPS_LAST"] == 0
    check = ("build", "block_sums", "center", "--tables", "tables", "--check")
    any_cli(*check)
    edit("center/kernel.yaml", "cooperative: true", "cooperative: false")
    edit("block_sums/kernel.yaml", "sizeof(double)", "sizeof(double2)")
    failed = any_cli(*check, status=1)
    assert "its launch changed" in failed.stdout + failed.stderr
    assert "its cubin changed" in failed.stdout + failed.stderr


def test_the_header_launches_what_a_bundle_does_in_python(fake, monkeypatch):
    cpp = header_calls(H100, on_fake_driver=True)
    monkeypatch.setattr("kernelctl.compiler.request.RequestBuilder.build", None)
    echo, block_sums, center = (kernelctl.load(name, bundle="bundle") for name in ("echo", "block_sums", "center"))

    def same_launch():
        launch, record = fake.launches[-1], cpp("record")
        words = record.rpartition("|")[2].split()
        assert words[2:12] == list(map(str, [*launch.grid, *launch.block, *launch.cluster, launch.shared]))
        assert words[14:] == [arg.hex() for arg in launch.args]
        assert ("|cooperative" in record) == launch.cooperative
        return record

    y = to_device(np.zeros(22), "f64")
    for alpha in (0.1, -0.0, 65519.9, 65520.0, 2.0**-25, 3 * 2.0**-25, 1 + 2.0**-11, 1 + 3 * 2.0**-8, 1e-40, -1e300):
        echo(y=y, n=200, shift=-128, seed=1 << 60, alpha=alpha, negate=True)
        assert cpp("echo", y, -128, alpha) == "ok"
        same_launch()
    assert cpp("echo", y, 128, 1.0) == "shift is not set, or is outside -128 to 127"

    x = to_device(np.ones(300))
    sums = block_sums(x=x)
    assert cpp("block_sums", sums, x, 300, 0) == "ok"
    assert same_launch().startswith(f"|set {sums._address + 8} 0 12 ")
    assert "sums_rows is not what block_sums_sums_rows() gives" in cpp("block_sums", sums, x, 300, 1)

    x, y, workspace = to_device(np.ones(N)), to_device(np.ones(N)), to_device(np.zeros(1 << 18))
    for sms in (132, 10):
        center(x=x, y=y, workspace=workspace, sms=sms)
        assert cpp("center", y, x, N, workspace, sms) == "ok"
        same_launch()


@pytest.mark.gpu
def test_the_header_computes_the_right_values():
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    cpp, values = header_calls(context_for().card.gpu, on_fake_driver=False), np.arange(N) % 7.0
    echoed, sums, centered = to_device(np.zeros(22), "f64"), to_device(np.full(5, np.nan)), to_device(np.zeros(N))
    ones, x, workspace = to_device(np.ones(300)), to_device(values), to_device(np.zeros(1 << 18))
    with context_for().entered():
        assert cpp("echo", echoed, -128, 0.1) == "ok"
        assert cpp("block_sums", sums, ones, 300, 0) == "ok"
        assert cpp("center", centered, x, N, workspace, 0) == "ok"
    expected = runpy.run_path(FEATURES / "echo/reference.py")["echo"](200, -128, 1 << 60, 0.1, True)["y"]
    assert to_host(echoed).tolist() == expected.tolist()
    assert to_host(sums).tolist() == [256, 44, 0, 0, 0]
    np.testing.assert_allclose(to_host(centered), values - values.mean(), atol=1e-6)
