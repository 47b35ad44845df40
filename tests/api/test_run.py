"""`kernelctl run` launches one config in its own process, and repeats the failures of `tune`."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import ROW_SUMS, TRANSPOSE, sizes, small_transpose
from support.defined import TIMES, define_times

import kernelctl
from kernelctl.cli import main
from kernelctl.device import tools


def run(*args):
    return CliRunner().invoke(main, ["run", *map(str, args)], catch_exceptions=False)


@pytest.fixture
def times():
    """Return a folder, with an awkward name, in which mode 0 is the reference."""
    define_times(modes=range(6), name="times").save("it's here")
    return "it's here"


def test_each_command_that_tune_prints_repeats_its_failure(any_cli, deadline):
    keys = {"name": "times", "require": "BLOCK == 64", "grid": "max(n // BLOCK, 1)"}
    define_times(modes=range(6), **keys).save("it's here")
    done = any_cli("tune", "it's here", "-p", "n=1024", "--deadline", deadline, "--json")
    failures = [row for row in done.json["rows"][0]["candidates"] if row["status"] == "failed"] + done.json["rejected"]
    causes = ["compile_error", "crash", "timeout", "unwritten", "write_after", "wrong_value"]
    assert sorted(row["cause"] for row in failures) == causes
    for row in failures:
        assert f"    {row['command']}\n" in done.stderr
        program, *args = shlex.split(row["command"])
        assert program == "kernelctl"
        assert f"error: {row['cause']}: " in any_cli(*args, status=1).stderr


def test_a_failure_on_the_callers_data_is_repeated_with_that_data(any_driver):
    inputs = {"x": np.arange(128, dtype="f4"), "alpha": 2}
    results = kernelctl.tune(define_times(modes=[0, 1]), inputs=inputs, reference=lambda x: 2 * x)
    result = run(*shlex.split(results.failures[0]["command"])[2:], "--dump", "dump.npz")
    assert result.exit_code == 1
    assert "y: 2 of 128 elements differ; the largest error is 1\n  along axis 0, of 128: 5, 69\n" in result.stdout
    assert result.stdout.splitlines()[-1].split() == ["y[69]", "139.0", "138.0"]
    with np.load("dump.npz") as dump:
        assert np.flatnonzero(dump["y_got"] - dump["y_expected"]).tolist() == [5, 69]
    folder = shlex.split(results.failures[0]["command"])[2]
    assert run(folder, "-p", "n=128", "--data", "dump.npz").stdout.startswith("y: all 128 elements pass")


def test_it_launches_once_in_this_process_and_tells_a_profiler_when(fake, times):
    result = run(times, "-p", "n=100", "--config", "BLOCK=128", "--no-check")
    assert (result.exit_code, result.stdout) == (0, "")
    assert [launch.block for launch in fake.launches if "times" in launch.name] == [(128, 1, 1)]
    start = fake.calls.index("cuProfilerStart")
    assert fake.calls[start : fake.calls.index("cuProfilerStop", start)].count("cuLaunchKernelEx") == 1


def test_under_a_sanitizer_each_tensor_is_an_allocation_of_its_own_size(fake, times, monkeypatch):
    monkeypatch.setattr(tools, "is_sanitized", lambda: True)
    assert run(times, "-p", "n=100", "--config", "MODE=1").exit_code == 1
    pointers = [
        int.from_bytes(arg, "little") for arg in [each for each in fake.launches if "times" in each.name][-1].args[:2]
    ]
    assert [len(fake.allocations[pointer][0]) for pointer in pointers] == [400, 400]


@pytest.mark.parametrize("flags", [[], ["--no-guards"], ["-G"]])
def test_a_kernel_with_workspaces_and_two_launches_passes(any_driver, flags):
    result = run(ROW_SUMS, *sizes(m=9, n=64), "--json", *flags)
    assert result.exit_code == 0, result.output
    assert '"differ": 0' in result.stdout


def test_listings_and_errors_name_the_real_files_with_no_gpu():
    Path("my sources").mkdir()
    header, source = Path("my sources/helper.h").resolve(), Path("my sources/k.cu").resolve()
    header.write_text("#pragma once\n\n__device__ float triple(float x) { return 3 * x; }\n")
    source.write_text('#include "helper.h"\n' + TIMES.replace("x[i]", "triple(x[i])"))
    args = [define_times(source, modes=[0, 5])._manifest.folder, "-p", "n=8", "--no-launch", "--target", "sm90"]
    assert run(*args, "--ptx", "k.ptx", "--sass", "k.sass").exit_code == 0
    assert ".entry _Z5timesILi0EE" in Path("k.ptx").read_text()
    sass = Path("k.sass").read_text()
    assert f'"{header}", line 3' in sass and f'"{source}", line 6' in sass and "FMUL" in sass
    assert f"{source}(4): error: static assertion failed" in run(*args, "--config", "MODE=5").stderr


def test_with_no_config_it_launches_what_a_call_would(fake):
    results = kernelctl.tune(small_transpose(default={"TILE": 16}), {"m": 64, "n": 64}, tables="tables")
    result = run("kernel", *sizes(m=64, n=64), "--tables", "tables")
    assert "tiled " + " ".join(f"{name}={value}" for name, value in results.best.items()) in result.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--config", "TILE"], "expected NAME=VALUE"),
        (["--config", "TIEL=16"], "did you mean 'TILE'"),
        (["--config", "TILE=17"], "unknown value '17'"),
        (["--config", "TILE=16, ROWS=32"], "is not legal: needs ROWS <= TILE"),
        (["--variant", "other"], "unknown variant"),
        (["--target", "sm80"], "--target needs --no-launch"),
        (["--data", "missing.npz"], "missing.npz: No such file"),
        (["--data", __file__], "not an .npz file"),
        (["--data", "short.npz"], "has shape [3], not [8, 8]"),
    ],
)
def test_bad_options_say_what_is_wrong(fake, args, message):
    np.savez("short.npz", x=np.zeros(3))
    result = run(TRANSPOSE, *sizes(m=8, n=8), *args)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.gpu
def test_compute_sanitizer_names_the_line_of_a_stray_write(times):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")
    command = [sanitizer, sys.executable, "-m", "kernelctl", "run", times, "-p", "n=100", "--config", "MODE=4"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert "Invalid __global__ write" in printed and "times.cu:8" in printed
