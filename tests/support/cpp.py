"""These helpers compile C++ against a bundle's header. Objects are kept between runs, by their preprocessed source."""

import ctypes
import json
import os
import struct
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from kernelctl.compiler.backends.nvrtc import include_folders
from kernelctl.files import digest, write_atomically
from kernelctl.runtime.bundle import INDEX
from support import ROOT, TESTS

CUDA_INCLUDE = include_folders()[0]
OBJECTS = Path(os.environ.get("TESTS_CUBIN_CACHE") or ROOT / ".cubin_cache").absolute() / "cpp"


def gxx(*args):
    command = ["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{CUDA_INCLUDE}", "-Ibundle", *map(str, args)]
    result = subprocess.run(command, capture_output=True)
    assert result.returncode == 0, result.stderr[:4000].decode(errors="replace")
    return result.stdout


@cache
def _version():
    return gxx("--version")


def compile_cpp(*args):
    """Run g++ with warnings as errors. Each source becomes NAME.o, and these are linked if there is an `-o`."""
    words = list(map(str, args))
    sources = [word for word in words if word.endswith(".cpp")]
    flags = [word for word in words if word.startswith("-") and not word.startswith(("-o", "-l", "-L", "-Wl,"))]
    objects = [Path(source).with_suffix(".o").name for source in sources]
    for source, name in zip(sources, objects, strict=True):
        kept = OBJECTS / digest(_version() + repr(flags).encode() + gxx(*flags, "-E", "-P", source))
        if not kept.exists():
            gxx(*flags, "-c", source, "-o", name)
            write_atomically(kept, b"" if "-fsyntax-only" in flags else Path(name).read_bytes())
        Path(name).write_bytes(kept.read_bytes())
    if "-o" in words and "-c" not in words:
        gxx(*objects, *(word for word in words if word not in sources))


def implementation(macro="KERNELCTL"):
    """Write the source file that holds a header's definitions, and return its name."""
    Path("implementation.cpp").write_text(f'#define {macro}_IMPLEMENTATION\n#include "kernelctl.h"\n')
    return "implementation.cpp"


def load_library(name):
    """Load a library that calls the real driver. Its full path keeps it apart from another test's of the same name."""
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(Path(name).absolute()))


@cache
def checksum(image):
    """Return the number that the fake drivers know a cubin by."""
    (end,) = struct.unpack_from("<Q", image, 0x28)
    return int(np.frombuffer(image, "<u4", end // 4).sum(dtype="u8")) % 2**32


def fake_libcuda():
    """Return the sources of a driver that records the launches of the kernels in ./bundle."""
    kernels = json.loads(Path("bundle", INDEX).read_text())["kernels"].values()
    lines = ["const int* fake_parameter_sizes(const char* symbol, unsigned checksum) {"]
    for unit in (unit for kernel in kernels for unit in kernel["units"].values()):
        number, used = checksum(Path("bundle", unit["file"]).read_bytes()), unit["resources"]
        lines.append(f'if (checksum == {number}u && !__builtin_strcmp(symbol, "{used["symbol"]}"))')
        sizes = ", ".join(map(str, used["param_sizes"]))
        lines.append(f"{{ static const int sizes[] = {{{sizes}, 0}}; return sizes; }}")
    Path("sizes.cpp").write_text("\n".join([*lines, "return nullptr; }"]))
    return ["sizes.cpp", TESTS / "fake/libcuda.cpp"]
