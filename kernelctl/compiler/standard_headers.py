"""This module has stand-ins for the standard headers that NVRTC lacks, so that sources compile as they are written.

Each forwards to its counterpart in libcu++, the device-side standard library of the CUDA headers.
"""

INTEGERS = [f"{sign}int{width}_t" for sign in ("", "u") for width in (8, 16, 32, 64, "ptr", "max")]
# C's headers, and the names that they also declare outside `std`.
_C_HEADERS = {"assert": [], "float": [], "limits": [], "math": [], "stddef": ["nullptr_t"], "stdint": INTEGERS}
_CPP_HEADERS = [
    "array",
    "bit",
    "complex",
    "functional",
    "limits",
    "numeric",
    "optional",
    "span",
    "tuple",
    "type_traits",
    "utility",
]
# NVRTC has what device code can use of these built in.
_BUILT_IN = ["cstdio", "stdio.h", "cstdlib", "stdlib.h", "cstring", "string.h", "initializer_list", "stdbool.h"]
_AS_STD = "namespace std { using namespace ::cuda::std; }\n"
# Under NVRTC, libcu++ leaves these out.
_FLOAT_LIMITS = {"FLT_MAX": "0x1.fffffep127f", "FLT_MIN": "0x1p-126f", "FLT_EPSILON": "0x1p-23f"}
_FLOAT_LIMITS |= {"DBL_MAX": "0x1.fffffffffffffp1023", "DBL_MIN": "0x1p-1022", "DBL_EPSILON": "0x1p-52"}
_WIDTHS = ["CHAR", "SCHAR", "UCHAR", "SHRT", "USHRT", "INT", "UINT", "LONG", "ULONG", "LLONG", "ULLONG"]
C_LIMITS = [*_FLOAT_LIMITS, "CHAR_BIT", *(f"{kind}_{end}" for kind in _WIDTHS for end in ("MIN", "MAX"))]
_MATH_CONSTANTS = {"INFINITY": "__builtin_huge_valf()", "NAN": '__builtin_nanf("")', "M_PI": "0x1.921fb54442d18p1"}
_MACROS = {"cfloat": _FLOAT_LIMITS, "cmath": _MATH_CONSTANTS}
# libcu++'s is not a constant expression.
_OFFSETOF = "#undef offsetof\n#define offsetof(type, member) ((::size_t)__INTADDR__(&((type*)0)->member))\n"


def _defaults(macros: dict[str, str]) -> str:
    """Return directives that define each macro, unless it is defined already."""
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in macros.items())


def _forward(name: str, global_names: list[str]) -> str:
    """Return a header that includes libcu++'s of this name, and declares its names where standard C++ has them."""
    usings = "".join(f"using ::cuda::std::{each};\n" for each in global_names)
    usings += _defaults(_MACROS.get(name, {}))
    usings += _OFFSETOF if name == "cstddef" else ""
    return f"#pragma once\n#include <cuda/std/{name}>\n#include <cuda/std/cstddef>\n{_AS_STD}{usings}"


# nvcc includes the headers of these macros by itself, so a source may use them with no #include.
STANDARD_MACROS = "standard_macros.h"
_POSIX_CONSTANTS = {
    "M_E": "2.71828182845904523536",
    "M_LOG2E": "1.44269504088896340736",
    "M_LOG10E": "0.434294481903251827651",
    "M_LN2": "0.693147180559945309417",
    "M_LN10": "2.30258509299404568402",
    "M_PI": "3.14159265358979323846",
    "M_PI_2": "1.57079632679489661923",
    "M_PI_4": "0.785398163397448309616",
    "M_1_PI": "0.318309886183790671538",
    "M_2_PI": "0.636619772367581343076",
    "M_2_SQRTPI": "1.12837916709551257390",
    "M_SQRT2": "1.41421356237309504880",
    "M_SQRT1_2": "0.707106781186547524401",
}
OTHER_MACROS = _POSIX_CONSTANTS | {f"{name}f": f"{value}f" for name, value in _POSIX_CONSTANTS.items()}
OTHER_MACROS |= {"HUGE_VAL": "((double)INFINITY)", "HUGE_VALF": "INFINITY", "MAXFLOAT": "FLT_MAX"}
OTHER_MACROS |= {"RAND_MAX": "2147483647", "EXIT_SUCCESS": "0", "EXIT_FAILURE": "1"}

STAND_INS = {
    STANDARD_MACROS: "".join(f"#include <{name}.h>\n" for name in _C_HEADERS) + _defaults(OTHER_MACROS),
    **{
        spelled: _forward(f"c{name}", names)
        for name, names in _C_HEADERS.items()
        for spelled in (f"c{name}", f"{name}.h")
    },
    **{name: _forward(name, []) for name in _CPP_HEADERS},
    **dict.fromkeys(_BUILT_IN, ""),
    **dict.fromkeys(["cinttypes", "inttypes.h"], _forward("cstdint", INTEGERS)),
    "algorithm": _forward("__algorithm_", []),
}
# The standard headers that the toolkit's own headers include.
NEEDED_BY = {"cuda.h": ["stdlib.h", "stdint.h"]}
