"""Any callable serves as a reference."""

from functools import partial

import numpy as np
import pytest
from support.defined import define_times

import kernelctl
from kernelctl import InputError, KernelctlError
from kernelctl.api.caller_reference import call_reference

A, B = np.array([1.0, 2.0]), np.array([10.0, 30.0])


def call(function, outputs=("y",)):
    tensors = {"x": "in f64[n]", "w": "in f64[n]"} | dict.fromkeys(outputs, "out f64[n]")
    values = {"x": A, "w": B, "n": 2, "alpha": 0.5} | {name: np.zeros(2) for name in outputs}
    available = {name: partial(np.array, value) for name, value in values.items()}
    results = call_reference(function, define_times(tensors=tensors)._manifest, available, list(outputs))
    return {name: each.tolist() for name, each in results.items()}


class Module:
    def __call__(self, *args, **keywords):
        return self.forward(*args, **keywords)

    def forward(self, w, x):
        return x - w


def in_place(x, w, y):
    y[:] = x - w


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: x - w,
        lambda a, b: a - b,
        lambda first, w, alpha=None, other=7: (first - w) * alpha * other / 3.5,
        lambda *tensors: tensors[0] - tensors[1],
        lambda **tensors: {"y": tensors["x"] - tensors["w"]},
        lambda x, n, w: ((x - w) * n / 2,),
        partial(lambda x, w, sign: x + sign * w, sign=-1),
        np.subtract,
        Module(),
        in_place,
    ],
)
def test_arguments_go_by_name_or_else_in_order(function):
    assert call(function) == {"y": [-9, -28]}


def test_several_outputs_come_as_a_tuple_in_order():
    assert call(lambda x, w: (w, x), ("y", "z")) == {"y": [10, 30], "z": [1, 2]}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda w, xx: w, "unknown parameter 'xx'; did you mean 'x'"),
        (lambda x: None, "must return y, .* not NoneType"),
        (lambda x: (x, x), "not 2 values"),
        (lambda x: "text", "the reference's y has the type str"),
    ],
)
def test_a_reference_that_does_not_fit_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        call(function)


@pytest.mark.parametrize("result", [[[1], [1, 2]], np.array([1, None])])
def test_what_is_no_array_of_numbers_is_refused(result):
    with pytest.raises(InputError, match="is not an array of numbers"):
        call(lambda x: result)


@pytest.mark.parametrize("mask", [-1e9, -65504, np.finfo("f4").min / 2])
def test_masked_values_do_not_widen_the_tolerance_of_the_others(fake, mask):
    def inputs(n):
        return {"x": np.where(np.arange(n) % 2, mask / 2, np.linspace(0, 1, n)).astype("f4")}

    options = {"inputs": inputs, "reference": lambda x, alpha: alpha * x, "fast": True}
    kernel = define_times(scalars={"alpha": {"type": "float", "test": 2}})
    assert kernelctl.tune(kernel, {"n": 256}, **options).best
    with pytest.raises(KernelctlError, match="wrong_value"):
        kernelctl.tune(kernel, {"n": 256}, **options | {"reference": lambda x, alpha: alpha * x + 0.5})


def test_define_says_what_to_do_in_place_of_data():
    with pytest.raises(InputError, match="a function that opens the files"):
        define_times(data=["golden.npy"])
