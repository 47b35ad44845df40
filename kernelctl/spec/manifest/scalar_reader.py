"""This module reads a manifest's run-time scalars, and works out which values callers may give them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.model import Scalar, ScalarArg, ScalarKind, Variant, flat_args
from kernelctl.spec.scalar_types import INTEGER_RANGES

# What outputs are checked with. A number is neither 0 nor 1, which would let a kernel that ignores it pass.
_TEST_VALUES: dict[ScalarKind, float] = {"float": 0.75, "int": 3, "bool": True}
_WIDEST = {"float": range(0), "int": INTEGER_RANGES["i64"][1:], "bool": range(2)}  # the least i64 is C++'s `unset`


def read_scalar(item: DocValue) -> Scalar:
    """Return one entry of `scalars`."""
    long_form = item if isinstance(item.value, dict) else item.holding({"type": item.value})
    fields = long_form.fields(["type"], ["default", "test"])
    kind = fields["type"].choice(_TEST_VALUES, "type")

    def value(given: DocValue) -> float:
        if kind == "int" and type(given.value) is not int:
            raise given.expected("a whole number")
        return given.number() if kind == "float" else given.flag() if kind == "bool" else int(given.value)

    default = value(fields["default"]) if "default" in fields else None
    # A flag may pick another path through the kernel, so the usual one is what is checked and timed.
    test = default if kind == "bool" and default is not None else _TEST_VALUES[kind]
    return Scalar(default, value(fields["test"]) if "test" in fields else test, kind, _WIDEST[kind])


def with_allowed_values(
    scalars: Mapping[str, Scalar], item: DocValue, variants: Iterable[Variant]
) -> dict[str, Scalar]:
    """Return the scalars, each limited to what all variants can pass, so that no config decides if a call is valid."""
    limited = dict(scalars)
    for arg in flat_args(arg for variant in variants for launch in variant.launches for arg in launch.args):
        if isinstance(arg, ScalarArg) and isinstance(arg.value, str):
            old, fits = limited[arg.value], INTEGER_RANGES.get(arg.type, _WIDEST["int"])
            allowed = range(max(old.allowed.start, fits.start), min(old.allowed.stop, fits.stop))
            limited[arg.value] = replace(old, allowed=allowed)
    for name, scalar in limited.items():
        for value in (scalar.default, scalar.test):
            if scalar.kind == "int" and value is not None and value not in scalar.allowed:
                span = f"{scalar.allowed[0]} to {scalar.allowed[-1]}"
                raise item.named()[name].error(f"{value} does not fit the type in `args`, which holds {span}")
    return limited
