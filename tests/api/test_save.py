"""`save` writes a folder that stands on its own, and overwrites nothing of the user's."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import edit
from support.defined import TIMES, define_times

import kernelctl
from kernelctl import InputError, KernelctlError
from kernelctl.cli import main
from kernelctl.spec.manifest.reader import load_manifest


def tuned(kernel, n=1024, **options):
    kernelctl.tune(kernel, inputs={"x": np.arange(n, dtype="f4"), "alpha": 2}, reference=lambda x: 2 * x, **options)
    return kernel


def contents(folder="."):
    return {path: path.read_bytes() for name in ("kernels", "profiles") for path in Path(folder, name).rglob("*.*")}


def test_ci_checks_the_saved_kernel_without_the_original_files(fake, monkeypatch):
    headers = {"project/common.h": "#include <lib/a.h>\n", "vendor/lib/a.h": '#include "b.h"\n', "vendor/lib/b.h": ""}
    for name, text in {
        **headers,
        "vendor/unused.h": "",
        "project/src/k.cu": '#include "../common.h"\n' + TIMES,
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    times = tuned(define_times("project/src/k.cu", flags=["-Ivendor"]))
    written = times.save("kernels/twice")
    copies = ["common.h", "include/lib/a.h", "include/lib/b.h", "kernel.yaml", "src/k.cu"]
    assert sorted(map(str, written[:-2])) == [f"kernels/twice/{name}" for name in copies]
    assert [path.name for path in written[-2:]] == ["twice.verified.json", "twice.yaml"]
    assert not any(str(Path.cwd()).encode() in data for data in contents().values())

    Path("ci").mkdir()
    for name in ("kernels", "profiles"):
        shutil.move(name, "ci")
    for name in ("project", "vendor"):
        shutil.rmtree(name)
    monkeypatch.chdir("ci")
    result = CliRunner().invoke(main, ["build", "--check"])
    assert (result.exit_code, result.output) == (0, "1 measured and 0 estimated entries; 0 stale\n")
    winner = kernelctl.load("kernels/twice").explain(n=1024)
    assert (winner["source"], winner["config"]) == ("exact", load_manifest("kernels/twice").reference.config)


def test_saving_again_replaces_only_what_save_wrote(fake):
    tuned(define_times()).save("kernels/twice")
    Path("kernels/twice/notes.txt").write_text("mine")
    other = tuned(define_times(TIMES.replace("alpha * x[i]", "alpha * __ldcs(x + i)")), 64)
    with pytest.warns(RuntimeWarning, match="1 earlier entry is stale: n=1024"):
        other.save("kernels/twice")
    assert "__ldcs" in Path("kernels/twice/times.cu").read_text()
    assert Path("kernels/twice/notes.txt").read_text() == "mine"

    edit("kernels/twice/kernel.yaml", "name:", "# mine\nname:")
    before = contents()
    with pytest.raises(InputError, match=r"kernel.yaml already exists, and is not as `save` wrote it"):
        other.save("kernels/twice")
    with pytest.raises(InputError, match="the table of another kernel named twice"):
        other.save("kernels/elsewhere/twice")
    assert contents() == before


def test_a_source_that_was_edited_after_tuning_is_not_saved():
    Path("k.cu").write_text(TIMES)
    times = tuned(define_times("k.cu"), timing="model", target="sm90")
    edit("k.cu", "alpha * x[i]", "alpha * __ldcs(x + i)")
    with pytest.raises(KernelctlError, match="its cubin changed"):
        times.save("kernels/twice")
    assert not contents()


def test_a_config_that_was_wrong_never_becomes_the_reference(fake):
    tuned(define_times(grid="max(n // BLOCK, 1)", name="half_done")).save("kernels/k", tables="tables")
    assert list(Path("tables").glob("*/half_done.yaml"))
    with pytest.raises(InputError, match="none can stand in for its reference"):
        kernelctl.tune("kernels/k", {"n": 1000}, tables="tables")


@pytest.mark.parametrize(
    ("change", "is_kept"), [("// a comment\n" + TIMES, True), (TIMES.replace("x[i]", "__ldcs(x + i)"), False)]
)
def test_a_later_save_drops_a_rejection_only_if_its_config_has_changed(fake, change, is_kept):
    grid = "min(cdiv(n, BLOCK), 8)"  # which blocks of 64 outgrow at n = 1024
    tuned(define_times(grid=grid)).save("kernels/twice")
    [table] = Path("profiles").rglob("twice.yaml")
    assert "{n: 1024}, variant: main, config: {MODE: 0, BLOCK: 64}, cause" in table.read_text()
    with warnings.catch_warnings(action="ignore"):
        tuned(define_times(change, grid=grid), 32).save("kernels/twice")
    assert ("{n: 1024}, variant: main, config: {MODE: 0, BLOCK: 64}, cause" in table.read_text()) == is_kept


def test_a_config_that_an_earlier_save_rejected_never_becomes_the_reference(fake):
    grid = "min(cdiv(n, BLOCK), 8) if BLOCK == 64 else cdiv(n, BLOCK)"
    tuned(define_times(grid=grid)).save("kernels/twice")
    tuned(define_times(grid=grid), 32, fast=True).save("kernels/twice")
    assert load_manifest("kernels/twice").reference.config["BLOCK"] == 128
