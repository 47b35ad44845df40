"""Expressions mean what they do in Python, and a faulty one gets a clear error."""

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st
from support.expressions import parse
from support.properties import examples

from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.parser import names_in, replace_names
from kernelctl.spec.expr.tree import Undefined, cdiv, round_up

OPERATORS = ["+", "-", "*", "//", "%", "**", "<<", ">>", "&", "|", "^", "==", "!=", "<", "<=", ">", ">="]
FORMS = [f"({{0}} {operator} {{1}})" for operator in OPERATORS]
FORMS += [f"{function}({{0}}, {{1}})" for function in ("cdiv", "round_up", "min", "max")]
FORMS += ["(-{0})", "(not {0})", "abs({0})", "({0} if {1} else {2})", "(({0} and {1}) != 0)", "(({0} or {1}) != 0)"]
FORMS += ["({0} < {1} <= {2})", "({0} in (1, 2, z))"]


def combined(parts):
    return st.builds(str.format, st.sampled_from(FORMS), parts, parts, parts)


EXPRESSIONS = combined(st.recursive(st.sampled_from("xyzxyz0123579"), combined, max_leaves=9))


def scopes(least, most):
    return st.fixed_dictionaries(dict.fromkeys("xyz", st.integers(least, most)))


def value_of(text, scope):
    """Return an expression's value, or make Hypothesis draw again if it has none."""
    try:
        return parse(text)(dict(scope))
    except Undefined:
        reject()


@examples(700)
@given(EXPRESSIONS, scopes(-9, 30))
def test_expressions_mean_what_they_do_in_python(text, scope):
    assert value_of(text, scope) == eval(text, {"cdiv": cdiv, "round_up": round_up}, scope)


@examples(300)
@given(EXPRESSIONS, scopes(0, 5))
def test_knowing_some_variables_never_changes_a_condition(text, scope):
    value, rest = value_of(text, scope), parse(text).node.given({"x": scope["x"], "y": scope["y"]})
    assert bool(rest.evaluate(scope)) == bool(value)


def test_only_the_names_of_values_are_found_and_replaced():
    item = DocValue("struct(x=i32(x), y = f32(1e3 * min (y, x2))) if x == 'x' else y", "file")
    assert set(names_in(item)) - {"if", "else"} == {"x", "y", "x2"}
    assert replace_names(item, str.upper).value == "struct(x=i32(X), y = f32(1e3 * min (Y, X2))) if X == 'x' else Y"


@pytest.mark.parametrize("text", ["x // 0", "x % 0", "2 ** 63", "2 ** 10 ** 10", "1 << -1", "x * 2**62"])
def test_what_has_no_value_is_undefined_at_once(text):
    with pytest.raises(Undefined):
        parse(text)({"x": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os')", "unknown function"),
        ("x.real", "not allowed"),
        ("[x][0]", "not allowed"),
        ("lambda: 1", "not allowed"),
        ("x +", "invalid syntax"),
        ("xx", "unknown name 'xx'; did you mean 'x'?"),
        ("x / 2", "use // or cdiv"),
        ("cdiv(x)", "cdiv takes 2"),
        ("dtype == 'bf61'", "did you mean 'bf16'?"),
        ("dtype + 1", "a name can only be compared"),
        ("sizeof(x)", "sizeof takes an element type"),
        ("x is y", "compare with"),
        ("1" + "+1" * 1000, "limit of 2000 characters"),
        ("-" * 1500 + "1", "limit of 100|cannot be parsed"),
        ("(" * 500 + "1" + ")" * 500, "parentheses"),
        ("9" * 30, "overflows"),
    ],
)
def test_a_bad_expression_names_its_file_key_and_fault(text, message):
    with pytest.raises(InputError, match=f"^file: key: .*({message.replace('?', '.')})"):
        parse(text)


def test_garbled_expressions_only_ever_raise_input_errors():
    was_refused = set()
    junk = st.sampled_from([*"()[]'\",.:=*/\\# \n\0é1x", "dtype", "1.5", "1j"])

    @examples(300)
    @given(combined(st.sampled_from("xyz7")), st.lists(st.tuples(st.integers(0, 99), junk), min_size=1, max_size=3))
    def check(text, changes):
        characters = list(text)
        for at, replacement in changes:
            characters[at % len(characters)] = replacement
        try:
            parse("".join(characters), "int", "real")({"x": 1, "y": -2, "z": 0, "dtype": "f16"})
            was_refused.add(False)
        except (InputError, Undefined):
            was_refused.add(True)

    check()
    assert was_refused == {False, True}
