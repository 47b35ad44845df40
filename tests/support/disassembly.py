"""This helper compiles one config, and disassembles it."""

import subprocess
import sysconfig
import tempfile
from pathlib import Path
from shutil import which

import pytest

from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.request import RequestBuilder
from kernelctl.files import cache_folder, digest, write_atomically
from kernelctl.spec.plan import units_of


def build(manifest, candidate, problem, target, launch=0):
    """Return the cubin of one of the config's launches."""
    cubin = RequestBuilder().build(units_of(manifest, candidate, problem, target)[launch])
    assert isinstance(cubin, Cubin), cubin.log
    return cubin


def disassemble(cubin):
    """Return a cubin's SASS. It is kept in the tests' cubin cache, since nvdisasm takes as long as compiling."""
    program = which("nvdisasm", path=Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")) or which("nvdisasm")
    if not program:
        pytest.skip("needs nvdisasm")
    kept = cache_folder() / "cubins-1" / "sass" / f"{digest(cubin.image)}-{Path(program).stat().st_size}"
    if not kept.exists():
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin.image)
            write_atomically(kept, subprocess.run([program, "-c", file.name], capture_output=True, check=True).stdout)
    return kept.read_text()
