"""The journal's file on disks that fail or lack locks, and after damage."""

import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import TESTS, TRANSPOSE
from support.faulty_disk import files_in
from support.journal_rows import pair

from kernelctl.errors import InputError, MachineError
from kernelctl.tuner import journal_file
from kernelctl.tuner.journal_file import JournalFile, journal_path, read_kernel_rows

ADD = "support.journal_rows"
RELEASED = TESTS / "storage/released"  # a journal of version 0.1, and what that version's `export` made of it


def rows_of(*numbers):
    return [row for number in numbers for row in pair(int(number))]


def fill(*numbers):
    with JournalFile() as journal:
        journal.add(rows_of(*numbers))


@pytest.mark.parametrize("fault", ["fail", "kill"])
@pytest.mark.parametrize("lacks", ["", "locks"])
def test_a_fault_at_any_step_loses_no_committed_row_and_splits_no_pair(disk, monkeypatch, lacks, fault):
    monkeypatch.setattr("kernelctl.files.locks.UNSIGNED_SECONDS", 0.01)
    monkeypatch.setattr(journal_file, "_supports_wal", lambda _: not lacks)
    disk.lacks = lacks
    for finished in disk.fault_at_every_step(fault, ADD, 1):
        if finished.status > 0:
            assert finished.status == 3
            assert finished.stderr.startswith(str(disk.root / "cache")) and "KERNELCTL_CACHE" in finished.stderr
            assert "damaged" not in finished.stderr
        found = read_kernel_rows("transpose")
        assert found in (rows_of(*finished.stdout.split()), rows_of(1))
        fill(2)
        assert read_kernel_rows("transpose") == found + rows_of(2)


@pytest.mark.parametrize("lacks", ["", "locks", "mmap"])
def test_processes_share_the_journal(disk, lacks):
    fill(0)
    disk.lacks = lacks
    writers = [disk.start(ADD, *range(first, first + 10)) for first in (1, 11, 21)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert sorted(read_kernel_rows("transpose"), key=lambda row: row.problem["m"]) == rows_of(*range(31))


def test_on_a_network_file_system_there_is_no_wal(monkeypatch):
    fill(1)
    monkeypatch.setattr(journal_file, "is_on_network", lambda _: True)
    with JournalFile() as journal:
        journal.add(rows_of(2))
        assert [path.name for path in Path("cache").glob("journal*")] == ["journal.sqlite"]
        assert journal.rows_with("m=1") == rows_of(1)


@pytest.mark.parametrize("lacks", ["", "writes", "locks", "locks writes"])
def test_a_released_journal_is_exported_whole_and_unchanged(disk, lacks):
    journal_path().write_bytes(gzip.decompress((RELEASED / "journal.sqlite.gz").read_bytes()))
    before, disk.lacks = files_in("cache"), lacks
    assert disk.run("kernelctl", "export", TRANSPOSE).stdout == (RELEASED / "export.csv").read_text()
    assert files_in("cache") == before


@pytest.mark.parametrize("lacks", ["", "locks"])
def test_a_released_journal_takes_new_rows(disk, lacks):
    journal_path().write_bytes(gzip.decompress((RELEASED / "journal.sqlite.gz").read_bytes()))
    old, disk.lacks = read_kernel_rows("transpose"), lacks
    disk.run(ADD, 1)
    assert len(old) > 8 and read_kernel_rows("transpose") == old + rows_of(1)


@pytest.mark.parametrize("lacks", ["writes", "locks writes"])
@pytest.mark.parametrize("has_shared_memory", [True, False])
def test_rows_that_are_still_in_the_log_are_read_from_a_read_only_folder(disk, lacks, has_shared_memory):
    disk.lacks = lacks
    with JournalFile() as journal:
        journal.add(rows_of(7))
        assert disk.run("kernelctl", "export", TRANSPOSE).stdout.count("7.125") == 2
        left_by_a_kill = {name: data for name, data in files_in("cache").items() if name.startswith("journal")}
    for name, data in left_by_a_kill.items():
        if has_shared_memory or not name.endswith("-shm"):
            Path("cache", name).write_bytes(data)
    assert disk.run("kernelctl", "export", TRANSPOSE).stdout.count("7.125") == 2


def test_damage_anywhere_is_reported_or_harmless():
    def is_reported(data):
        journal_path().write_bytes(data)
        try:
            with JournalFile() as journal:
                journal.check_all()
        except MachineError as error:
            assert str(error).startswith(f"{journal_path()}: the journal is damaged") and "move it away" in str(error)
            return True
        return False

    fill(*range(30))
    whole = journal_path().read_bytes()
    assert is_reported(whole[: len(whole) // 2])
    for at in range(0, len(whole), 4096):
        assert is_reported(whole[:at] + bytes(4096) + whole[at + 4096 :])
    for at in range(0, len(whole), 211):
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        assert is_reported(flipped) or read_kernel_rows("transpose") == rows_of(*range(30))


def test_in_a_large_journal_damage_is_found_when_it_is_read(monkeypatch):
    monkeypatch.setattr(journal_file, "MAX_CHECKED_BYTES", 0)
    fill(1, 2)
    journal_path().write_bytes(journal_path().read_bytes().replace(b"2.125", b"0.125"))
    with JournalFile() as journal:
        assert journal.rows_with("m=1") == rows_of(1)
        with pytest.raises(MachineError, match="a row is not as it was written"):
            journal.rows_with("m=2")


def test_a_newer_format_is_refused_and_left_alone():
    with closing(sqlite3.connect(journal_path())) as database:
        database.execute("PRAGMA user_version = 99")
    before = journal_path().read_bytes()
    for use in (JournalFile, lambda: read_kernel_rows("transpose")):
        with pytest.raises(InputError, match="format 99 is newer"):
            use()
    assert journal_path().read_bytes() == before


def test_the_work_for_one_problem_does_not_grow_with_the_journal():
    def instructions(journal, m):
        counted = []
        journal._wal.set_progress_handler(lambda: counted.append(1), 1)
        journal.add(rows_of(m))
        assert journal.rows_with(f"m={m}") == rows_of(m)
        journal._wal.set_progress_handler(None, 1)
        return len(counted)

    with JournalFile() as journal:
        journal.add(rows_of(*range(30)))
        small = instructions(journal, 10_000)
        journal.add(rows_of(*range(3000)))
        assert 0 < instructions(journal, 20_000) <= small
