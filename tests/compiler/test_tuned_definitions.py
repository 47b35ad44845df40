"""A param wins over the source's own definition of its name, and never rewrites a library's header."""

from pathlib import Path

import pytest
from support.compiler import KERNEL, image, key, project

from kernelctl.compiler.request import RequestBuilder


def tuned(source, value=2, define="VALUE={}", **fields):
    """Return a unit whose kernel compiles only if VALUE is 2."""
    check = '\n__global__ void k(float* x) { static_assert(VALUE == 2, "not tuned"); *x = VALUE; }\n'
    text = source if "__global__" in source else source + check
    return project(source=text, defines=(define.format(value),), tunables=("VALUE",), **fields)


def write(name, text):
    (path := Path("project", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


DEFINITIONS = [
    "#define VALUE 1",
    "#define VALUE (8 * \\\n 4) // é\r\nstatic_assert(__LINE__ == 3);",
    '#include "sub/outer.h"',
    "#ifdef VALUE\n#undef VALUE\n#endif\n#define VALUE 1",
    "#ifndef GUARD_H\n#define GUARD_H\n  # /**/ define\tVALUE 1\n#endif",
    'const char* const url = "a/*";\n#define VALUE 1\n/* */',
    "constexpr int VALUE = 1;",
    "static constexpr unsigned char A = 3, VALUE = A +\n 1, B{4};\n"
    "static_assert(sizeof(VALUE) == 1 && A == 3 && B == 4 && __LINE__ == 3);",
    "constexpr int A{3}, VALUE{1};",
    "enum { A = 3, VALUE = 1, B = 2 * VALUE }; static_assert(B == 4);",
    "struct S { enum : int { VALUE = 1 }; };\nenum { VALUE = S::VALUE, }; static_assert(S::VALUE == 2);",
    "constexpr auto VALUE = 1ull;\nstatic_assert(sizeof(VALUE) == 8);",
    "template <int A, int B> constexpr int sum = A + B;\nconstexpr int VALUE = sum<3, 4>;",
    "const int VALUE = 32; constexpr int TWICE = 2 * VALUE; static_assert(TWICE == 4);",
    "namespace n { constexpr int VALUE = 1; }\nusing n::VALUE;",
    "struct Config { static constexpr int VALUE = 1; };\nconstexpr int VALUE = Config::VALUE;\n"
    "static_assert(Config::VALUE == 2);",
    "template <int VALUE = 7> constexpr int same = VALUE;\nstatic_assert(same<> == 7);\nconstexpr int VALUE = 1;",
    "__global__ void k(float* x) { constexpr int VALUE = 1; static_assert(VALUE == 2); }",
    "#if __CUDA_ARCH__ < 500\nconstexpr int VALUE = 1;\n#endif",
]


@pytest.mark.parametrize("define", ["VALUE={}", "constexpr auto VALUE={}"])
@pytest.mark.parametrize("source", DEFINITIONS)
def test_the_tuned_value_wins(source, define):
    assert image(tuned(source, 2, define))
    assert "static assertion failed" in RequestBuilder().build(tuned(source, 3, define)).reason


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_it_wins_in_a_branch_and_in_an_include_folder_and_must_fit_the_type(compiler):
    write("inc/config.h", "#if __CUDA_ARCH__ > 500\nconstexpr unsigned char VALUE = 1;\n#endif")
    source, fields = "#include <config.h>", {"include": ("inc",), "compiler": compiler}
    assert image(tuned(source, **fields))
    reason = RequestBuilder().build(tuned(source, 258, **fields)).reason
    assert "VALUE a type that cannot hold the tuned value" in reason


@pytest.mark.parametrize(
    ("declaration", "value"),
    [
        ("constexpr unsigned VALUE = 4;", -1),
        ("const size_t VALUE = 4;", -(1 << 40)),
        ("constexpr auto VALUE = 4u;", -1),
        ("using index = unsigned long; constexpr index VALUE{4};", -2),
        ("constexpr long long VALUE = 4;", 1 << 63),
    ],
)
def test_a_value_whose_sign_the_type_would_change_is_rejected(declaration, value):
    assert (
        "a type that cannot hold the tuned value" in RequestBuilder().build(tuned(declaration + KERNEL, value)).reason
    )


@pytest.mark.parametrize(
    ("kind", "value"), [("int", -1), ("float", -3), ("unsigned", 0), ("unsigned", (1 << 32) - 1), ("size_t", 1 << 63)]
)
def test_the_check_of_a_value_that_fits_leaves_the_cubin_as_it_is(kind, value):
    source = f"constexpr {kind} VALUE = %d;" + KERNEL
    assert image(tuned(source % 4, value)) == image(project("by_hand", source % value))


def test_a_constant_has_a_key_for_each_value():
    assert key(tuned("constexpr int VALUE = 1;", 2)) != key(tuned("constexpr int VALUE = 1;", 3))


def test_an_alias_takes_the_tuned_type():
    source = "using VALUE = float;\n__global__ void k(VALUE* x) { *x = VALUE{1}; }"
    assert RequestBuilder().build(tuned(source, "unsigned int")).resources.symbol == "_Z1kPj"


def test_a_run_time_value_is_not_replaced():
    source = "__global__ void k(float* x) { const int VALUE = blockDim.x; *x = VALUE; }"
    assert "expected an identifier" in RequestBuilder().build(tuned(source)).reason


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_a_tunable_does_not_reach_the_toolkit_and_a_define_does(compiler):
    source = "#include <cuda_fp16.h>\n#include <math_constants.h>\nstatic_assert(CUDART_PI == 4 && val == 5);"
    source += "\n#ifdef __CUDA_NO_HALF_OPERATORS__\n#define VALUE 1\n#endif" + KERNEL
    defines = ("CUDART_PI=4", "val=5", "__CUDA_NO_HALF_OPERATORS__=1")
    assert image(project(source=source, defines=defines, tunables=("CUDART_PI", "val"), compiler=compiler))


LIBRARY = "namespace lib { struct Tile { static constexpr int VALUE = 7; }; constexpr int seven = Tile::VALUE; }\n"
USES_SEVEN = "\nstatic_assert(lib::seven == 7);"


@pytest.mark.parametrize(
    ("header", "text", "fields"),
    [
        ("cutlass/tile.h", LIBRARY, {"include": ("vendor",)}),
        ("tile.h", LIBRARY, {"flags": ("-isystem", "vendor")}),
        ("tile.h", "#define VALUE 7\nnamespace lib { constexpr int seven = VALUE; }", {"flags": ("-isystem=vendor",)}),
        (
            "tile.h",
            "template <int VALUE> constexpr int id = VALUE;\nnamespace lib { constexpr int seven = id<7>; }",
            {"include": ("vendor",)},
        ),
    ],
)
def test_a_library_keeps_its_own_meaning_of_the_name(header, text, fields):
    write(f"vendor/{header}", text)
    assert image(tuned(f'#include "{header}"' + USES_SEVEN, **fields))


def test_a_folder_that_may_or_may_not_be_a_library_is_refused():
    write("vendor/tile.h", "template <int VALUE> struct Other;\n" + LIBRARY)
    reason = RequestBuilder().build(tuned('#include "tile.h"', include=("vendor",))).reason
    assert reason.startswith("tile.h(2): the source overrides") and "-isystem" in reason


def test_a_library_that_asks_for_the_macro_gets_it():
    write("vendor/tile.h", "#ifndef VALUE\n#define VALUE 7\n#endif\nconstexpr int seen = VALUE;")
    assert image(tuned('#include "tile.h"\nstatic_assert(seen == 2);', flags=("-isystem", "vendor")))


def test_an_error_about_an_include_names_the_line_of_the_source():
    reason = RequestBuilder().build(tuned("\n\n#include <missing.h>")).reason
    assert reason.startswith("k.cu(3): ") and "missing.h" in reason
