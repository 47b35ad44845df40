"""A number with thousands separators is never read as a list."""

from pathlib import Path

import pytest
from click.testing import CliRunner
from support import TESTS, TRANSPOSE, copy_kernel, edit

from kernelctl.cli import main
from kernelctl.errors import InputError
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.workload import resolve_tasks

GROUPED = ["4,096", "1,000", "1,048,576", "8,192", "16,384", "14,336", "32,768", "151,936", "1,536", "1,16,2,048"]
GROUPED += ["512,8,192", "1..16,384", "4096,11,008"]
LISTS = ["1,16,128", "64,128", "128,256,512", "16,128", "1,100", "128,384", "96,192", "8, 192", "1,8,192,4096", "010,7"]
LISTS += [",".join(map(str, range(first, 1000, step))) for first, step in ((1, 1), (65, 7), (16, 16))]


def from_option(text):
    return [task.problem["m"] for task in resolve_tasks([str(TRANSPOSE)], [f"m={text}", "n=1"])]


def from_rows(rows):
    Path("work.yaml").write_text(rows)
    return [task.problem["m"] for task in resolve_tasks(["work.yaml"])]


def from_workload(text):
    return from_rows(f"- {{kernel: {TRANSPOSE}, n: 1, m: [{text}]}}")


@pytest.mark.parametrize("read", [from_option, from_workload])
def test_lists_are_read_and_grouped_numbers_are_refused(read):
    for text in LISTS:
        assert read(text) == [int(part) for part in text.split(",")]
    for text in GROUPED:
        with pytest.raises(InputError, match="may be a thousands separator"):
            read(text)


@pytest.mark.parametrize("value", ["4,096", "'16,384'", "4.000", "4 096", "4'096", "4\N{NO-BREAK SPACE}096"])
@pytest.mark.parametrize("row", ["- {{kernel: {}, n: 1, m: {}}}", "- kernel: {}\n  n: 1\n  m: {}\n"])
def test_a_lone_grouped_number_is_refused_with_its_cause(row, value):
    with pytest.raises(InputError, match=r"work\.yaml.*thousands separator"):
        from_rows(row.format(TRANSPOSE, value))


def test_a_weight_may_have_three_decimals():
    assert from_rows(f"- {{kernel: {TRANSPOSE}, n: 1, m: 4.0, weight: 1.000}}  # 4,096") == [4]


def test_a_manifests_values_are_refused_only_for_a_leading_zero():
    manifest = copy_kernel(TRANSPOSE) / "kernel.yaml"
    edit(manifest, "[2, 4, 8, 16, 32]", "[8,192]")
    load_manifest(manifest)
    edit(manifest, "[8,192]", "[8,1,024]")
    with pytest.raises(InputError, match=r"line \d+: the comma in 1,024"):
        load_manifest(manifest)


@pytest.mark.parametrize("option", ["--tokens", "--batch", "--context"])
def test_the_sizes_of_a_models_workload_are_checked(option):
    finished = CliRunner().invoke(main, ["workload", "--model", str(TESTS / "models/llama-3-8b.json"), option, "8,192"])
    assert finished.exit_code == 2
    assert "write 8192 for one number, or '8, 192' with a space for two" in finished.output
