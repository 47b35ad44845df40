"""This module turns a manifest's names into C++ identifiers that no keyword or macro can break."""

import re
from collections.abc import Iterable

from kernelctl.errors import InputError

# These are the keywords of C++26 and of GNU C++, the commonest macros, and two names that the header needs itself.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    contract_assert decltype default delete do double dynamic_cast else enum errno explicit export extern false float
    for friend goto if inline int linux long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires return short signed sizeof static static_assert static_cast std
    stderr stdin stdout struct switch template this thread_local throw true try typedef typeid typename typeof union
    unix unset unsigned using virtual void volatile wchar_t while xor xor_eq NULL EOF""".split()  # noqa: SIM905
)
_COMPILERS_OWN = re.compile(r"_[A-Z_]\w*")
# Names in capitals, and the other macros of the standard, POSIX and CUDA headers.
_LIKE_A_MACRO = re.compile(
    r"[A-Z][A-Z0-9_]\w*|I|complex|imaginary|noreturn|math_errhandling|offsetof|alloca|setjmp|i386"
    r"|va_(start|arg|end|copy)|(be|le)(16|32|64)toh|hto(be|le)(16|32|64)|st_[acm]time|s[ai]_[a-z]+|sched_priority"
)


def identifier(name: str) -> str:
    """Return the name as a C++ identifier. A keyword, or a name that is the compiler's own, gets a trailing `_`."""
    word = re.sub(r"\W+", "_", name, flags=re.ASCII)
    return f"{word}_" if word in _RESERVED or _COMPILERS_OWN.fullmatch(word) else word


def second_spelling(name: str, taken: Iterable[str] = ()) -> str | None:
    """Return `NAME_` for an identifier that may be a macro, which a program that has the macro could not spell.

    No list of macros is complete, so such a name also keeps its own spelling, under `without_macros`.
    """
    return f"{name}_" if _LIKE_A_MACRO.fullmatch(name) and f"{name}_" not in taken else None


def without_macros(names: Iterable[str], lines: Iterable[str]) -> list[str]:
    """Return the lines between directives that suspend any macro with one of these names."""
    suspended = sorted(set(names) - {"defined"})  # which cannot be a macro, nor be undefined
    return [
        *(f'#pragma push_macro("{name}")\n#undef {name}' for name in suspended),
        *lines,
        *(f'#pragma pop_macro("{name}")' for name in suspended),
    ]


def check_distinct(names: Iterable[str], where: str) -> None:
    """Raise InputError if two of the identifiers are the same."""
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(f"{where}: two things would both be named {name} in C++; rename one")
        seen.add(name)
