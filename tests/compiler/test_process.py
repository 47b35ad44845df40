"""Compilers run in child processes, where a signal, a crash or a deadline costs at most one config."""

import errno
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from support import edit, sizes, small_transpose
from support.compiler import KERNEL, key, project

from kernelctl import worker
from kernelctl.compiler import cache
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.pool import CompilerPool
from kernelctl.compiler.request import RequestBuilder
from kernelctl.errors import InputError, MachineError

pytestmark = pytest.mark.empty_cache

SLOW = """template <int D> __device__ __forceinline__ float slow(float v) {
    if constexpr (D == 0) return sinf(v); else return slow<D - 1>(slow<D - 1>(v) + D); }
#define VALUE slow<DEPTH>(*x)"""


@pytest.fixture
def unit():
    return project(source=KERNEL, defines=("VALUE=1",))


@pytest.fixture
def signals(monkeypatch):
    """Return a list. Each request that a compiler process is given takes a signal from it, and sends that first."""
    pending, send = [], worker._send

    def disturbed(connection, request):
        if request[0] == "compile" and pending:
            os.kill(children[-1].pid, pending.pop(0))
            children[-1].wait()
        send(connection, request)

    def start(self, original=worker.Worker._start):
        children.append((child := original(self))[0])
        return child

    children = []
    monkeypatch.setattr(worker.Worker, "_start", start)
    monkeypatch.setattr(worker, "_send", disturbed)
    return pending


def test_the_application_never_runs_the_compiler_itself(unit):
    program = f"""
from pathlib import PosixPath
from cuda.bindings import nvrtc
from kernelctl.compiler.request import RequestBuilder
from kernelctl.spec.plan import CompileUnit
del nvrtc.nvrtcCompileProgram  # which installs signal handlers that exit the process
request = RequestBuilder()({unit!r})
print(request.version, RequestBuilder().build({unit!r}).resources.symbol)"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split()[::2] == ["nvrtc", "_Z1kPf"]
    assert printed.count(".") == 2  # the version has its patch level


@pytest.mark.parametrize("sent", [[signal.SIGTERM, signal.SIGKILL, signal.SIGINT], [signal.SIGSEGV]])
def test_a_signal_from_outside_is_not_blamed_on_the_config(unit, signals, sent):
    signals += sent
    assert isinstance(RequestBuilder().build(unit), Cubin)
    assert not signals


def test_writing_to_a_dead_compiler_raises_no_signal_in_the_application(unit, signals):
    signals.append(signal.SIGKILL)
    received = []
    previous = signal.signal(signal.SIGPIPE, lambda number, _: received.append(number))
    try:
        assert isinstance(RequestBuilder().build(unit), Cubin)
    finally:
        signal.signal(signal.SIGPIPE, previous)
    assert received == []


def test_the_exit_status_of_nvrtcs_signal_handler_is_no_crash(unit, monkeypatch):
    monkeypatch.setattr(worker, "_send", lambda connection, _: connection.send(("__init__", (os._exit, 4))))
    with pytest.raises(MachineError, match=r"killed from outside.*exit status 4"):
        RequestBuilder().build(unit)


def test_a_compiler_that_is_always_killed_is_the_machines_fault(unit, signals):
    signals += [signal.SIGKILL] * 5
    with pytest.raises(MachineError, match=r"killed from outside.*SIGKILL.*--jobs"):
        RequestBuilder().build(unit)
    assert cache.fetch(key(unit)) is None


def test_a_repeated_crash_costs_one_config_and_is_not_cached(unit, signals):
    signals += [signal.SIGSEGV] * 2
    with CompilerPool(1) as pool:
        assert pool.build(unit).reason == "the compiler crashed: the worker process died (SIGSEGV)"
        assert isinstance(pool.build(replace(unit, defines=("VALUE=2",))), Cubin)
    assert isinstance(RequestBuilder().build(unit), Cubin)


def test_a_slow_config_is_cut_short_and_tried_again_with_a_higher_limit(monkeypatch):
    unit = project(source=SLOW + KERNEL, defines=("DEPTH=3",))
    with CompilerPool(1, deadline=0.001) as pool:
        assert pool.build(unit).reason.startswith("compiling timed out after 0.001 s; --compile-deadline")
    monkeypatch.setenv("KERNELCTL_COMPILE_DEADLINE", "0.002")
    assert "after 0.002 s" in RequestBuilder().build(unit).reason
    assert isinstance(RequestBuilder(deadline=600).build(unit), Cubin)


@pytest.mark.parametrize("text", ["nan", "inf", "0", "-1", "soon"])
def test_a_bad_deadline_in_the_environment_is_explained(monkeypatch, text):
    monkeypatch.setenv("KERNELCTL_COMPILE_DEADLINE", text)
    with pytest.raises(InputError, match="KERNELCTL_COMPILE_DEADLINE"):
        CompilerPool(1)


@pytest.mark.parametrize(
    "command",
    [
        ["candidates", "--compile", "--fast", *sizes(m=9, n=9), "--target", "sm90"],
        ["build", "--target", "sm90", "--out", "bundle"],
        ["bench", *sizes(m=9, n=9)],
    ],
)
def test_each_command_that_compiles_takes_the_deadline(cli, command):
    finished = cli(*command, small_transpose(), "--compile-deadline", "0.001", status=1)
    assert "compiling timed out after 0.001 s" in finished.stdout + finished.stderr


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_cache_that_cannot_be_written_costs_only_time(unit, monkeypatch, tmp_path, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    with CompilerPool(1) as pool:
        assert pool.build(unit).resources.symbol == "_Z1kPf"
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_candidates_shows_the_whole_log_and_fails_when_nothing_compiles(cli):
    kernel = small_transpose()
    edit(kernel / "transpose.cu", "__syncthreads();", "*y = first_typo;\n*y = second_typo;")
    command = ["candidates", kernel, *sizes(m=9, n=9), "--target", "sm90", "--compile"]
    text = cli(*command, status=1)
    assert text.stdout.count('identifier "second_typo" is undefined') == 1
    assert "no config compiles" in text.stderr
    assert ["second_typo" in row["log"] for row in cli(*command, "--json", status=1).json] == [True] * 4
