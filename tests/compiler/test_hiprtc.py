"""Builds for AMD targets, which are compiled and never run."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT, copy_kernel, edit, sizes, small_transpose
from support.compiler import KERNEL, key, project
from support.marks import needs_hiprtc

from kernelctl.compiler import cache
from kernelctl.compiler.request import RequestBuilder
from kernelctl.runtime.bundle import INDEX

SMALL = sizes(m=70, n=50)
EM_AMDGPU = (224).to_bytes(2, "little")


@needs_hiprtc
@pytest.mark.parametrize("target", ["gfx90a", "gfx942"])
def test_resources_come_from_the_code_object_and_a_static_assert_rejects(cli, target):
    kernel = small_transpose(targets=["sm90", "amd"])
    edit(kernel / "transpose.cu", "// Each block", 'static_assert(TILE > 16, "too small");\n//')
    rows = cli("candidates", kernel, *SMALL, "--target", target, "--compile", "--json").json
    assert [row["reason"] for row in rows] == ["static assertion failed: too small"] * 2 + [None] * 2
    assert (rows[3]["shared_bytes"], rows[3]["spill_bytes"], rows[3]["occupancy"]) == (32 * 33 * 4, 0, 8)
    assert rows[3]["registers"] > 0


@needs_hiprtc
def test_a_bundle_marks_its_amd_targets_and_keeps_them_out_of_the_header(cli):
    Path("w.yaml").write_text("- {kernel: gemm, m: 1, n: 1, k: 1, dtype: [bf16, f16]}")
    Path("none").mkdir()
    cli("build", "--workload", "w.yaml", "--tables", "none", "--target", "gfx90a,gfx942,sm80", "--out", "bundle")
    index = json.loads(Path("bundle", INDEX).read_text())
    statuses = {target: about.get("status") for target, about in index["targets"].items()}
    assert statuses == {"sm80": None, "gfx90a": "compiled, never run", "gfx942": "compiled, never run"}
    amd = [name for name in index["files"] if Path("bundle", name).read_bytes()[18:20] == EM_AMDGPU]
    assert len(amd) >= 4  # Each target and type has a default, and the configs that are chosen by cost.
    assert not any(Path(name).stem in Path("bundle/kernelctl.h").read_text() for name in amd)


@needs_hiprtc
def test_estimates_for_amd_are_reproducible_from_a_cold_cache(cli, monkeypatch):
    kernel = small_transpose(targets="amd")
    cli("tune", kernel, *SMALL, "--timing", "auto", "--target", "mi300x", "--tables", "tables")
    assert "compiler: hiprtc " in Path("tables/gfx942/transpose.yaml").read_text()
    monkeypatch.setenv("KERNELCTL_CACHE", "cold")
    assert cli("build", kernel, "--tables", "tables", "--check", "--json").json["estimated"] == 1


def test_measuring_an_amd_target_or_naming_an_unknown_one_is_refused(cli):
    assert "compiled, never run" in cli("tune", "gemm", "--target", "gfx942", status=2).stderr
    assert "unknown target 'gfx928'" in cli("build", "gemm", "--target", "gfx928", "--out", "b", status=2).stderr


def test_without_hiprtc_the_error_says_how_to_get_it(cli, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", "nowhere")
    assert "hip-runtime-amd" in cli("build", "gemm", "--target", "gfx90a", "--out", "b", status=3).stderr


@needs_hiprtc
def test_a_structs_layout_is_checked(cli):
    kernel = copy_kernel(ROOT / "docs/examples/split_k", targets=["amd"])
    edit(kernel / "split_k.cu", "#include <cstdint>", "")
    edit(kernel / "split_k.cu", "std::int32_t", "int")
    listing = ["candidates", kernel, *sizes(m=8, n=8, k=8), "--target", "gfx942", "--fast", "--compile", "--json"]
    assert [row["status"] for row in cli(*listing).json].count("ok") == 1
    edit(kernel / "split_k.cu", "m, n, k;", "m, k, n;")
    assert "args gives n the offset 28" in cli(*listing, status=1).stdout


@needs_hiprtc
@pytest.mark.empty_cache
@pytest.mark.parametrize("header", ["sub/inner.h", "linux/limits.h"])
def test_a_build_that_read_one_of_the_hosts_headers_is_not_cached(header):
    unit = replace(project(source=f"#include <{header}>\n#define VALUE 1" + KERNEL), target="gfx942")
    built = RequestBuilder().build(unit)
    assert built.resources.param_sizes == (8,)
    assert cache.fetch(key(unit)) == (built if header == "sub/inner.h" else None)
