"""These tests cover the scalars and vectors that a kernel takes by value."""

import runpy
import struct
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import FEATURES, copy_kernel, to_device, to_host
from support.compiler import project

import kernelctl
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.request import RequestBuilder
from kernelctl.spec.abi import size_align
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.scalar_types import SCALAR_TYPES, VECTOR_TYPES

ECHO = FEATURES / "echo"
CALL = {"n": 200, "shift": -128, "seed": (1 << 62) + (1 << 20), "alpha": 0.1, "negate": True}


def test_each_argument_arrives_with_its_value(any_driver):
    echo, expected = kernelctl.load(ECHO), runpy.run_path(ECHO / "reference.py")["echo"]
    y = to_device(np.zeros(22), "f64")
    for changes in ({}, {"negate": np.False_, "shift": np.int8(127)}, {"negate": np.True_, "alpha": -3}):
        echo(y=y, **CALL | changes)
        assert to_host(y).tolist() == expected(**CALL | changes)["y"].tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shift": 128}, "shift must be a whole number from -128 to 127, not 128"),
        ({"shift": 1.5}, "shift must be a whole number"),
        ({"seed": -1}, "seed must be a whole number from 0 to"),
        ({"negate": 2}, "negate must be True or False"),
        ({"negate": "no"}, "negate must be True or False"),
        ({"negate": None}, "negate is missing"),
        ({"n": 256}, "n = 256 does not fit u8"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(fake, changes, message):
    with pytest.raises(kernelctl.InputError, match=message):
        kernelctl.load(ECHO)(**CALL | changes)
    assert not fake.launches


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("i8(alpha)", "alpha is a float, so it cannot be passed as i8"),
        ("u8(shift)", "scalars.shift: -5 does not fit the type in `args`, which holds 0 to 255"),
        ("i32(shift + 1)", "shift is a run-time scalar, which is passed alone"),
        ("float2(1)", "float2 has 2 component"),
        ("dim3(1, 2, 3, 4)", "dim3 has 3 component"),
        ("int2(x=1, y=2)", "with no names"),
        ("int2(0.5, 1)", "expected an integer"),
        ("flaot2(1, 2)", "float2"),
    ],
)
def test_a_wrong_argument_is_explained(args, message):
    with pytest.raises(kernelctl.InputError, match=message):
        load_manifest(copy_kernel(ECHO, args=args))


def test_init_drafts_a_bool_as_a_scalar_that_is_checked_at_its_default(cli):
    Path("k.cu").write_text(
        "__global__ void k(float* y, int n, bool up, bool twice = false) { y[n - 1] = up + twice; }"
    )
    cli("init", "draft", "--from", "k.cu")
    drafted = {name: (s.kind, s.default, s.test) for name, s in load_manifest("draft").scalars.items()}
    assert drafted == {"up": ("bool", None, True), "twice": ("bool", False, False)}


def test_every_vector_has_the_compilers_size_and_alignment():
    calls = [f"{name}({', '.join('1' * vector.lanes)})" for name, vector in VECTOR_TYPES.items()]
    args = load_manifest(copy_kernel(ECHO, args=calls)).variants["only"].launches[0].args
    source = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\nusing bfloat162 = __nv_bfloat162;\n"
    for name, (size, alignment) in zip(VECTOR_TYPES, map(size_align, args), strict=True):
        source += f'static_assert(sizeof({name}) == {size} && alignof({name}) == {alignment}, "{name}");\n'
    built = RequestBuilder().build(project(source=source + "__global__ void k() {}"))
    assert isinstance(built, Cubin), built.log


@settings(derandomize=True, max_examples=300)
@given(st.floats(width=32, allow_nan=False) | st.floats(-70000, 70000, width=32))
@example(65520.0)
@example(2.0**-25)
@example(1 + 2.0**-11)
@example(1 + 3 * 2.0**-8)
def test_16_bit_floats_are_rounded_to_nearest_even(value):
    with warnings.catch_warnings(action="ignore"):
        for name, dtype in (("f16", np.float16), ("bf16", ml_dtypes.bfloat16)):
            assert SCALAR_TYPES[name](value) == np.array(value, "f4").astype(dtype).tobytes()


def test_nan_stays_nan():
    assert np.isnan(struct.unpack("e", SCALAR_TYPES["f16"](float("nan")))[0])
