"""This module keeps the journal's rows in a SQLite file, and explains what can go wrong with that file.

On a local disk the file is in WAL mode, where a commit waits for no sync. WAL needs locks and memory that all users of
the file share, so elsewhere each transaction opens the file anew, under kernelctl's own lock on the folder.
"""

import fcntl
import json
import mmap
import shutil
import sqlite3
import tempfile
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from kernelctl.errors import InputError, MachineError, StorageError, naming_file, remedy_for
from kernelctl.files import cache_folder, is_on_network, locked
from kernelctl.measure.results import Result, result_from_json, result_to_json

FORMAT = 1
MAX_CHECKED_BYTES = 32 << 20  # in a larger journal, only `doctor` looks for damage in rows that the command never reads

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS results (
    setting TEXT, build TEXT, stage TEXT, heat TEXT,
    kernel TEXT, gpu TEXT, problem TEXT, variant TEXT, config TEXT, result TEXT,
    PRIMARY KEY (setting, stage, build)
);
CREATE TABLE IF NOT EXISTS passes (setting TEXT, build TEXT, PRIMARY KEY (setting, build));
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_ELSEWHERE = "or set KERNELCTL_CACHE to another folder"
_REMEDIES = {
    sqlite3.SQLITE_FULL: "free some space on that disk",
    sqlite3.SQLITE_IOERR: "check that its disk works and has room, within your quota and `ulimit -f`",
    sqlite3.SQLITE_READONLY: "change the permissions of the file and its folder",
    sqlite3.SQLITE_CANTOPEN: "check the permissions of the file and its folder, and that the disk has room",
    sqlite3.SQLITE_BUSY: "end the program that holds it",
}


class JournalRow(NamedTuple):
    """A `JournalRow` is one result. Its fields up to `config` are the table's columns."""

    setting: str  # a hash of the case, the GPU and all else that results depend on
    build: str  # identifies the cubins and the launch
    stage: str
    heat: str  # shared by results that were measured together
    kernel: str
    gpu: str
    problem: dict[str, Any]
    variant: str
    config: dict[str, Any]
    result: Result
    deadline: float


def journal_path() -> Path:
    """Return where the journal is kept."""
    return cache_folder() / "journal.sqlite"


class JournalFile:
    """A `JournalFile` is the journal, open for writing. Threads may share it, and processes may each have one."""

    def __init__(self) -> None:
        self.path = journal_path()
        self._lock = threading.Lock()
        self._wal: sqlite3.Connection | None = None
        with _explaining_errors(self.path), locked(self.path.parent), ExitStack() as opened:
            if uses_wal := _supports_wal(self.path.parent):
                database = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
            else:
                database = _connect_without_locks(self.path)
            opened.callback(database.close)
            _check(database, self.path)
            if uses_wal:
                database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            database.executescript(_SCHEMA)
            if uses_wal:
                self._wal = database
                opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._wal:
                self._wal.close()

    def rows_with(self, setting: str) -> list[JournalRow]:
        """Return the rows that were measured under one setting."""
        with self._transaction() as database:
            return list(map(_decode, database.execute("SELECT * FROM results WHERE setting = ?", [setting])))

    def add(self, rows: Iterable[JournalRow]) -> None:
        """Store all of these rows or none of them, replacing any of the same setting, stage and build."""
        encoded = list(map(_encode, rows))
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", encoded)

    def passes_with(self, setting: str) -> set[str]:
        """Return the builds that have passed an untimed check under one setting."""
        with self._transaction() as database:
            return {build for (build,) in database.execute("SELECT build FROM passes WHERE setting = ?", [setting])}

    def set_passes(self, setting: str, verdicts: Mapping[str, bool]) -> None:
        """Store which builds have passed an untimed check, and forget any earlier pass of those that have not."""
        with self._transaction() as database:
            for build, has_passed in verdicts.items():
                insert, delete = (
                    "INSERT OR IGNORE INTO passes VALUES (?, ?)",
                    "DELETE FROM passes WHERE (setting, build) = (?, ?)",
                )
                database.execute(insert if has_passed else delete, [setting, build])

    def check_all(self) -> None:
        """Read every page and every row, and raise MachineError if one is damaged."""
        with self._transaction() as database:
            _check_pages(database)
            for columns in database.execute("SELECT * FROM results"):
                _decode(columns)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, _explaining_errors(self.path), ExitStack() as held:
            if not (database := self._wal):
                held.enter_context(locked(self.path.parent))
                database = held.enter_context(closing(_connect_without_locks(self.path)))
            with database:
                yield database


def read_kernel_rows(kernel: str) -> list[JournalRow]:
    """Return a kernel's rows, oldest first. This works on a journal that cannot be written."""
    path = journal_path()
    with _explaining_errors(path), ExitStack() as held:
        if not path.is_file():
            return []
        with suppress(StorageError):  # the lock may need a file
            held.enter_context(locked(path.parent))
        database = _connect_to_read(path, held)
        if not _check(database, path):
            return []
        return list(map(_decode, database.execute("SELECT * FROM results WHERE kernel = ? ORDER BY rowid", [kernel])))


def _supports_wal(folder: Path) -> bool:
    """Return whether a folder is on a local disk that has locks and shared mappings."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.truncate(1)
        try:
            fcntl.lockf(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            mmap.mmap(probe.fileno(), 1).close()
        except OSError:
            return False
    return not is_on_network(folder)


def _connect(path: Path, options: str, timeout: float = 0) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?{options}", timeout, uri=True)


def _connect_without_locks(path: Path) -> sqlite3.Connection:
    """Open a file that nobody else is using, and take it out of WAL mode."""
    database = _connect(path, "vfs=unix-none")
    try:
        # Only in the exclusive mode can SQLite read a WAL with no shared memory.
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = DELETE")
    except sqlite3.Error:
        database.close()
        raise
    return database


def _connect_to_read(path: Path, held: ExitStack) -> sqlite3.Connection:
    """Open the journal without writing to it, for as long as `held` lasts. The caller has locked the folder."""
    logs = [log for suffix in ("-wal", "-journal") if (log := path.with_name(path.name + suffix)).exists()]
    if not logs:
        return held.enter_context(closing(_connect(path, "immutable=1")))
    # A run is under way or was killed, and its latest rows are in the log.
    with suppress(sqlite3.OperationalError):
        database = held.enter_context(closing(_connect(path, "mode=ro", timeout=2)))
        database.execute("PRAGMA user_version")
        return database
    # Recovering that log needs a write, so do it on a copy.
    copies = Path(held.enter_context(tempfile.TemporaryDirectory()))
    for file in (path, *logs):
        with file.open("rb") as source, naming_file(copies / file.name), (copies / file.name).open("wb") as copy:
            shutil.copyfileobj(source, copy)
    return held.enter_context(closing(_connect_without_locks(copies / path.name)))


def _check(database: sqlite3.Connection, path: Path) -> int:
    """Return the journal's format, or 0 if it is empty. Refuse one that is too new or damaged."""
    found: int = database.execute("PRAGMA user_version").fetchone()[0]
    if found > FORMAT:
        raise InputError(f"{path}: format {found} is newer than this kernelctl reads (format {FORMAT})")
    if path.stat().st_size <= MAX_CHECKED_BYTES:
        _check_pages(database)
    return found


def _check_pages(database: sqlite3.Connection) -> None:
    if database.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
        raise sqlite3.DatabaseError("it fails SQLite's integrity check")


def _encode(row: JournalRow) -> list[str]:
    """Return a row's columns. The last holds a checksum, since SQLite does not notice damage inside a value."""
    columns = [*row[:6], json.dumps(row.problem), row.variant, json.dumps(row.config)]
    fields = {"result": result_to_json(row.result), "deadline": row.deadline}
    return [*columns, json.dumps(fields | {"crc32": _checksum(columns, fields)})]


def _decode(columns: tuple[Any, ...]) -> JournalRow:
    try:
        setting, build, stage, heat, kernel, gpu, problem, variant, config, text = columns
        fields = json.loads(text)
        stated = fields.pop("crc32", None)  # optional in format 1
        if len(fields) != 2 or stated not in (None, _checksum(list(columns[:-1]), fields)):
            raise ValueError
        problem, config, result = json.loads(problem), json.loads(config), result_from_json(fields["result"])
        deadline = float(fields["deadline"])
        return JournalRow(setting, build, stage, heat, kernel, gpu, problem, variant, config, result, deadline)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise sqlite3.DatabaseError("a row is not as it was written") from None


def _checksum(columns: list[Any], fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps([columns, fields]).encode())


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    """Turn a failure into a MachineError that names the journal and the remedy."""
    try:
        yield
    except OSError as error:
        name = error.filename if isinstance(error, StorageError) else path
        raise MachineError(f"{name}: {error.strerror or error}; {remedy_for(error)}, {_ELSEWHERE}") from None
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if remedy := _REMEDIES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
            raise MachineError(f"{path}: {error}; {remedy}, {_ELSEWHERE}") from None
        cause = str(error).partition(" with text ")[0]  # the rest would quote the damaged bytes
        raise MachineError(f"{path}: the journal is damaged ({cause}); move it away, {_ELSEWHERE}") from None
