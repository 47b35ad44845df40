"""Older bundles open whole, a damaged index is refused, and no bundle holds a path of the machine that built it."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import H100, TESTS, edit, sizes, small_transpose, to_device, to_host
from support.cpp import CUDA_INCLUDE
from support.fuzzing import fuzz, mutate_document

import kernelctl
from kernelctl.runtime.bundle import INDEX, Bundle, contents_hash
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text


@pytest.fixture
def format_1():
    """Return a bundle that commit 06351b3 built for sm90, less its header.

    It has estimates for transpose at m=70 n=50 and for row_sums at m=1..64 biased=1, and the GEMM's silu_mul_add.
    """
    subprocess.run(["tar", "xf", TESTS / "build/data/bundle_format_1.tar.xz"], check=True)
    return Path("bundle")


def test_a_format_1_bundle_opens_whole_and_runs(format_1, fake):
    opened = Bundle(format_1)
    assert opened.index["format"] == 1
    for name, stored in opened.kernels.items():
        store = opened.store(name)
        rows = [[entry.candidate.to_json() for entry in table.entries] for table in store.tables]
        assert rows == [
            [{key: row[key] for key in ("variant", "config")} for row in t["entries"]] for t in stored["tables"]
        ]
    found = opened.store("gemm_silu_mul_add")
    for k, variant in ((64, "wgmma"), (7, "simt")):
        problem = {"epilogue": "silu_mul_add", "batch": 1, "m": 64, "n": 64, "k": k, "dtype": "bf16", "layout": "nt"}
        assert found.explain(problem, H100, None)["variant"] == variant

    x = np.arange(3500.0).reshape(70, 50)
    transpose = kernelctl.load("transpose", bundle=format_1)
    assert np.array_equal(to_host(transpose(x=to_device(x))), x.T)
    said = transpose.explain(m=70, n=50)
    assert (said["source"], said["config"]) == ("estimate", {"TILE": 32, "ROWS": 32, "PAD": 0})
    tensors = {"x": to_device(np.ones((3, 4))), "weights": to_device(np.ones(4)), "bias": to_device(np.ones(3))}
    assert to_host(kernelctl.load("row_sums", bundle=format_1)(**tensors, biased=1)).tolist() == [5, 5, 5]


def test_a_format_1_epilogue_may_write_over_its_matrix_inputs_as_a_new_one_may(format_1):
    def allowed(manifest):
        return {name: tensor.may_alias for name, tensor in manifest.tensors.items() if tensor.may_alias}

    opened, today = Bundle(format_1), for_text(load_manifest("gemm"), "silu_mul_add")
    assert allowed(opened.store("gemm_silu_mul_add").manifest) == allowed(today) == {"d": ("gate", "residual")}
    assert allowed(opened.store("transpose").manifest) == {}


@pytest.mark.filterwarnings("ignore:.*built with --fast")
def test_fuzzed_indexes_are_read_or_refused(format_1):
    index = json.loads((format_1 / INDEX).read_text())
    index["kernels"] = {"row_sums": index["kernels"]["row_sums"]}

    def read(mutated):
        signed = mutated | {"sha256": contents_hash(mutated)} if isinstance(mutated, dict) else mutated
        (format_1 / INDEX).write_text(json.dumps(signed))
        store = Bundle(format_1).store("row_sums")
        if list(store.manifest.problem) == ["m", "n", "biased"]:
            store.explain({"m": 8, "n": 64, "biased": 1}, H100, None)

    fuzz(read, [index], mutate_document, cases=200)


def test_a_bundle_holds_no_path_and_is_the_same_wherever_its_sources_lie(cli, tmp_path):
    built = []
    for project in (tmp_path / "customer_a", tmp_path / "deeper/customer_b"):
        kernel = small_transpose(project / "kernel")
        for pad in (0, 1):
            (project / f"pad{pad}").mkdir()
            (project / f"pad{pad}/pad.h").write_text(f"#define PAD {pad}\n")
        edit(kernel / "transpose.cu", "// Each block", '#include "pad.h"\n// Each block')
        for name in ("transpose.cu", "reference.py"):
            shutil.move(kernel / name, project)
        manifest, hook = yaml.safe_load((kernel / "kernel.yaml").read_text()), f"{project}/reference.py:transpose"
        shared = manifest["variants"]["tiled"] | {
            "source": f"{project}/transpose.cu",
            "params": {"TILE": [32], "ROWS": [8]},
            "default": {},
            "defines": {"CONFIG": f'"{project}/config.h"'},
        }
        # The two variants differ only in their paths, and must keep their own cubins.
        manifest["variants"] = {
            "even": shared | {"include": [f"../../{project.name}/pad0"], "require": ["m % 2 == 0"]},
            "odd": shared | {"Include": f"{project}/pad1", "flags": [f"-I{project}"]},
        }
        manifest["tensors"]["x"] = {"type": "in f32[m, n]", "fill": hook}
        manifest |= {
            "reference": hook,
            "inputs": hook,
            "peers": {"numpy": hook},
            "data": [f"../../{project.name}/pad0/pad.h"],
        }
        (kernel / "kernel.yaml").write_text(yaml.safe_dump(manifest, sort_keys=False))
        cli("build", kernel, "--target", "sm90", "--out", "bundle")
        built.append({path: path.read_bytes() for path in Path("bundle").rglob("*.*")})
    assert built[0] == built[1]
    assert not [path for path, data in built[0].items() if b"customer" in data or bytes(tmp_path) in data]
    units = Bundle(Path("bundle")).kernels["transpose"]["units"]
    assert len({unit["file"] for unit in units.values()}) == 2
    assert cli("lookup", "transpose", *sizes(m=3, n=4), "--bundle", "bundle", "--json").json["variant"] == "odd"


def test_line_information_names_no_folder_of_this_machine(cli, tmp_path):
    kernel = small_transpose(flags=["-lineinfo"])
    edit(kernel / "transpose.cu", "// Each block", "#include <cuda/std/bit>\n// Each block")
    edit(kernel / "transpose.cu", "= threadIdx.x;", "= cuda::std::popcount(threadIdx.x);")
    cli("build", kernel, "--target", "sm90", "--out", "bundle")
    [cubin] = Bundle(Path("bundle")).files.values()
    assert b".debug_line" in cubin and b"/cuda/std/__bit" in cubin
    assert not [folder for folder in (tmp_path.parents[1], CUDA_INCLUDE) if bytes(folder) in cubin]
