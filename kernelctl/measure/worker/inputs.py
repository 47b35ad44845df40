"""This module fills a case's inputs with seeded random values."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kernelctl.device import host_arrays, memory
from kernelctl.errors import InputError, unknown
from kernelctl.files import digest
from kernelctl.measure.worker.harness import Harness
from kernelctl.spec.manifest.hooks import asked_for, call_hook, constants
from kernelctl.spec.manifest.model import Hook, Manifest, Problem
from kernelctl.spec.problem import Case, Layout, nominal_layouts

SEED = 1


class _Distribution(NamedTuple):
    is_normal: bool
    a: float  # the mean, or the low end
    b: float  # the deviation, or the high end
    seed: int


def fill_inputs(
    harness: Harness,
    case: Case,
    addresses: Mapping[str, int],
    benchmark: bool = False,
    given: Mapping[str, host_arrays.Array] | None = None,
) -> None:
    """Fill the inputs that are not `given` as the manifest says.

    By default floats are standard normal, and integers are below 100.
    """
    for name, values in _inputs(case.manifest, case.problem, case.layouts, benchmark, given or {}):
        layout = case.layouts[name]
        if isinstance(values, _Distribution):
            harness.run("fill", addresses[name], layout.span, layout.dtype, *values, threads=layout.span)
        else:
            _upload(name, addresses[name], layout, values)


def host_inputs(
    manifest: Manifest, problem: Problem, given: Mapping[str, host_arrays.Array]
) -> dict[str, host_arrays.Array]:
    """Return all the inputs of a problem, drawing those that are not `given` without a GPU."""
    layouts, inputs = nominal_layouts(manifest, problem), {}
    for name, values in _inputs(manifest, problem, layouts, False, given):
        layout = layouts[name]
        if isinstance(values, _Distribution):
            rng = np.random.default_rng(values.seed)
            drawn = (rng.normal if values.is_normal else rng.uniform)(values.a, values.b, layout.shape)
            if layout.dtype.is_complex:
                drawn = drawn + 1j * rng.permutation(np.ravel(drawn)).reshape(layout.shape)
            values = drawn if layout.dtype.is_float else np.floor(drawn)
        _check_shape(name, layout, values)
        inputs[name] = host_arrays.rounded(values, layout.dtype)
    return inputs


def _inputs(
    manifest: Manifest, problem: Problem, layouts: Mapping[str, Layout], benchmark: bool, given: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """Yield each input's name, with its values or the distribution to draw them from."""
    names = [name for name in layouts if manifest.tensors[name].role != "out"]
    made = given if given.keys() >= set(names) else {**_made_for(manifest, problem, benchmark, 0), **given}
    for name in names:
        layout, fill = layouts[name], manifest.tensors[name].fill
        own_seed = int(digest(f"{SEED} {name}")[:15], 16)
        rng = np.random.default_rng(own_seed)
        if name in made:
            yield name, made[name]
        elif isinstance(fill, Hook):
            yield name, call_hook(fill, constants({**problem, "rng": rng, "shape": layout.shape}))
        elif fill and fill.kind == "permutation":
            yield name, rng.permutation(layout.count).reshape(layout.shape)
        else:
            normal = fill.kind == "normal" if fill else layout.dtype.is_float
            bound = 2 if layout.dtype.name == "bool" else 100
            a, b = [arg(dict(problem)) for arg in fill.args] if fill else (0, 1 if normal else bound)
            yield name, _Distribution(normal, a, b, own_seed)


def other_draws(case: Case, count: int, benchmark: bool, owned: ExitStack) -> list[dict[str, int]]:
    """Return the addresses of the inputs for draws 1 to `count` - 1, if the `inputs` hook takes a `draw`."""
    hook = case.manifest.inputs
    if not hook or "draw" in case.problem or not asked_for(hook, {"draw": 0}):
        return []
    draws = []
    for draw in range(1, count):
        addresses = {}
        for name, values in _made_for(case.manifest, case.problem, benchmark, draw).items():
            if name in case.layouts and case.manifest.tensors[name].role == "in":
                addresses[name] = memory.allocate(case.layouts[name].nbytes)
                owned.callback(memory.free, addresses[name])
                _upload(name, addresses[name], case.layouts[name], values)
        draws.append(addresses)
    return draws


def _made_for(manifest: Manifest, problem: Problem, benchmark: bool, draw: int) -> Mapping[str, Any]:
    """Return the arrays that the manifest's `inputs` hook makes for a draw, by name."""
    hook, tensors = manifest.inputs, manifest.tensors
    if not hook:
        return {}
    made = _made_by(hook, SEED + draw, **asked_for(hook, {"draw": draw, **problem, "benchmark": benchmark}))
    if not isinstance(made, Mapping):
        raise InputError(f"{hook.file}: {hook.function} must return a dict of arrays")
    for name in made.keys() - tensors.keys():
        raise InputError(f"{hook.file}: {unknown('input', name, [n for n in tensors if tensors[n].role != 'out'])}")
    return made


@lru_cache(maxsize=1)
def _made_by(hook: Hook, seed: int, /, **values: object) -> Any:
    """Call a hook, and keep its last result: a layer's weights are slow to make, and serve every size of a range."""
    return call_hook(hook, constants({**values, "rng": np.random.default_rng(seed)}))


def _upload(name: str, address: int, layout: Layout, values: Any) -> None:
    _check_shape(name, layout, values)
    host_arrays.upload(address, layout, np.asarray(values))


def _check_shape(name: str, layout: Layout, values: Any) -> None:
    if np.shape(values) != layout.shape:
        raise InputError(f"the input made for {name} has shape {list(np.shape(values))}, not {list(layout.shape)}")
