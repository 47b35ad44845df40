"""These helpers compile C++ against a bundle's header."""

import subprocess
from pathlib import Path

from kernelctl.compiler.backends.nvrtc import include_folders

CUDA_INCLUDE = include_folders()[0]


def compile_cpp(*args):
    command = ["g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{CUDA_INCLUDE}", "-Ibundle", *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:4000]


def implementation(macro="KERNELCTL"):
    Path("implementation.cpp").write_text(f'#define {macro}_IMPLEMENTATION\n#include "kernelctl.h"\n')
    return "implementation.cpp"
