"""These tests cover how the users of one machine take turns on a GPU."""

import errno
import fcntl
import os
import stat
import tempfile

import pytest

from kernelctl.measure import gpu_lock as module
from kernelctl.measure.gpu_lock import gpu_lock


class Waited(Exception):
    pass


def refuse_to_wait():
    raise Waited


@pytest.fixture
def shared(tmp_path, monkeypatch):
    (folder := tmp_path / "shared").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    previous = os.umask(0o077)
    yield folder
    os.umask(previous)


@pytest.mark.parametrize("has_flock", [True, False])
def test_the_lock_is_open_to_all_users_whatever_the_umask_and_has_one_holder(shared, monkeypatch, has_flock):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", no_flock)
    with gpu_lock("a", refuse_to_wait):
        [folder] = shared.iterdir()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o777
        assert [bool(file.stat().st_mode & stat.S_IROTH) for file in folder.glob("*.lock")] == [True] * (not has_flock)
        with pytest.raises(Waited), gpu_lock("a", refuse_to_wait):
            pass
        with gpu_lock("b", refuse_to_wait):
            pass
    with gpu_lock("a", refuse_to_wait):
        pass


def test_a_run_that_loses_the_race_to_create_the_lock_does_not_replace_it(shared):
    with gpu_lock("a", refuse_to_wait):
        [folder] = shared.iterdir()
        module._create_for_all_users(folder)
        assert [*shared.iterdir()] == [folder]
        with pytest.raises(Waited), gpu_lock("a", refuse_to_wait):
            pass
