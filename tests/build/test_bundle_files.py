"""A bundle's files are replaced together, whatever fails, and are read wherever they lie."""

import errno
import fcntl
import itertools
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import entry, small_transpose, write_table

from kernelctl.build.bundled_kernel import gather
from kernelctl.build.writer import HEADER, write_bundle
from kernelctl.compiler.request import RequestBuilder
from kernelctl.errors import StorageError
from kernelctl.runtime import bundle
from kernelctl.runtime.bundle import INDEX, Bundle
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.tables.folders import find_tables

OUT = Path("bundle")


def contents(folder):
    """Return all that is under a folder, hidden files and empty folders included. A link counts as its destination."""
    return {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def index_and_header(folder):
    return [path.read_bytes() if path.exists() else None for path in (Path(folder, INDEX), Path(folder, HEADER))]


@pytest.fixture
def build(monkeypatch):
    """Return a function that writes the `old` or the `new` bundle. Clean copies are in folders of those names."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    manifest, kernels = load_manifest(small_transpose()), {}
    for version, tile in (("old", 16), ("new", 32)):
        write_table(manifest, [entry(manifest, {"m": 70, "n": 50}, TILE=tile, PAD=0)])
        kernel = kernels[version] = gather(manifest, find_tables(manifest, [Path("tables")]), ["sm90"], [], False)
        kernel.cubins.update({unit: RequestBuilder().build(unit) for _, unit in kernel.units()})
        write_bundle(Path(version), [kernel], "kernelctl", False)
    return lambda version, folder=OUT: write_bundle(folder, [kernels[version]], "kernelctl", False)


@contextmanager
def before_each_change(action):
    """Call `action` before each system call that changes or syncs a file, except those that it makes itself."""
    busy = []

    def watched(function):
        def call(*args, **options):
            if not busy:
                busy.append(True)
                try:
                    action()
                finally:
                    busy.clear()
            return function(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "link", "mkdir", "replace", "rmdir", "symlink", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def states_after_a_kill(run):
    """Return a copy of the bundle as it was before each change, which is what a kill there leaves."""
    copies = []

    def copy():
        copies.append(Path(f"killed-{len(copies)}"))
        shutil.copytree(OUT, copies[-1], symlinks=True)

    OUT.mkdir(exist_ok=True)
    with before_each_change(copy):
        run()
    return copies


def fails_with(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("first_build", [True, False])
def test_a_kill_at_any_step_leaves_the_old_bundle_or_the_new_and_the_next_build_clears_up(build, first_build):
    if not first_build:
        build("old")
    versions, seen = [index_and_header(OUT), index_and_header("new")], []
    for step, folder in enumerate(states_after_a_kill(lambda: build("new"))):
        seen.append(versions.index(index_and_header(folder)))
        if (folder / INDEX).exists():
            Bundle(folder).store("transpose")
        next_build = ("old", "new")[step % 2]
        build(next_build, folder)
        assert contents(folder) == contents(next_build)
    assert seen == sorted(seen) and min(seen.count(0), seen.count(1)) > 5


def test_a_failure_at_any_step_changes_nothing_or_leaves_the_new_bundle(build):
    outcomes = []
    for step in itertools.count():
        build("old")
        assert contents(OUT) == contents("old")
        calls = itertools.count()
        try:
            with before_each_change(lambda: next(calls) == step and fails_with(errno.ENOSPC)()):  # noqa: B023
                build("new")
        except StorageError as error:
            assert "bundle" in str(error) and "free some space" in str(error)
        if next(calls) <= step:
            break
        outcomes.append(index_and_header(OUT) == index_and_header("new"))
        assert outcomes[-1] or contents(OUT) == contents("old")
        Bundle(OUT).store("transpose")
    assert outcomes.count(False) > 10


def test_without_links_the_header_is_missing_rather_than_wrong(build, monkeypatch):
    build("old")
    monkeypatch.setattr(os, "symlink", fails_with(errno.EPERM))
    versions = dict(map(index_and_header, ("old", "new")))
    for index, header in map(index_and_header, states_after_a_kill(lambda: build("new"))):
        assert header in (None, versions[index])
    assert contents(OUT) == contents("new")


def test_a_linked_header_is_written_through_and_keeps_its_mode(build):
    build("old")
    Path("include").mkdir()
    (OUT / HEADER).rename("include/kernels.h").chmod(0o640)
    (OUT / HEADER).symlink_to("../include/kernels.h")
    build("new")
    assert (OUT / HEADER).is_symlink()
    assert contents("include") == {"kernels.h": Path("new", HEADER).read_bytes()}
    assert Path("include/kernels.h").stat().st_mode & 0o777 == 0o640


def test_without_flock_a_bundle_is_built_and_then_read_from_a_read_only_folder(build, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fails_with(errno.ENOSYS))
    build("old")
    build("new")
    assert contents(OUT) == contents("new")
    open_file = os.open

    def read_only(path, flags, *args, **options):
        return (fails_with(errno.EROFS) if flags & os.O_CREAT else open_file)(path, flags, *args, **options)

    monkeypatch.setattr(os, "open", read_only)
    assert Bundle(OUT).store("transpose").tables[0].entries[0].candidate.config["TILE"] == 32


def test_a_reader_that_has_no_lock_starts_again_when_a_build_overtakes_it(build, monkeypatch):
    build("old")
    read_index, builds = bundle._read_index, ["new"]

    def overtaken(path):
        index = read_index(path)
        while builds:
            build(builds.pop())
        return index

    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(bundle, "_read_index", overtaken)
    assert Bundle(OUT).index == Bundle(Path("new")).index
