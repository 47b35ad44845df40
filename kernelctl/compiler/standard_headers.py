"""This module has stand-ins for the standard headers that NVRTC lacks, so that sources compile as they are written.

Each forwards to its counterpart in libcu++, the device-side standard library of the CUDA headers.
"""

_INTEGERS = [f"{sign}int{width}_t" for sign in ("", "u") for width in (8, 16, 32, 64, "ptr", "max")]
# C's headers, and the names that they also declare outside `std`.
_C_HEADERS = {"assert": [], "float": [], "limits": [], "math": [], "stddef": ["nullptr_t"], "stdint": _INTEGERS}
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
_MATH_CONSTANTS = {"INFINITY": "__builtin_huge_valf()", "NAN": '__builtin_nanf("")', "M_PI": "0x1.921fb54442d18p1"}
_MACROS = {"cfloat": _FLOAT_LIMITS, "cmath": _MATH_CONSTANTS}
# libcu++'s is not a constant expression.
_OFFSETOF = "#undef offsetof\n#define offsetof(type, member) ((::size_t)__INTADDR__(&((type*)0)->member))\n"


def _forward(name: str, global_names: list[str]) -> str:
    """Return a header that includes libcu++'s of this name, and declares its names where standard C++ has them."""
    usings = "".join(f"using ::cuda::std::{each};\n" for each in global_names)
    usings += "".join(f"#ifndef {m}\n#define {m} {value}\n#endif\n" for m, value in _MACROS.get(name, {}).items())
    usings += _OFFSETOF if name == "cstddef" else ""
    return f"#pragma once\n#include <cuda/std/{name}>\n#include <cuda/std/cstddef>\n{_AS_STD}{usings}"


STAND_INS = {
    **{
        spelled: _forward(f"c{name}", names)
        for name, names in _C_HEADERS.items()
        for spelled in (f"c{name}", f"{name}.h")
    },
    **{name: _forward(name, []) for name in _CPP_HEADERS},
    **dict.fromkeys(_BUILT_IN, ""),
    **dict.fromkeys(["cinttypes", "inttypes.h"], _forward("cstdint", _INTEGERS)),
    "algorithm": _forward("__algorithm_", []),
}
# The standard headers that the toolkit's own headers include.
NEEDED_BY = {"cuda.h": ["stdlib.h", "stdint.h"]}
