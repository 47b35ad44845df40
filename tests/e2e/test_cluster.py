"""`tune --cluster`, on a real Dask cluster on loopback whose workers have the fake driver."""

import json
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import distributed
import numpy as np
import pytest
from click.testing import CliRunner
from support import H100, PLANTED, ROW_SUMS, copy_kernel, edit, sizes, small_transpose
from support.cli import Cli, Finished
from support.defined import define_times
from support.runners import compile_on

import kernelctl
from kernelctl.cli import main
from kernelctl.measure.cluster import connection, discovery
from kernelctl.measure.devices import GpuFilter
from kernelctl.spec.manifest.reader import load_manifest

SMALL = sizes(m=70, n=50)
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
REFERENCE = """
from pathlib import Path
from helpers.flip import flip

def transpose(x):
    assert "workers" in Path(__file__).parts, "the original was read, not the copy that was sent"
    assert {path.name for path in Path(__file__).parent.rglob("*.*")} == {"reference.py", "flip.py", "axes.txt"}
    return flip(x, Path(__file__).with_name("axes.txt").read_text())
"""


def run_here(*args, status=0):
    """Run a command in this process, which has imported Dask already, and has no fake driver."""
    result = CliRunner().invoke(main, [*map(str, args)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return Finished(status, result.stdout, result.stderr)


class Cluster:
    """Each worker has folders of its own, and the run has no GPU."""

    def __init__(self, cli, stack):
        self._cli, self._stack = cli, stack
        self.scheduler = self._dask("scheduler", "scheduler", "--port", "0", "--scheduler-file", "../scheduler.json")
        self.client = distributed.Client(scheduler_file="workers/scheduler.json", timeout=120, set_as_default=False)
        stack.callback(self.client.close)
        self.address = self.client.scheduler.address
        self.command = ["tune", "--json", "--tables", "tables", "--cluster", self.address]

    def add(self, name, /, resources="GPU=1", **gpu):
        options = ["--name", name, "--no-nanny", "--nthreads", "1", "--resources", resources]
        return self._dask(name, "worker", self.address, *options, **{"host": name} | gpu)

    def addresses(self, count):
        """Return the workers by name, once there are that many."""
        self.client.wait_for_workers(count, timeout=120)
        return {worker["name"]: address for address, worker in self.client.scheduler_info(-1)["workers"].items()}

    def tune(self, *args, status=0):
        return run_here(*self.command, *args, status=status)

    def _dask(self, name, /, *args, **gpu):
        folder = Path("workers", name).resolve()
        folder.mkdir(parents=True)
        environment = self._cli.environment(**gpu) | {"TMPDIR": str(folder)}
        command = [sys.executable, "-m", "dask", *args, *LOOPBACK]
        process = self._stack.enter_context(subprocess.Popen(command, env=environment, cwd=folder))
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def cluster(cli):
    with ExitStack() as stack:
        yield Cluster(cli, stack)


def read_until(process, text):
    said = ""
    for line in process.stderr:
        if text in line:
            return
        said += line
    pytest.fail(f"the run ended without saying {text!r}:\n{said}")


def test_a_killed_workers_work_is_done_once_elsewhere_and_each_model_gets_its_table(cli, cluster):
    cluster.add("steady")
    doomed = cluster.add("doomed", kill_parent_at_graph=[3, "SIGKILL"])
    cluster.add("other", name="NVIDIA H200", speed=0.5)
    problems = [small_transpose(top={"data": ["axes.txt"]}), *sizes(m="70,71,72", n=50)]
    Path("kernel/axes.txt").write_text("1 0")
    alone = cli("tune", "--json", "--tables", "alone", *problems).json
    Path("kernel/helpers").mkdir()
    Path("kernel/helpers/flip.py").write_text("def flip(x, axes): return x.transpose(*map(int, axes.split()))")
    Path("kernel/private.txt").touch()
    Path("kernel/reference.py").write_text(REFERENCE)
    addresses = cluster.addresses(3)

    result = cluster.tune(*problems)
    run, [other] = result.json, result.json["other_gpus"]
    assert doomed.wait(60) == -signal.SIGKILL
    assert f"lost worker {addresses['doomed']}" in result.stderr
    assert [worker["name"] for worker in run["workers"] if worker["lost"]] == [f"worker {addresses['doomed']}"]
    for each in (run, other):
        assert [sum(worker[kind] for worker in each["workers"]) for kind in ("screened", "heats")] == [12, 3]
    assert [row["candidates"] for row in run["rows"]] == [row["candidates"] for row in alone["rows"]]
    tables = {path.parent.name: path.read_text() for path in Path("tables").glob("*/transpose.yaml")}
    assert tables.keys() == {H100.name, "h200-132sm"}
    assert tables[H100.name] == Path("alone", H100.name, "transpose.yaml").read_text()
    assert other["rows"][0]["us"] == pytest.approx(run["rows"][0]["us"] / 2, rel=0.001)
    with closing(sqlite3.connect("cache/journal.sqlite")) as journal:  # the local tune's, and one for each model
        assert journal.execute("SELECT count(*) FROM results WHERE stage = 'screen'").fetchone() == (3 * 12,)

    result = cluster.tune(*problems, "--gpu", "h200-132sm", "--target", "90")
    assert f"leaving out worker {addresses['steady']}: it is {H100.name}" in result.stderr
    assert ("other_gpus" in result.json, [row["measured"] for row in result.json["rows"]]) == (False, [0, 0, 0])


def test_a_newcomer_takes_over_from_the_last_worker_and_a_killed_run_frees_it(cli, cluster):
    cluster.add("first", kill_parent_at_graph=[3, "SIGKILL"])
    # A reference in CUDA, whose source is not sent.
    launch = {"source": "transpose.cu", "entry": "transpose", "grid": "cdiv(n, 32), cdiv(m, 32)", "block": "32, 8"}
    reference = launch | {"defines": {"TILE": 32, "ROWS": 8, "PAD": 0}, "args": "y, x, i32(m), i32(n)"}
    kernel = small_transpose(top={"reference": reference})
    cluster.addresses(1)
    with ExitStack() as stack:

        def start(*args):
            run = stack.enter_context(cli.start(*cluster.command, *args, present=False))
            stack.callback(run.kill)
            return run

        endless = start(kernel, *sizes(m=", ".join(map(str, range(70, 120))), n=50))
        read_until(endless, "waiting up to 60 s for another")
        cluster.add("second", processes=1)
        read_until(endless, "another process has this GPU open")
        read_until(endless, "transpose m=70 n=50: ")
        endless.send_signal(signal.SIGSTOP)
        planted = copy_kernel(PLANTED, "planted", params={"FAULT": {"values": ["wrong", "none"], "scope": "template"}})
        waiting = start(planted, *sizes(n=100), "--debug")
        read_until(waiting, "waiting for another kernelctl run on worker")
        endless.kill()
        [row] = json.loads(waiting.communicate(timeout=120)[0])["rows"]
        dump = Path(row["candidates"][0]["reason"].rpartition("see ")[2])
        assert dump.is_relative_to(Path("cache").resolve())
        assert np.flatnonzero(np.load(dump)["y"] != np.load(dump)["y_expected"]).tolist() == [50]

        orphan = start(kernel, *sizes(m=", ".join(map(str, range(500, 550))), n=50))
        read_until(orphan, "transpose m=500 n=50: ")
        cluster.scheduler.kill()
        assert "the same command resumes" in json.loads(orphan.communicate(timeout=50)[0])["error"]
        assert orphan.returncode == 3


def test_a_cluster_checks_configs_and_one_that_cannot_do_the_work_is_refused_by_cause(cluster, monkeypatch):
    monkeypatch.setattr(discovery, "FIRST_WORKER_TIMEOUT", 0)
    cluster.add("plain", resources="MEMORY=1")
    problem = [small_transpose(), *SMALL]
    cluster.addresses(1)
    assert "has no GPU worker; start one with `dask worker" in cluster.tune(*problem, status=3).stderr
    cluster.add("gpu")
    address = cluster.addresses(2)["gpu"]

    def error_after(code, status=3):
        cluster.client.run(exec, code, {}, workers=[address])
        return cluster.tune(*problem, status=status).json["error"]

    with discovery.WorkerDiscovery(cluster.address, GpuFilter(None, False), 10, print, False) as found:
        [pool], row_sums = found.runner_pools(), load_manifest(ROW_SUMS)
        larger = compile_on(pool, row_sums, {"m": 50, "biased": 0}, SPLITS=4)
        smaller = compile_on(pool, row_sums, {"m": 7, "biased": 0}, SPLITS=2, RESETS=0)
        assert pool.check(larger[0], [larger[1]]) == [None]
        assert pool.check(smaller[0], [smaller[1]])[0].cause == "workspace_dirty"
        assert pool.compare_rows(*larger, *smaller).cause == "not_batch_invariant"

    original = Path("kernel/reference.py").read_text()
    Path("kernel/reference.py").write_text(f"open(__file__.replace('reference.py', 'kernel.yaml')).close()\n{original}")
    assert "and the files under the manifest's `data`" in error_after("", 2)
    Path("kernel/reference.py").write_text(original)
    edit("kernel/reference.py", "return", "return 1 / 0 +")
    assert error_after("", 2).startswith(f"{Path('kernel/reference.py').resolve()}:transpose raised ZeroDivisionError")
    other_nvrtc = "from kernelctl.compiler.backends import nvrtc; nvrtc.version = lambda: 'nvrtc 12.9.1'"
    assert f"worker {address} has nvrtc 12.9.1, and this machine has nvrtc 13." in error_after(other_nvrtc)
    assert "has kernelctl 0.0.1, and" in error_after("import kernelctl.version as v; v.__version__ = '0.0.1'")
    assert "has no kernelctl, and" in error_after("import sys; sys.modules['kernelctl.version'] = None")
    assert not Path("tables").exists()


def test_a_bad_address_is_refused(monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT", 0.3)
    command = ["tune", small_transpose(), *SMALL, "--cluster"]
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert f"cannot reach a Dask scheduler at {address}" in run_here(*command, address, status=3).stderr
        unheard.listen()
        assert "nothing answers as one" in run_here(*command, address, status=3).stderr
        assert "name no CA file and certificate" in run_here(*command, f"tls://{address}", status=2).stderr
        assert "--devices and --timing do not apply" in run_here(*command, address, "--devices", "all", status=2).stderr
    assert "expected a scheduler's address" in run_here(*command, "", status=2).stderr


@pytest.mark.gpu
def test_one_worker_with_a_real_gpu(tmp_path):
    with ExitStack() as stack:
        cluster = Cluster(Cli(False, tmp_path), stack)
        cluster.add("gpu")
        cluster.addresses(1)
        run = cluster.tune("gemm", *sizes(m=16, n=4096, k=4096), "--fast").json
    [row], [worker] = run["rows"], run["workers"]
    assert (row["status"], row["failures"], worker["screened"]) == ("measured", {}, row["tried"])


def test_a_callers_tensors_and_reference_results_reach_the_workers(cluster):
    cluster.add("only")
    cluster.addresses(1)
    inputs = {"x": np.arange(100, dtype="f4"), "alpha": 2}
    results = kernelctl.tune(
        define_times(modes=[0, 1]), inputs=inputs, reference=lambda x: 2 * x, cluster=cluster.address
    )
    assert [each["reason"].partition(": ")[2] for each in results.failures] == ["y[5] is 11.0, not 10.0"] * 2
