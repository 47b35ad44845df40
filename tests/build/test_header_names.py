"""A manifest may use any name, and the header still compiles, whatever macros the program has."""

import re
import subprocess
from pathlib import Path

from support import small_transpose
from support.cpp import CUDA_INCLUDE, compile_cpp

from kernelctl.build.cpp.names import identifier

INCLUDES = "".join(
    f"#include <{name}>\n"
    for name in "cuda.h cassert cerrno cfloat cinttypes climits cmath complex.h csignal cstdarg cstdio cstdlib".split()  # noqa: SIM905
)


def standard_macros():
    command = ["g++", "-std=gnu++17", f"-I{CUDA_INCLUDE}", "-xc++", "-dM", "-E", "-"]
    defined = subprocess.run(command, input=INCLUDES, capture_output=True, text=True, check=True).stdout
    return re.findall(r"#define (\w{1,64})\b", defined)


def test_macros_and_keywords_can_name_anything(cli):
    choices = [*standard_macros(), "ZERO", "MINE", "defined", "typeof", "__LINE__", "_Pragma", "__attribute__"]
    assert {"NAN", "I", "EOF", "errno", "linux", "M_PI", "INT64_MAX", "cuMemAlloc"} <= set(choices)
    choices = list({identifier(choice): choice for choice in ["ZERO", *choices]}.values())
    sizes = {name: {"type": "int", "default": 1} for name in ("I", "N", "EDOM", "unix")}
    top = {
        "name": "INFINITY",
        "problem": {"m": "int", "n": "int", "pad": choices, **sizes},
        "tensors": {"x": "in f32[m, n]", "y": "out f32[n, m]"}
        | dict.fromkeys(("errno", "linux", "EOF", "HUGE_VAL"), "in f32[(I +\n N)]"),
        "scalars": {"NAN": "float", "isnan": "float"},
    }
    cli("build", small_transpose(top=top), "--target", "sm80", "--namespace", "linux::M_E", "--out", "bundle")
    Path("user.cpp").write_text(f"""{INCLUDES}
        #define N 1024
        #define MINE (
        #define LINUX_M_E_IMPLEMENTATION
        #include "kernelctl.h"
        static_assert(N == 1024 && M_E > 2.7 && EOF < 0 && INFINITY > 0, "the macros are restored");
        namespace k = linux_::M_E_;
        bool with_the_macros(k::INFINITY_args args) {{
            args.I_ = args.EDOM_ = args.unix_ = 1, args.NAN_ = NAN, args.pad = k::INFINITY_pad::NAN_;
            args.errno_ = args.linux_ = args.EOF_ = args.HUGE_VAL_ = nullptr;
            return k::INFINITY_(args, nullptr).ok();
        }}
        #undef I
        #undef N
        #undef MINE
        static_assert(int(k::INFINITY_pad::ZERO) == 0 && k::INFINITY_pad::MINE == k::INFINITY_pad::MINE_);
        static_assert(offsetof(k::INFINITY_args, I) == offsetof(k::INFINITY_args, I_));
        static_assert(k::INFINITY_args{{}}.N == k::unset);
    """)
    compile_cpp("-std=gnu++17", "-fsyntax-only", "user.cpp")
