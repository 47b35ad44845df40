"""Commands on a disk that fails at every step in turn, is read-only, or lacks locks."""

from collections import Counter
from pathlib import Path

import pytest
from support import H100, PLANTED, ROOT, TESTS, TRANSPOSE, copy_kernel, small_transpose
from support.faulty_disk import KILLED, files_in
from support.journal_rows import pair

from kernelctl.runtime.bundle import INDEX, Bundle
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.tables.table import load_table
from kernelctl.spec.workload import resolve_tasks
from kernelctl.tuner.journal_file import JournalFile, journal_path

RESULTS = ROOT / "docs/results/gemm.json"
ESTIMATE = ["tune", "./kernel", "-p", "n=8", "--timing", "model", "--target", "sm90", "--tables", "tables"]
BUILD = ["build", "./kernel", "--tables", "tables", "--out", "bundle"]
DOCUMENTS = {
    "schema": ["schema", "manifest"],
    "workload": ["workload", "--model", TESTS / "models/llama-3-8b.json"],
    "export": ["export", TRANSPOSE, "--format", "csv"],
    "report": ["report", RESULTS, "--format", "markdown"],
}
FOLDERS = {"init": ["init", "out"], "import": ["import", ROOT / "docs/examples/t1/filter.json", "-o", "out"]}


@pytest.fixture(autouse=True)
def kernel(disk):
    return small_transpose(params={"TILE": [32], "ROWS": [8], "PAD": [1]})


def assert_explained(finished, *names):
    """Check that a run ended well, was killed, or gave status 3 and JSON that names one of these files and a remedy."""
    if finished.status == 0:
        assert "error" not in finished.json
    elif finished.status != KILLED:
        assert finished.status == 3, finished.stderr
        file, _, remedy = finished.json["error"].partition(": ")
        assert any(name in file for name in names) and "; " in remedy, finished.json
        assert finished.json["error"] in finished.stderr


def sizes_in_table(gpu):
    table = load_table(load_manifest("./kernel"), Path("tables", gpu, "transpose.yaml"))
    return sorted(entry.problem["m"] for entry in table.entries)


@pytest.mark.parametrize("fault", ["full", "kill"])
def test_tune_leaves_the_old_table_or_the_new_and_then_finishes(disk, fault):
    tune = ["kernelctl", "tune", "./kernel", "-p", "n=8", "--tables", "tables", "--json", "-p"]
    disk.run(*tune, "m=8")
    resumed_from = []
    for finished in disk.fault_at_every_step(fault, *tune, "m=16"):
        assert_explained(finished, "cache", "tables")
        assert sizes_in_table(H100.name) in ([8, 16], [8] if finished.status else None)
        # Many steps leave the same files, apart from SQLite's shared memory, which it rebuilds.
        if (
            files := {name: len(data) for name, data in files_in(".").items() if "-shm" not in name}
        ) not in resumed_from:
            resumed_from.append(files)
            disk.run(*tune, "m=16")
            assert sizes_in_table(H100.name) == [8, 16]
            assert sorted(files_in("tables")) == [f"{H100.name}/transpose.{end}" for end in ("verified.json", "yaml")]


@pytest.mark.parametrize("fault", ["full", "kill"])
def test_build_leaves_the_old_bundle_or_the_new_and_then_finishes(disk, fault):
    def index_and_header():
        Bundle(Path("bundle"))  # which checks every cubin
        return Path("bundle", INDEX).read_bytes(), Path("bundle/kernelctl.h").read_bytes()

    disk.run("kernelctl", *ESTIMATE, "-p", "m=8")
    disk.run("kernelctl", *BUILD)
    old = index_and_header()
    Path("kernel/transpose.cu").write_text(Path("kernel/transpose.cu").read_text().replace("TILE + PAD", "TILE + 2"))
    disk.run("kernelctl", *BUILD[:-1], "clean")
    clean = files_in("clean")
    new = (clean[INDEX], clean["kernelctl.h"])
    assert set(clean) != set(files_in("bundle")) and old[1] != new[1]
    for finished in disk.fault_at_every_step(fault, "kernelctl", *BUILD, "--json"):
        assert_explained(finished, "bundle")
        assert index_and_header() in (new, old if finished.status else None)
        disk.run("kernelctl", *BUILD)
        assert files_in("bundle") == clean


@pytest.mark.parametrize(("fault", "lacks"), [("fail", "locks"), ("full", ""), ("kill", "")])
def test_a_recording_stays_a_workload_and_counts_no_call_twice(disk, fault, lacks):
    def counts():
        return Counter({str(task.problem["m"]): task.weight for task in resolve_tasks(["calls.yaml"])})

    program, settings, disk.lacks = "support.recording_program", {"KERNELCTL_RECORD": "calls.yaml"}, lacks
    disk.run(program, 1, **settings)
    for finished in disk.fault_at_every_step(fault, program, 1, 2, **settings):
        found, returned = counts(), Counter(["1", *finished.stdout.split()])
        if fault == "kill":
            assert found == returned
        else:
            assert finished.status == 0 and "not recording in" in finished.stderr
            assert Counter(["1"]) <= found <= returned == Counter("112")
        disk.run(program, 1, 2, **settings)
        assert counts() == found + Counter("12")


@pytest.mark.parametrize(("name", "fault"), [*((name, "full") for name in DOCUMENTS), ("schema", "kill")])
def test_an_output_file_is_replaced_whole_or_not_at_all(disk, name, fault):
    with JournalFile() as journal:
        journal.add(pair(1))
    command, out = ["kernelctl", *DOCUMENTS[name], "--json", "-o", "out/file"], Path("out/file")
    disk.run(*command)
    new = out.read_bytes()
    out.write_bytes(b"old")
    for finished in disk.fault_at_every_step(fault, *command):
        assert finished.status
        assert_explained(finished, "out/file")
        assert out.read_bytes() in (b"old", new)
        if fault == "kill":
            disk.run(*command)
        assert list(files_in("out")) == ["file"]


@pytest.mark.parametrize(("name", "fault"), [("init", "kill"), ("import", "full")])
def test_a_new_folder_is_finished_by_the_same_command(disk, name, fault):
    command = ["kernelctl", *FOLDERS[name], "--json"]
    disk.run(*command)
    whole = files_in("out")
    Path("out").rename("first")
    for finished in disk.fault_at_every_step(fault, *command):
        assert_explained(finished, "out")
        if fault == "full":
            assert files_in("out") == {}
        elif files_in("out") != whole:
            disk.run(*command)
            assert files_in("out") == whole


def test_every_command_explains_a_read_only_folder(disk):
    disk.run("kernelctl", *ESTIMATE, "-p", "m=8")
    with JournalFile() as journal:
        journal.add(pair(1))
    before, disk.lacks = files_in("."), "writes"
    measure = ["tune", "./kernel", "-p", "m=16", "-p", "n=8", "--tables", "tables"]
    commands = [("tables", [*ESTIMATE, "-p", "m=16"]), ("journal.sqlite", measure), ("bundle", BUILD)]
    commands += [("out", command) for command in FOLDERS.values()]
    commands += [("out", [*command, "-o", "out"]) for command in DOCUMENTS.values()]
    for file, command in commands:
        assert_explained(disk.run("kernelctl", *command, "--json", status=3), file)
    checks = disk.run("kernelctl", "doctor", "--tables", "tables", "--json", status=3).json["checks"]
    faults = [(check["check"], check["status"]) for check in checks if "Read-only file system" in check["detail"]]
    assert faults == [("cache", "failed"), ("tables", "warning")]
    assert files_in(".") == before


def test_a_dump_that_cannot_be_written_is_named(disk):
    planted = copy_kernel(PLANTED, "planted", params={"FAULT": {"values": ["wrong", "none"], "scope": "template"}})
    Path("cache/dumps").touch()
    finished = disk.run("kernelctl", "tune", planted.absolute(), "-p", "n=8", "--debug", "--json", status=3)
    assert_explained(finished, "cache/dumps")


def test_doctor_finds_a_full_disk(disk):
    Path("tables").mkdir()
    full = {"DISK_FAULT": "full", "DISK_STEP": "0"}
    checks = disk.run("kernelctl", "doctor", "--tables", "tables", "--json", status=3, **full).json["checks"]
    failed = {check["check"]: check["remedy"] for check in checks if check["status"] == "failed"}
    assert list(failed) == ["cache", "tables"] and all("Free some space" in remedy for remedy in failed.values())


def test_every_command_that_reads_the_journal_reports_damage(disk):
    with JournalFile() as journal:
        journal.add(row for m in range(40) for row in pair(m))
    with journal_path().open("r+b") as file:
        file.seek(4 * 4096)
        file.write(bytes(4096))
    tune = ["tune", "./kernel", "-p", "m=8", "-p", "n=8", "--tables", "tables"]
    for command in (tune, [*tune, "--fresh"], ["export", TRANSPOSE], [*DOCUMENTS["report"], "-o", "out"]):
        error = disk.run("kernelctl", *command, "--json", status=3).json["error"]
        assert error.startswith(f"{journal_path()}: the journal is damaged") and "move it away" in error
    checks = disk.run("kernelctl", "doctor", "--json", status=3).json["checks"]
    assert [check["remedy"][:12] for check in checks if check["status"] == "failed"] == ["Move it away"]
    journal_path().rename("damaged")
    disk.run("kernelctl", *tune)


@pytest.mark.parametrize("command", [["schema", "manifest"], ["report", RESULTS], [*ESTIMATE, "-p", "m=8", "--json"]])
def test_a_full_standard_output_is_named(disk, command):
    with Path("/dev/full").open("wb") as full, Path("log").open("wb") as log:
        assert disk.start("kernelctl", *command, stdout=full.fileno(), stderr=log.fileno()).wait() == 3
    assert Path("log").read_text().splitlines()[-1].startswith("error: standard output: No space left on device; free")


def test_everything_works_without_locks(disk):
    disk.lacks = "locks mmap"
    tunes = [disk.start("kernelctl", *ESTIMATE, "-p", f"m={m}") for m in (1, 2, 3)]
    assert [tune.wait() for tune in tunes] == [0, 0, 0]
    assert sizes_in_table("sm90") == [1, 2, 3]
    problem = ["./kernel", "-p", "m=8", "-p", "n=8"]
    disk.run("kernelctl", "tune", *problem, "--tables", "tables")
    assert ",ok," in disk.run("kernelctl", "export", *problem).stdout
    disk.run("kernelctl", *BUILD)
    for disk.lacks in ("locks", "locks writes"):
        assert disk.run("kernelctl", "lookup", *problem, "--bundle", "bundle", "--json").json["source"] == "exact"
    assert not [name for name in files_in(".") if Path(name).name.startswith(".")]
