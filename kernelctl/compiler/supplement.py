"""This module supplies what nvcc has and NVRTC lacks, such as `uint`, `INT_MAX` and `std::memcpy`.

A name is supplied only after NVRTC has reported it missing. So it cannot clash with a source's own definition, and a
source that needs none is compiled exactly as it is written.
"""

import re
from pathlib import Path

from kernelctl.compiler import library_stand_ins, standard_headers
from kernelctl.compiler.library_stand_ins import FOR_LIBRARIES, LIBRARY_PRELUDE
from kernelctl.compiler.standard_headers import C_LIMITS, INTEGERS, OTHER_MACROS, STAND_INS

# A result that this module had a say in is stale once one of these files changes.
OWN_FILES = [Path(__file__), Path(standard_headers.__file__), Path(library_stand_ins.__file__)]

_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined|the global scope has no "(\w+)"')
_NOT_IN_STD = re.compile(r'namespace "std" has no member(?: class)? "(\w+)"')
_NO_STD = re.compile(r'or namespace name\n.*\bstd::|identifier "(numeric_limits|swap|is_same|is_same_v)" is undefined')
_WANTED_BY_TOOLKIT = re.compile(r'^/.*open source file "([^"]+)"', re.MULTILINE)
_IN_LIBRARY = re.compile(r"^/.*/(cub|thrust)/.*\(\d+\): .*error", re.MULTILINE)

_SHORT_TYPES = {"uint": "int", "ushort": "short", "ulong": "long", "u_char": "char", "u_short": "short"}
_SHORT_TYPES |= {"u_int": "int", "u_long": "long"}
_FLOAT_TRAITS = {
    "FLT": {"MANT_DIG": 24, "DIG": 6, "MIN_EXP": -125, "MAX_EXP": 128, "MIN_10_EXP": -37, "MAX_10_EXP": 38, "RADIX": 2},
    "DBL": {"MANT_DIG": 53, "DIG": 15, "MIN_EXP": -1021, "MAX_EXP": 1024, "MIN_10_EXP": -307, "MAX_10_EXP": 308},
}
_MACROS = OTHER_MACROS | {f"{kind}_{n}": f"({v})" for kind, traits in _FLOAT_TRAITS.items() for n, v in traits.items()}
_MACRO_HEADERS = "#include <climits>\n#include <cfloat>\n#include <cmath>\n"
_GLOBAL_NAMES = {
    **{name: f"typedef unsigned {kind} {name};\n" for name, kind in _SHORT_TYPES.items()},
    **{name: f"#include <cuda/std/cstdint>\nusing ::cuda::std::{name};\n" for name in INTEGERS},
    **dict.fromkeys([*C_LIMITS, "INFINITY", "NAN"], _MACRO_HEADERS),
    **{name: f"{_MACRO_HEADERS}#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in _MACROS.items()},
    **dict.fromkeys(["FP_NAN", "FP_INFINITE", "FP_ZERO", "FP_SUBNORMAL", "FP_NORMAL"], _MACRO_HEADERS),
    **{f"{kind}_{end}": "#include <cuda/std/cstdint>\n" for end in ("MIN", "MAX") for kind in ("SIZE", "PTRDIFF")},
    **{
        f"{name[:-2].upper()}_{end}": "#include <cuda/std/cstdint>\n"
        for end in ("MIN", "MAX", "C")
        for name in INTEGERS
    },
    "ssize_t": "typedef long ssize_t;\n",
    "offsetof": "#include <cstddef>\n",
}
# NVRTC has these in the global namespace only.
_MATH_FUNCTIONS = """cbrt copysign erf erfc fdim fma fmax fmin fmod frexp hypot ilogb ldexp lgamma
    llrint llround logb lrint lround modf nan nearbyint nextafter remainder remquo rint round scalbln scalbn
    tgamma trunc""".split()  # noqa: SIM905
_C_FUNCTIONS = {"memcpy", "memset", "printf", "malloc", "free", "labs", "llabs", "clock", "clock_t"}
_C_FUNCTIONS |= {name + suffix for name in _MATH_FUNCTIONS for suffix in ("", "f")}
_COMMON_STD = "".join(
    f"#include <{name}>\n" for name in ("cmath", "cstdint", "limits", "type_traits", "utility", "algorithm")
)


class Supplement:
    """A `Supplement` holds what has been added for one source so far. It is false while that is nothing."""

    def __init__(self) -> None:
        self._pieces: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def prelude(self) -> bytes:
        """Return the text that goes before the source."""
        return "".join(self._pieces).encode()

    def headers(self) -> dict[str, bytes]:
        """Return the headers that the prelude and the toolkit's headers may include."""
        return {name: text.encode() for name, text in (STAND_INS | FOR_LIBRARIES).items()} if self else {}

    def add_what_is_missing(self, log: str) -> bool:
        """Add what the log of a failed compilation asks for, and return whether anything was new."""
        pieces = [_GLOBAL_NAMES[name] for name in map("".join, _UNDEFINED.findall(log)) if name in _GLOBAL_NAMES]
        members = set(_NOT_IN_STD.findall(log))
        if _COMMON_STD in self._pieces:  # libcu++ has had its turn
            pieces += [f"namespace std {{ using ::{name}; }}\n" for name in sorted(members & _C_FUNCTIONS)]
        if members or _NO_STD.search(log):
            pieces.append(_COMMON_STD)
        if "name must be a namespace name" in log:
            pieces.append("namespace std {}\n")
        if STAND_INS.keys() & set(_WANTED_BY_TOOLKIT.findall(log)):
            pieces.append("\n")  # any supplement has the stand-ins
        if _IN_LIBRARY.search(log):
            pieces.append(LIBRARY_PRELUDE)
        count = len(self._pieces)
        self._pieces |= dict.fromkeys(pieces)
        return len(self._pieces) > count
