"""This module writes static assertions that a kernel's structs have the layout that the manifest gives them."""

import re
from collections.abc import Iterator, Sequence

from kernelctl.spec.abi import offsets, size_align
from kernelctl.spec.manifest.model import Arg, PointerArg, ScalarArg, StructArg
from kernelctl.wording import counted

# Any short name may be one of the source's macros. NVRTC has no offsetof.
_TRAITS = """
#line 1 "args"
#ifdef __clang__
#define KC_OFFSET(type, member) __builtin_offsetof(type, member)
#else
#define KC_OFFSET(type, member) __INTADDR__(&((type*)0)->member)
#endif
template <int KC_N, class KC_F> struct kc_parameter { using kc_type = void; };
template <int KC_N, class KC_A, class... KC_R>
struct kc_parameter<KC_N, void (*)(KC_A, KC_R...)> : kc_parameter<KC_N - 1, void (*)(KC_R...)> {};
template <class KC_A, class... KC_R> struct kc_parameter<0, void (*)(KC_A, KC_R...)> { using kc_type = KC_A; };
template <class KC_T> KC_T kc_value_of(const KC_T&);
template <char KC_C> struct kc_is { enum { kc_kind = KC_C }; };
template <class KC_T> kc_is<'p'> kc_kind_of(KC_T* const volatile __restrict__*);
kc_is<'f'> kc_kind_of(const volatile float*);
kc_is<'f'> kc_kind_of(const volatile double*);
kc_is<'o'> kc_kind_of(...);
"""
_OWN = re.compile(r"args[(:][0-9]")  # begins each line of a log that is about these checks
_KINDS = {"p": "a pointer", "f": "a float", "o": "neither a pointer nor a float"}


def layout_checks(entry: str, structs: Sequence[tuple[int, StructArg]]) -> str:
    """Return C++ to append to a source, which adds no machine code. Each struct comes with its parameter's index."""
    lines = []
    for index, struct in structs:
        alias = f"kc_struct{index}"
        lines.append(f"using {alias} = kc_parameter<{index}, decltype(&{entry})>::kc_type;")
        lines += _checks(alias, struct, f"argument {index + 1}")
    return _TRAITS + "\n".join(lines) + "\n" if lines else ""


def without_follow_on_errors(log: str) -> str:
    """Return a log without the failed checks that only follow from an earlier error, such as a missing member."""
    errors = re.findall(r"^.*\berror\b.*", log, re.MULTILINE)
    first = errors[:1] if all(map(_OWN.match, errors)) else []
    return "\n".join(line for line in log.splitlines() if line in first or not _OWN.match(line))


def _checks(alias: str, struct: StructArg, place: str) -> Iterator[str]:
    """Yield the assertions for one struct. `alias` names its type, and `place` begins each message."""
    for name, member, offset in zip(struct.names, struct.fields, offsets(struct.fields), strict=False):
        size, kind, value = size_align(member).size, _kind(member), f"(({alias}*)0)->{name}"
        claims = {
            f"KC_OFFSET({alias}, {name}) == {offset}": f"the offset {offset}",
            f"sizeof({value}) == {size}": counted(size, "byte"),
            f"decltype(kc_kind_of(&{value}))::kc_kind == '{kind}'": f"as {_KINDS[kind]}",
        }
        for condition, claim in claims.items():
            yield f'static_assert({condition}, "{place}: args gives {name} {claim}, and the source does not");'
        if isinstance(member, StructArg) and member.names:
            yield f"using {alias}_{offset} = decltype(kc_value_of({value}));"
            yield from _checks(f"{alias}_{offset}", member, f"{place}.{name}")
    # A member that args leaves out may hide in padding. If so, the struct takes one more initialiser.
    one_more = ", ".join(["{}"] * (len({name.partition("[")[0] for name in struct.names}) + 1))
    yield f"template <class KC_T> char (&{alias}_rest(decltype(KC_T{{{one_more}}})*))[2];"
    yield f"template <class KC_T> char {alias}_rest(...);"
    yield f'static_assert(sizeof({alias}_rest<{alias}>(0)) == 1, "{place}: the source has members that args lacks");'


def _kind(arg: Arg) -> str:
    """Return the key in `_KINDS` for an argument."""
    if isinstance(arg, PointerArg):
        return "p"
    return "f" if isinstance(arg, ScalarArg) and arg.type in ("f32", "f64") else "o"
