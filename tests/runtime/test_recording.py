"""KERNELCTL_RECORD, and the workloads that it writes."""

import os
import resource
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import ROW_SUMS, TESTS, TRANSPOSE, copy_kernel, small_transpose, to_device

import kernelctl
from kernelctl import ops
from kernelctl.runtime import call_recorder
from kernelctl.runtime.prepared_call import PreparedCall
from kernelctl.spec.workload import resolve_tasks

FILE = Path("calls.yaml")


@pytest.fixture(autouse=True)
def recorded(isolated, monkeypatch):
    monkeypatch.setenv("KERNELCTL_RECORD", str(FILE))


def zeros(*shape, dtype="f32"):
    return to_device(np.zeros(shape), dtype)


def counts():
    """Return what was recorded, by M."""
    return {task.problem["m"]: task.weight for task in resolve_tasks([str(FILE)])}


def test_a_recording_is_tuned_and_benchmarked_with_its_counts_and_caps(fake, cli, monkeypatch, tmp_path):
    transpose = kernelctl.load(small_transpose("my: kernel, #1"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for m, sms in [(8, None), (8, 500), (8, 16), (24, None), (8, None), (0, None)]:
        transpose(x=zeros(m, 16), sms=sms)
    with pytest.raises(ValueError, match="must be f32"):
        transpose(x=zeros(5, 16, dtype="f16"))
    tuned = cli("tune", tmp_path / FILE, "--max-kernels", 1, "--tables", "tables", "--json").json["rows"]
    assert [(row["problem"]["m"], row.get("sms"), row["weight"]) for row in tuned] == [
        (8, None, 3),
        (8, 16, 1),
        (24, None, 1),
    ]
    bench = cli("bench", tmp_path / FILE, "--tables", "tables", "--json")
    assert [(row["problem"].get("sms"), row["source"]) for row in bench.json["rows"]] == [
        (None, "exact"),
        (16, "exact"),
        (None, "exact"),
    ]
    Path("results.json").write_text(bench.stdout)
    cli("report", "results.json")


def test_built_in_kernels_go_by_name_with_their_text_and_every_value(fake):
    a, b = zeros(16, 64, dtype="f16"), zeros(32, 64, dtype="f16")
    ops.gemm(a, b, epilogue="max(acc * alpha, floor_)", alpha=2, floor_=zeros(32))
    ops.gemm(a, b, epilogue="max(least, scale * acc)", scale=3, least=zeros(32))
    cache, table = zeros(7, 16, 1, 128, dtype="bf16"), zeros(2, 3, dtype="i32")
    ops.attention_decode(zeros(2, 4, 128, dtype="bf16"), cache, cache, zeros(2, dtype="i32"), table, typical_length=40)
    fused, attention = resolve_tasks([str(FILE)])
    text = "alpha: scalar; least: row[f32]; max(acc * alpha, least)"
    [wanted] = resolve_tasks(["gemm"], [f"epilogue={text}", "m=16", "n=32", "k=64", "dtype=f16"])
    assert (fused.manifest.name, fused.problem, fused.weight) == (wanted.manifest.name, wanted.problem, 2)
    assert attention.problem.items() >= {"length": 40, "pages": 7, "max_pages": 3, "page_size": 16}.items()
    assert "/" not in FILE.read_text()


def test_a_kernel_from_a_bundle_is_recorded_by_its_folder(fake, cli, monkeypatch):
    folder = small_transpose("kernels/transpose")
    cli("build", folder, "--target", "sm90", "--out", "bundle")
    monkeypatch.setenv("KERNELCTL_BUNDLE", "bundle")
    kernelctl.load(folder)(x=zeros(3, 4))
    assert [task.manifest.folder for task in resolve_tasks([str(FILE)])] == [folder.resolve()]


def test_a_problem_value_named_weight_keeps_its_meaning(fake):
    folder = copy_kernel(TRANSPOSE, top={"problem": {"m": "int", "n": "int", "weight": "int"}})
    for _ in range(2):
        kernelctl.load(folder)(x=zeros(3, 4), weight=7)
    assert [(task.problem["weight"], task.weight) for task in resolve_tasks([str(FILE)])] == [(7, 1)]
    assert FILE.read_text().split()[-2:] == ["calls:", "2"]


CROWD = """
import os, signal, sys, threading
import numpy as np, kernelctl
from support import TRANSPOSE, to_device

transpose = kernelctl.load(TRANSPOSE)
inputs = [to_device(np.zeros((m, 2))) for m in range(1, 6)]
def work():
    for _ in range(40):
        for x in inputs:
            transpose(x=x)
work()
for end in (sys.exit, lambda: os._exit(0), lambda: os.kill(os.getpid(), signal.SIGKILL)):
    if not os.fork():
        work()
        end()
threads = [threading.Thread(target=work) for _ in range(2)]
for thread in threads:
    thread.start()
for _ in range(3):
    os.wait()
"""


def test_counts_are_exact_over_processes_forks_threads_and_kills(cli):
    environment = cli.environment()
    environment["PYTHONPATH"] += os.pathsep + str(TESTS)
    crowd = [subprocess.Popen([sys.executable, "-c", CROWD], env=environment) for _ in range(2)]
    assert [process.wait() for process in crowd] == [0, 0]
    assert counts() == dict.fromkeys(range(1, 6), 2 * 6 * 40)
    assert FILE.read_text().count("kernel:") == 5


def test_a_row_that_is_cut_short_at_any_byte_leaves_a_workload(fake):
    transpose, first, second = kernelctl.load(TRANSPOSE), zeros(1, 2), zeros(2, 2)
    transpose(x=first)
    whole, limits = FILE.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    for room in range(0, len(whole) - len(call_recorder.HEADER), 7):
        FILE.write_bytes(whole)
        transpose._use(transpose._store, ())  # which forgets the prepared calls
        with pytest.warns(RuntimeWarning, match="not recording"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) + room, limits[1]))
            try:
                transpose(x=second)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert counts() == {1: 1}
        transpose._use(transpose._store, ())
        transpose(x=second)
        assert counts() == {1: 1, 2: 1}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda data: b"", {2: 1}),
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n").rstrip(), {1: 1, 2: 2}),
        (lambda data: data.replace(b"- {", b"# {", 1) + b"\n\n", {2: 2}),
        (lambda data: data.replace(b"           1,", b"50,"), {1: 50, 2: 51}),
    ],
)
def test_the_file_may_be_edited_between_calls(fake, change, expected):
    transpose = kernelctl.load(TRANSPOSE)
    for m in (1, 2):
        transpose(x=zeros(m, 2))
    FILE.write_bytes(change(FILE.read_bytes()))
    for m in (2, 3):
        transpose(x=zeros(m, 2))
    assert counts() == expected | {3: 1}


def test_past_the_limit_known_problems_are_still_counted(fake, monkeypatch):
    monkeypatch.setattr(call_recorder, "MAX_PROBLEMS", 2)
    transpose = kernelctl.load(TRANSPOSE)
    with pytest.warns(RuntimeWarning, match="limited to 2 problems"):
        for m in (1, 2, 3, 1):
            transpose(x=zeros(m, 2))
    assert counts() == {1: 2, 2: 1}


@pytest.mark.parametrize(("file", "cause"), [("mine.yaml", "other than a recording"), ("no/such", "No such file")])
def test_a_file_that_will_not_do_costs_one_warning_and_is_left_alone(fake, monkeypatch, file, cause):
    Path("mine.yaml").write_text(mine := "- {kernel: gemm, m: 1, n: 2, k: 3}\n")
    monkeypatch.setenv("KERNELCTL_RECORD", file)
    transpose = kernelctl.load(TRANSPOSE)
    with warnings.catch_warnings(record=True, action="default") as caught:
        for m in (1, 1, 2):
            transpose(x=zeros(m, 2))
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert (len(fake.launches), Path("mine.yaml").read_text()) == (3, mine)


def test_unset_it_is_not_on_the_call_path(fake, monkeypatch):
    monkeypatch.setenv("KERNELCTL_RECORD", "")
    row_sums = kernelctl.load(ROW_SUMS)
    row_sums(x=zeros(3, 4), weights=zeros(4))
    assert [type(each) for call in row_sums._calls.values() for each in call.prepared.values()] == [PreparedCall]


@pytest.mark.parametrize("sms", [0, "many", [1, 2]])
def test_a_rows_cap_is_a_positive_integer(sms):
    FILE.write_text(f"- {{kernel: gemm, m: 1, n: 8, k: 8, sms: {sms}}}")
    with pytest.raises(ValueError, match=r"calls\.yaml.*sms"):
        counts()
