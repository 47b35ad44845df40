"""These tests show that no config is blamed for a signal from outside, or for a job that was suspended."""

import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
from support import small_transpose
from support.runners import compile_on

from kernelctl.errors import MachineError
from kernelctl.measure.local_runner import MAX_KILLS, LocalRunner
from kernelctl.measure.results import Timing
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.timer import FIRST_LOOK, SEMIFINAL, GraphTimer, Suspensions, TimedGraph
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.worker import Worker, WorkerDied

EXTERNAL = [signal.SIGTERM, signal.SIGKILL, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGRTMIN + 1]


@pytest.fixture
def runner(fake):
    with LocalRunner() as opened:
        yield opened


@pytest.fixture
def work(runner):
    return compile_on(runner, load_manifest(small_transpose()), {"m": 8, "n": 8})


def signal_before(runner, method, signals):
    """Send the runner's worker the next of the signals just before each call of a method."""
    call = runner._worker.call

    def disturbed(name, *args, **keywords):
        if name == method and signals:
            process = runner._worker._child[0]
            os.kill(process.pid, signals.pop())
            process.wait()
        return call(name, *args, **keywords)

    runner._worker.call = disturbed


@pytest.mark.parametrize("number", [*EXTERNAL, signal.SIGABRT])
def test_a_death_says_whether_it_came_from_outside(number):
    with pytest.raises(WorkerDied) as died:
        Worker(__import__, "signal").call("raise_signal", number, deadline=60)
    assert died.value.is_external == (number in EXTERNAL)


@pytest.mark.parametrize("method", ["load", "screen", "gpu_state", "enter", "take_turn", "recheck", "check"])
def test_a_measurement_whose_worker_is_killed_is_taken_again(runner, work, method):
    (case, compiled), signals = work, [signal.SIGTERM, signal.SIGABRT]
    signal_before(runner, method, signals)
    assert isinstance(runner.screen(case, compiled, 0), Timing)
    assert runner.compare(case, {"a": compiled}, 2, SEMIFINAL)["a"].turns == 2
    assert runner.check(case, [compiled]) == [None]
    assert not signals


def test_endless_kills_end_the_run_and_a_crash_that_repeats_is_the_configs(runner, work):
    signal_before(runner, "screen", [signal.SIGABRT] * 2 + [signal.SIGKILL] * MAX_KILLS)
    with pytest.raises(MachineError, match="killed from outside"):
        runner.screen(*work, 0)
    assert runner.screen(*work, 0).cause == "crash"


def test_a_suspended_worker_is_not_late():
    worker = Worker(__import__, "os")
    pid = worker.call("getpid", deadline=60)
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(1.5, os.kill, [pid, signal.SIGCONT]).start()
    assert worker.call("getpid", deadline=1) == pid
    worker.stop()


SUSPENDED_JOB = """
import os
from kernelctl.worker import Worker
worker = Worker(__import__, "os")
worker.call("getpid", deadline=60)
# The shell suspends both processes, and resumes the parent well before the worker.
script = f"kill -STOP {os.getpid()} $PPID; sleep 1.2; kill -CONT {os.getpid()}; sleep 0.2; kill -CONT $PPID; sleep 0.2"
assert worker.call("system", script, deadline=1) == 0
"""


def test_a_suspended_job_is_not_late():
    Path("job.py").write_text(SUSPENDED_JOB)
    subprocess.run([sys.executable, "job.py"], check=True, timeout=100)


def test_samples_that_include_a_suspension_are_taken_again(fake, monkeypatch, request):
    harness = Harness()
    timer = GraphTimer(harness)
    timed = TimedGraph(harness.stream, [lambda: harness.run("sweep", 0, 0, 0, threads=1)], 1)
    undisturbed, launch, pauses = timer.sample(timed, FIRST_LOOK, 0), fake.cuGraphLaunch, [1e6, 0]

    def launch_after_pause(*args):
        if pauses and (pause := pauses.pop()):
            fake._clock += pause
            signal.raise_signal(signal.SIGCONT)
        launch(*args)

    monkeypatch.setattr(fake, "cuGraphLaunch", launch_after_pause)
    request.addfinalizer(lambda: signal.signal(signal.SIGCONT, signal.SIG_DFL))
    Suspensions.watch()
    assert timer.sample(timed, FIRST_LOOK, 0) == pytest.approx(undisturbed)
    assert not pauses


def test_a_worker_whose_parent_is_gone_before_the_reply_ends_quietly():
    ours, theirs = socket.socketpair()
    ours.shutdown(socket.SHUT_RD)
    with Connection(ours.detach()) as connection, theirs:
        connection.send(("__init__", (dict,)))
        command = [sys.executable, "-m", "kernelctl.worker", str(theirs.fileno())]
        ended = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True, text=True, timeout=100)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False)
