"""These helpers write a small source with nested headers, and compile it."""

from pathlib import Path

from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.request import RequestBuilder
from kernelctl.spec.plan import CompileUnit

KERNEL = "\n__global__ void k(float* x) { *x = VALUE; }\n"
SOURCE = '#include "sub/outer.h"\n#include <cuda_fp16.h>' + KERNEL


def project(folder="project", source=SOURCE, **fields):
    """Write k.cu, sub/outer.h and sub/inner.h, which defines VALUE as 1. Return the unit that compiles them."""
    path = Path(folder).absolute()
    (path / "sub").mkdir(parents=True, exist_ok=True)
    (path / "k.cu").write_text(source)
    (path / "sub/outer.h").write_text('#pragma once\n#include "inner.h"\n#include "../sub/outer.h"\n')
    (path / "sub/inner.h").write_text("#define VALUE 1\n")
    return CompileUnit(path, "k.cu", "k", "sm90", **fields)


def key(unit):
    """Return a unit's cache key."""
    return RequestBuilder()(unit).key


def image(unit):
    """Return the machine code of a unit that must compile."""
    built = RequestBuilder().build(unit)
    assert isinstance(built, Cubin), built
    return built.image


def image_storing(value):
    """Return the machine code of KERNEL with this VALUE."""
    return image(project("expected", KERNEL.replace("VALUE", str(value))))
