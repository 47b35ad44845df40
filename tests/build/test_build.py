"""`kernelctl build`: bundles, and the check that tables are not stale."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import (
    H100,
    ROW_SUMS,
    TESTS,
    copy_kernel,
    edit,
    entry,
    sizes,
    small_transpose,
    to_device,
    to_host,
    write_table,
)

import kernelctl
from kernelctl.runtime.bundle import FORMAT, INDEX, contents_hash
from kernelctl.spec.manifest.reader import load_manifest

SMALL = sizes(m=70, n=50)
TABLE = Path("tables", H100.name, "transpose.yaml")
BUILD = ["build", "kernel", "--tables", "tables", "--json"]


def files_of(folder="bundle"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def index():
    return json.loads(Path("bundle", INDEX).read_text())


def hand_table(*tiles, kernel="kernel"):
    manifest = load_manifest(kernel)
    return write_table(manifest, [entry(manifest, {"m": 70 + i, "n": 50}, TILE=t, PAD=0) for i, t in enumerate(tiles)])


@pytest.fixture
def tuned(cli):
    """Return a kernel with a header of its own, measured on two problems."""
    kernel = small_transpose()
    (kernel / "index.h").write_text("// A comment.\n#define LANE threadIdx.x\n")
    edit(kernel / "transpose.cu", "const int lane = threadIdx.x;", '\n#include "index.h"\nconst int lane = LANE;')
    cli("tune", kernel, *sizes(m="70,300", n=50), "--tables", "tables")
    return kernel


def test_a_bundle_has_the_tables_configs_and_the_default_once_each(cli):
    small_transpose()
    hand_table(16, 16, 16)
    report = cli(*BUILD, "--out", "bundle").json
    assert (report["cubins"], report["targets"]) == (2, ["sm90"])
    assert len(list(Path("bundle/cubins").iterdir())) == 2
    assert cli(*BUILD, "--out", "bundle", "--target", "sm90", "--target", "sm_80").json["cubins"] == 3


def test_a_fallback_is_built_for_every_size_that_any_config_allows(cli):
    small_transpose(require=["n % TILE == 0"])
    cli("build", "kernel", "--target", "sm90", "--out", "bundle")
    found = [
        cli("lookup", "transpose", *sizes(m=5, n=n), "--bundle", "bundle", "--json").json["config"] for n in (64, 48)
    ]
    assert [config["TILE"] for config in found] == [32, 16]
    assert len(index()["files"]) == 2


def test_gpu_models_can_be_chosen(cli):
    small_transpose()
    for name in ("NVIDIA H200", "NVIDIA H100 80GB HBM3"):
        cli("tune", "kernel", *SMALL, "--tables", "tables", name=name)
    for options, models in (([], [H100.name, "h200-132sm"]), (["--gpu", "h200-132sm"], ["h200-132sm"])):
        cli(*BUILD, "--out", "bundle", *options)
        assert [table["gpu"] for table in index()["kernels"]["transpose"]["tables"]] == models


def test_bundles_are_the_same_bytes_from_any_folder_and_a_cold_cache(cli, monkeypatch, tmp_path):
    small_transpose()
    edit("kernel/transpose.cu", "__global__", "namespace {\n__global__")
    with Path("kernel/transpose.cu").open("a") as source:
        source.write("}\n")
    hand_table(16)
    built = []
    for place in (tmp_path / "a", tmp_path / "somewhere/else"):
        for folder in ("kernel", "tables"):
            shutil.copytree(tmp_path / folder, place / folder)
        monkeypatch.chdir(place)
        monkeypatch.setenv("KERNELCTL_CACHE", str(place / "cache"))
        cli("build", place / "kernel", "--tables", place / "tables", "--out", "bundle")
        built.append(files_of())
    assert built[0] == built[1]


def test_a_bundle_runs_with_no_compiler_no_sources_and_no_writes(any_cli):
    small_transpose()
    any_cli("tune", "kernel", *SMALL, "--tables", "tables")
    any_cli("build", "kernel", "--tables", "tables", "--check", "--out", "bundle")
    shutil.rmtree("kernel")
    program = """
import os, sys
sys.modules["cuda.bindings.nvrtc"] = None
sys.dont_write_bytecode = True
def forbid_writes(event, args):
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and args[0] != os.devnull
    assert event != "os.mkdir" and not writes, args
import numpy as np, support, kernelctl
sys.addaudithook(forbid_writes)
x = np.arange(3500.0).reshape(70, 50)
transpose = kernelctl.load("transpose")
transpose.preload()
assert np.array_equal(support.to_host(transpose(x=support.to_device(x))), x.T)
print(transpose.explain(m=70, n=50)["source"])
"""
    environment = any_cli.environment() | {"KERNELCTL_BUNDLE": "bundle"}
    environment["PYTHONPATH"] = f"{TESTS}:{environment.get('PYTHONPATH', '')}"
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stdout == "exact\n", result.stderr


def test_the_wrong_architecture_is_refused_naming_both(cli, fake):
    cli("build", small_transpose(), "--target", "sm80", "--out", "bundle")
    with pytest.raises(kernelctl.MachineError, match="has transpose for sm80, and this GPU is sm90"):
        kernelctl.load("transpose", bundle="bundle")(x=to_device(np.ones((2, 2))))


def test_a_choice_outside_the_bundle_names_the_command_that_adds_it(cli, fake):
    tensors = {
        "x": to_device(np.ones((3, 4))),
        "weights": to_device(np.ones(4)),
        "bias": to_device(np.ones(3)),
        "biased": 1,
    }
    cli("build", ROW_SUMS, "--target", "sm90", "--out", "bundle")
    with pytest.raises(kernelctl.InputError, match=r"no row_sums with biased=1.*kernelctl build --workload"):
        kernelctl.load("row_sums", bundle="bundle")(**tensors)
    Path("w.yaml").write_text(f"- {{kernel: {ROW_SUMS}, m: 1, biased: 1}}")
    Path("none").mkdir()
    cli("build", "--workload", "w.yaml", "--tables", "none", "--target", "sm90", "--out", "bundle")
    assert to_host(kernelctl.load("row_sums", bundle="bundle")(**tensors)).tolist() == [5, 5, 5]


@pytest.mark.parametrize("damage", ["truncate index", "edit index", "truncate cubin", "remove cubin", "newer"])
def test_a_damaged_bundle_is_refused(cli, damage):
    cli("build", small_transpose(), "--target", "sm90", "--out", "bundle")
    path = Path("bundle", INDEX) if "cubin" not in damage else next(Path("bundle/cubins").iterdir())
    if damage.startswith("truncate"):
        path.write_bytes(path.read_bytes()[:-40])
    elif damage == "remove cubin":
        path.unlink()
    elif damage == "edit index":
        edit(path, "cdiv(n, TILE)", "cdiv(m, TILE)")
    else:
        newer = index() | {"format": FORMAT + 1}
        path.write_text(json.dumps(newer | {"sha256": contents_hash(newer)}))
    with pytest.raises(kernelctl.InputError, match=path.name):
        kernelctl.load("transpose", bundle="bundle")


def test_a_rebuild_replaces_only_the_bundles_files_and_a_failed_one_nothing(cli):
    small_transpose()
    hand_table(16)
    cli(*BUILD, "--out", "bundle")
    foreign = {"notes.txt": b"mine", "cubins/0123456789abcdef.cubin": b"mine too"}
    for name, data in foreign.items():
        Path("bundle", name).write_bytes(data)
    hand_table(32)
    cli(*BUILD, "--out", "bundle")
    before = files_of()
    assert before.keys() == {*foreign, *index()["files"], INDEX, "kernelctl.h"}
    edit("kernel/transpose.cu", "__syncthreads();", "oops")
    assert "oops" in cli(*BUILD, "--out", "bundle", status=1).stderr
    assert files_of() == before


def test_a_header_that_is_not_ours_is_not_overwritten(cli):
    Path("kernelctl.h").write_text("mine")
    assert (
        "not written by kernelctl" in cli("build", small_transpose(), "--target", "80", "--out", ".", status=2).stderr
    )
    assert Path("kernelctl.h").read_text() == "mine"


def test_a_comment_is_not_stale_but_a_headers_code_is(cli, tuned):
    edit(tuned / "index.h", "// A comment.", "// Another,\n// longer one.")
    edit(tuned / "transpose.cu", "// Each block", "\n\n// Every block")
    report = cli(*BUILD, "--check").json
    assert (report["ok"], report["measured"], report["stale"]) == (True, 2, [])

    edit(tuned / "index.h", "threadIdx.x", "(blockDim.x - 1 - threadIdx.x)")
    stale = cli(*BUILD, "--check", "--out", "bundle", status=1).json["stale"]
    assert [(each["problem"]["m"], each["reason"]) for each in stale] == [(m, "its cubin changed") for m in (70, 300)]
    assert not Path("bundle").exists()
    assert cli("lookup", tuned, *SMALL, "--tables", "tables", "--json").json["stale"]
    assert "warning: stale" in cli(*BUILD, "--out", "bundle").stderr
    assert Path("bundle", INDEX).exists()


def test_tune_stale_refreshes_just_the_entry_whose_launch_changed(cli, tuned):
    before = yaml.safe_load(TABLE.read_text())["entries"]
    edit(tuned / "kernel.yaml", "grid: cdiv(n, TILE),", "grid: cdiv(n, TILE) + (m > 100),")
    [stale] = cli(*BUILD, "--check", status=1).json["stale"]
    assert (stale["problem"]["m"], stale["reason"]) == (300, "its launch changed")
    rows = cli("tune", tuned, "--stale", "--tables", "tables", "--json").json["rows"]
    assert [row["problem"]["m"] for row in rows] == [300]
    assert yaml.safe_load(TABLE.read_text())["entries"][0] == before[0]
    cli(*BUILD, "--check")


def test_tune_stale_replaces_a_config_that_the_manifest_dropped(cli):
    small_transpose()
    hand_table(16, 32)
    small_transpose(params={"TILE": [32], "ROWS": [8], "PAD": [0, 1]})
    cli(*BUILD, "--check", status=2)
    cli("tune", "kernel", "--stale", "--tables", "tables")
    assert cli(*BUILD, "--check").json["measured"] == 2


def test_another_compiler_is_named_as_the_cause(cli):
    manifest = load_manifest(small_transpose())
    evidence = {"cubins": ("0" * 16,), "launch": "0" * 16, "compiler": "nvrtc 12.9.41"}
    write_table(manifest, [entry(manifest, {"m": 1, "n": 1}, evidence=evidence)])
    assert "built with nvrtc 12.9.41, and this is nvrtc 13.0." in cli(*BUILD, "--check", status=1).stderr


def test_require_measured_lists_what_is_missing_estimated_or_unverified(cli, tuned):
    cli("tune", tuned, *sizes(m=8, n=50), "--tables", "tables", "--timing", "model", "--gpu", H100.name)
    TABLE.write_text(TABLE.read_text().replace("checked: reference, ", "", 1))
    report = cli(*BUILD, "--check").json
    assert (report["measured"], report["estimated"]) == (2, 1)
    Path("w.yaml").write_text("- {kernel: kernel, m: [8, 70, 300, 999], n: 50}")
    found = cli(*BUILD, "--check", "--workload", "w.yaml", "--require-measured", status=1).json["unmeasured"]
    assert {each["problem"]["m"]: each["reason"] for each in found} == {
        8: "estimated",
        70: "unverified",
        999: "missing",
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("PAD: 0", "PAT: 0", "entries[0].config: unknown parameter 'PAT'; did you mean 'PAD'?"),
        ("TILE: 16", "TILE: 17", "entries[0].config.TILE: unknown value 17"),
        ("variant: tiled", "variant: tiles", "entries[0].variant: unknown variant"),
        ("{m: 70, n: 50}", "{m: 70000000, n: 50}", "the entry for m=70000000 n=50"),
        ("m: 71", "m: 70", "entries[1]: a second entry for m=70 n=50"),
        ("entries:", "<<<<<<< HEAD\nentries:", "line 6: merge-conflict marker"),
        ("format: 1", "format: 99", "format 99 is newer"),
        (f"gpu: {H100.name}\ntarget: sm90", "gpu: a100\ntarget: sm80", f"is for a100 (sm80), not {H100.name}"),
    ],
)
def test_a_bad_hand_edit_is_refused_with_file_and_entry(cli, old, new, message):
    small_transpose()
    edit(hand_table(16, 32), old, new)
    error = cli(*BUILD, "--out", "bundle", status=2).json["error"]
    assert str(TABLE) in error
    assert message in error
    assert not Path("bundle").exists()


def test_a_fast_build_substitutes_the_fast_subset_and_is_marked(cli, fake):
    gemm = load_manifest("gemm")
    tuned = {"TILE_M": 128, "TILE_N": 256, "STAGES": 4, "CLUSTER_M": 2}
    write_table(
        gemm,
        [
            entry(gemm, {"m": 4096, "n": 4096, "k": 4096}, **tuned),
            entry(gemm, {"m": 1, "n": 8, "k": 8}, "wgmma_swapped"),
        ],
    )
    cli("build", "gemm", "--tables", "tables", "--fast", "--out", "bundle")
    assert index()["fast"] is True
    with pytest.warns(RuntimeWarning, match="built with --fast"):
        kernel = kernelctl.load("gemm", bundle="bundle")
    for size in (8, 4096):
        found = kernel.explain(m=size, n=size, k=size)
        assert {"TILE_M": 128, "TILE_N": 128, "CLUSTER_M": 1, "CLUSTER_N": 1}.items() <= found["config"].items()
        assert found["source"] != "exact"


def test_with_no_kernel_named_the_tables_say_which(cli):
    hand_table(16, kernel=small_transpose("elsewhere"))
    assert "name the kernels' folders" in cli("build", "--tables", "tables", "--out", "bundle", status=2).stderr
    copy_kernel("elsewhere", "kernels/transpose")
    assert cli("build", "--tables", "tables", "--out", "bundle", "--json").json["kernels"] == ["transpose"]


def test_require_measured_asks_for_another_shipped_model_only_by_name(cli):
    Path("w.yaml").write_text("- {kernel: quantize_fp8, m: 5, k: 128}")

    def lacking(*options):
        report = cli(
            "build", "--workload", "w.yaml", "--require-measured", "--json", "quantize_fp8", *options, status=1
        )
        return [each["gpu"] for each in report.json["unmeasured"]]

    assert lacking() == [H100.name]
    assert lacking("--gpu", "h200-132sm") == ["h200-132sm"]
    cli("tune", "w.yaml", "--timing", "model", "--gpu", "h20-78sm", "--target", "sm90")
    assert lacking() == ["h20-78sm"]
