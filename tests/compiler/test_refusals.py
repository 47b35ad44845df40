"""A source is refused if it undoes a param, or if its cubin needs linking."""

from dataclasses import replace

import pytest
from support.compiler import KERNEL, image, image_storing, project

from kernelctl.compiler import cache
from kernelctl.compiler.backends import nvrtc
from kernelctl.compiler.cubin import Cubin, read_resources
from kernelctl.compiler.request import RequestBuilder

PARAM = {"defines": ("VALUE=2", "tuned=1")}


@pytest.mark.parametrize(
    ("source", "place", "keyword"),
    [
        ("#define VALUE", "k.cu(1)", "define"),
        ("\n#define VALUE(x) x", "k.cu(2)", "define"),
        ("#undef VALUE\nconstexpr int VALUE = 1;", "k.cu(1)", "undef"),
        ("#undef VALUE\n#ifndef VALUE\n#define VALUE 1\n#endif", "k.cu(1)", "undef"),
    ],
)
def test_an_override_is_refused_with_its_place(source, place, keyword):
    reason = RequestBuilder().build(project(source=source + KERNEL, flags=("-w",), **PARAM)).reason
    assert reason.startswith(f"{place}: the source overrides the manifest's VALUE with #{keyword}")


def test_a_toolkit_header_cannot_override_a_define():
    source = "#include <math_constants.h>\n#define VALUE CUDART_PI" + KERNEL
    assert "overrides" in RequestBuilder().build(project(source=source, defines=("CUDART_PI=4",))).reason


@pytest.mark.parametrize(
    ("source", "keeps_key"),
    [
        ("#ifndef VALUE\n#define VALUE 1\n#endif" + KERNEL, True),
        ("#if !defined(tuned)\n#define VALUE 1\n#endif" + KERNEL, True),
        ("#ifdef tuned\n#else\n#define VALUE 1\n#endif" + KERNEL, True),
        ("/*\n#define VALUE 1\n*/ // #undef VALUE\n#define VALUES 1" + KERNEL, True),
        ("#define VALUE  2 // the same" + KERNEL, True),
        (KERNEL + "#undef VALUE\n", True),
        ("#undef VALUE\n#define VALUE 2" + KERNEL, True),
        ("#if __CUDA_ARCH__ < 500\n#define VALUE 1\n#endif" + KERNEL, False),
    ],
)
def test_a_directive_that_leaves_the_param_in_effect_changes_nothing(source, keeps_key):
    unit, builder = project(source=source, **PARAM), RequestBuilder()
    assert image(unit) == image_storing(2)
    assert (builder(unit).sources == builder(replace(unit, defines=())).sources) == keeps_key


@pytest.mark.parametrize(
    ("source", "symbol"),
    [
        ("extern __device__ int f();\n#define VALUE f()", "_Z1fv"),
        ("extern __device__ int outside;\n#define VALUE outside", "outside"),
        ("__global__ void child() {}\n#define VALUE (child<<<1, 1>>>(), 1)", "__cudaCDP2"),
    ],
)
def test_a_cubin_with_undefined_symbols_is_refused(source, symbol):
    reason = RequestBuilder().build(project(source=source + KERNEL, flags=("-rdc=true",))).reason
    assert f"undefined symbols {symbol}" in reason


@pytest.mark.empty_cache
def test_an_unlinked_cubin_that_an_earlier_version_cached_is_not_served():
    source = "extern __device__ int f();\n#define VALUE f()" + KERNEL
    unit = project(source=source, flags=("-rdc=true",))
    old = nvrtc.run(source.encode(), "k.cu", {}, "k", ["-arch=sm_90", "-rdc=true", "--no-cache"])
    cache.store(RequestBuilder()(unit).key, Cubin(old.cubin, read_resources(old.cubin, old.symbol, old.log)))
    assert "undefined symbols" in RequestBuilder().build(unit).reason


def test_what_the_driver_supplies_is_not_undefined():
    source = 'extern __shared__ int s[];\n#define VALUE printf("%p", malloc(*s))' + KERNEL
    assert b"vprintf" in image(project(source=source, flags=("-rdc=true",)))


def test_flags_that_give_no_machine_code_are_explained():
    assert "no machine code" in RequestBuilder().build(project(flags=("-dlto",))).reason
