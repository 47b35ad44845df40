"""These tests follow the tutorial from top to bottom, taking its commands and programs from the page itself."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, to_device, to_host
from support.cli import Cli
from support.cpp import CUDA_INCLUDE, compile_cpp

BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE)
[PYTHON], [CPP], [YAML] = ([text for kind, text in BLOCKS if kind == wanted] for wanted in ("python", "cpp", "yaml"))


def commands():
    """Yield the words of each command, and the output that the page shows for it."""
    for kind, text in BLOCKS:
        if kind == "sh":
            yield from ((shlex.split(line), "") for line in text.splitlines())
        elif kind == "console":
            for line, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
                yield shlex.split(line), output


def run_kernelctl_commands(cli):
    """Run the `kernelctl` commands, and return the others, which come last."""
    printed = {words[1]: cli(*words[1:]).stdout for words, _ in commands() if words[0] == "kernelctl"}
    assert list(printed) == ["doctor", "init", "candidates", "tune", "lookup", "bench", "build"]
    assert set(YAML.splitlines()) <= set(Path("kernels/transpose/kernel.yaml").read_text().splitlines())
    assert "neighbour" in printed["lookup"]
    assert len(list(Path("tables").glob("*/transpose.yaml"))) == 1
    Path("call.py").write_text(PYTHON)
    Path("call.cpp").write_text(CPP)
    return [(words, output) for words, output in commands() if words[0] != "kernelctl"]


def test_the_tutorial_works_on_the_fake_driver(cli, fake, capsys):
    """Torch needs a real GPU, so another array takes its tensor's place. The C++ program is only compiled."""
    (_, shown), *_ = run_kernelctl_commands(cli)
    x = np.random.default_rng(0).normal(size=(512, 1024)).astype("f4")
    variables = {"x": to_device(x)}
    exec("\n".join(line for line in PYTHON.splitlines() if "torch" not in line), variables)
    np.testing.assert_array_equal(to_host(variables["y"]), x.T)
    assert capsys.readouterr().out == shown
    compile_cpp("-fsyntax-only", "call.cpp")


@pytest.mark.gpu
def test_the_tutorial_works_on_a_gpu(tmp_path):
    pytest.importorskip("torch")
    here = {"python": sys.executable, "-I/usr/local/cuda/include": f"-I{CUDA_INCLUDE}"}
    for words, shown in run_kernelctl_commands(Cli(False, tmp_path)):
        result = subprocess.run([here.get(word, word) for word in words], capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (0, shown), result.stderr
