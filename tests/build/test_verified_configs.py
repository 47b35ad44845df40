"""`build --check` notices the edits that change what untuned sizes get, though every entry's own launch is the same."""

import json
from pathlib import Path

import pytest
from support import H100, edit, sizes, small_transpose
from support.fuzzing import fuzz, mutate_document

from kernelctl.spec.json_text import read_json
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.tables.verified import read_verified

RECORD = Path("tables", H100.name, "transpose.verified.json")
MANIFEST = "kernel/kernel.yaml"
CHECK = ["build", "kernel", "--tables", "tables", "--check"]
SECOND_VARIANT = "  even: {extends: tiled, source: even.cu, require: [m % 2 == 0]}\n"


@pytest.fixture
def tuned(cli):
    """Tune a variant that needs an even M, so that the other one serves only as a fallback."""
    kernel = small_transpose(params={"TILE": [16, 32], "ROWS": [8], "PAD": [1]})
    (kernel / "even.cu").write_text((kernel / "transpose.cu").read_text())
    Path(MANIFEST).write_text(Path(MANIFEST).read_text() + SECOND_VARIANT)
    done = cli("tune", kernel, *sizes(m=64, n=64), "--variant", "even", "--tables", "tables")
    assert f"Wrote {RECORD}" in done.stdout
    cli(*CHECK)


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("kernel/transpose.cu", "__syncthreads();", "__syncthreads(); __threadfence();", "other cubins"),
        (MANIFEST, "cdiv(m, TILE)", "max(m // TILE, 1)", "launch expressions"),
        (MANIFEST, "[m % 2 == 0]", "[]", "changed or removed"),
        (MANIFEST, "TILE: 32\n", "TILE: 16\n", "not been verified as a fallback"),
    ],
    ids=["fallback's source", "grid", "rule", "default"],
)
def test_an_edit_fails_the_check_until_the_configs_are_verified_again(tuned, cli, file, old, new, reason):
    edit(file, old, new)
    assert reason in cli(*CHECK, status=1).stderr
    assert reason in cli("build", "kernel", "--tables", "tables", "--out", "bundle").stderr
    assert "0 stale entries" in cli("tune", "kernel", "--stale", "--tables", "tables").stderr
    cli(*CHECK)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("kernel/transpose.cu", "__syncthreads();", "__syncthreads();  // a comment"),
        (MANIFEST, "[m % 2 == 0]", "[m%2==0, n >= 4]"),
        (MANIFEST, "    grid: cdiv(n, TILE),", "    let: {columns: 'cdiv(n, TILE)'}\n    grid: columns,"),
        (MANIFEST, "      - 16\n", "      - 8\n      - 16\n"),
    ],
    ids=["comment", "another rule", "let", "another value"],
)
def test_an_edit_that_changes_nothing_that_runs_passes(tuned, cli, file, old, new):
    edit(file, old, new)
    cli(*CHECK)


def test_a_launch_that_the_tuned_problem_leaves_out_is_covered(cli):
    launches = [{"when": "m % 2 == 0"}, {"when": "m % 2 == 1", "source": "odd.cu"}]
    kernel = small_transpose(launches=launches)
    (kernel / "odd.cu").write_text((kernel / "transpose.cu").read_text())
    cli("tune", kernel, *sizes(m=64, n=64), "--fast", "--tables", "tables")
    edit(kernel / "odd.cu", "__syncthreads();", "__syncthreads(); __threadfence();")
    assert "other cubins" in cli(*CHECK, status=1).stderr


def test_tuning_again_leaves_the_record_as_it_is_and_a_table_without_one_is_still_checked(tuned, cli):
    before = RECORD.read_bytes()
    assert "Wrote" not in cli("tune", "kernel", *sizes(m=64, n=64), "--variant", "even", "--tables", "tables").stdout
    RECORD.write_bytes(b"<<<<<<< HEAD\n" + before)
    assert "delete the file" in cli(*CHECK, status=2).stderr
    RECORD.unlink()
    cli(*CHECK)
    cli("tune", "kernel", "--stale", "--tables", "tables")
    assert RECORD.read_bytes() == before


def test_fuzz_the_record(tuned):
    manifest = load_manifest("kernel")

    def read(document):
        RECORD.write_text(json.dumps(document))
        read_verified(manifest, RECORD.with_name("transpose.yaml"))

    fuzz(read, [read_json(RECORD).value], mutate_document, 100)
