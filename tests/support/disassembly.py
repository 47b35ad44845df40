"""This helper compiles one config, and disassembles it."""

import subprocess
import sysconfig
import tempfile
from pathlib import Path
from shutil import which

import pytest

from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.request import RequestBuilder
from kernelctl.spec.plan import units_of


def build(manifest, candidate, problem, target):
    """Return the cubin of the config's first launch."""
    cubin = RequestBuilder().build(units_of(manifest, candidate, problem, target)[0])
    assert isinstance(cubin, Cubin), cubin.log
    return cubin


def disassemble(cubin):
    program = which("nvdisasm", path=Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")) or which("nvdisasm")
    if not program:
        pytest.skip("needs nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin.image)
        return subprocess.run([program, "-c", file.name], capture_output=True, text=True, check=True).stdout
