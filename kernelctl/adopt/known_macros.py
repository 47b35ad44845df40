"""This module tells the macros of the standard library and of the CUDA toolkit from a source's own tunables."""

import re
from functools import cache

from kernelctl.compiler.backends import nvrtc
from kernelctl.compiler.standard_headers import STANDARD_MACROS

# Names are listed exactly, since a tunable may well be called M_TILE or CUDA_NUM_THREADS.
_STANDARD = re.compile(
    r"""
      M_(E|LOG2E|LOG10E|LN2|LN10|PI|PI_2|PI_4|1_PI|2_PI|2_SQRTPI|SQRT2|SQRT1_2)([fl]|f32|f64)?
    | INFINITY | NAN | SNAN[FL]? | HUGE(_VAL[FL]?)? | MAXFLOAT | MATH_ERR(NO|EXCEPT)
    | FP_(NAN|INFINITE|ZERO|SUBNORMAL|NORMAL|ILOGB0|ILOGBNAN|FAST_FMA[FL]?)
    | FE_(TONEAREST|UPWARD|DOWNWARD|TOWARDZERO|DIVBYZERO|INEXACT|INVALID|OVERFLOW|UNDERFLOW|ALL_EXCEPT)
    | (FLT|DBL|LDBL|FLT16|FLT32|FLT64)_((MIN|MAX)(_EXP|_10_EXP)?|TRUE_MIN|EPSILON|(MANT_|DECIMAL_)?DIG|HAS_SUBNORM)
    | FLT_(RADIX|ROUNDS|EVAL_METHOD) | DECIMAL_DIG
    | ([SU]?CHAR|U?(SHRT|INT|LONG|LLONG|LONG_LONG)|S?SIZE|PTRDIFF|WCHAR|WINT|SIG_ATOMIC)_(MIN|MAX|WIDTH)
    | U?INT((_LEAST|_FAST)?(8|16|32|64)|PTR|MAX)_(MIN|MAX|WIDTH|C) | (CHAR|WORD|LONG)_BIT | MB_(LEN|CUR)_MAX
    | NULL | RAND_MAX | EXIT_(SUCCESS|FAILURE) | EOF | BUFSIZ | FILE | SEEK_(SET|CUR|END) | CLOCKS_PER_SEC
    | (PATH|NAME|FILENAME|FOPEN)_MAX | (PRI|SCN)[diouxX](8|16|32|64|PTR|MAX) | (LITTLE|BIG)_ENDIAN | BYTE_ORDER
    | E(DOM|RANGE|INVAL|NOMEM|OVERFLOW|ILSEQ) | SIG(ABRT|FPE|ILL|INT|SEGV|TERM) | CMPLX[FL]?
    | NDEBUG | __[A-Z]\w*__
    """,
    re.VERBOSE,
)
_DEFINITION = re.compile(rb"#[ \t]*(define|undef)[ \t]+([A-Z]\w*)")
_ENUMERATOR = re.compile(rb"(CU(?<=\sCU)(?:DA|DART)?_\w+)[ \t]*=(?!=)")


def header_defining(name: str) -> str | None:
    """Return the header that a standard or toolkit macro comes from, or None for any other name."""
    return STANDARD_MACROS if _STANDARD.fullmatch(name) else _toolkit_macros().get(name)


@cache
def _toolkit_macros() -> dict[str, str]:
    """Return, for each macro and enumerator of the toolkit, the outermost header that defines it."""
    found: dict[str, str] = {}
    for folder in nvrtc.include_folders():
        for header in sorted(filter(lambda path: path.is_file(), folder.rglob("*")), key=lambda p: (len(p.parts), p)):
            text = header.read_bytes()
            last = {name: keyword for keyword, name in _DEFINITION.findall(text)}  # a helper is undefined after use
            names = [name for name, keyword in last.items() if keyword == b"define"] + _ENUMERATOR.findall(text)
            for name in names:
                found.setdefault(name.decode(), str(header.relative_to(folder)).removeprefix("cccl/"))
    return found
