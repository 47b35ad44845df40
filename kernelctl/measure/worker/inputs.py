"""This module fills a case's inputs with seeded random values."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import numpy as np

from kernelctl.device import host_arrays, memory
from kernelctl.errors import InputError, unknown
from kernelctl.files import digest
from kernelctl.measure.worker.harness import Harness
from kernelctl.spec.manifest.hooks import asked_for, call_hook, constants
from kernelctl.spec.manifest.model import Hook
from kernelctl.spec.problem import Case, Layout

SEED = 1


def fill_inputs(harness: Harness, case: Case, addresses: Mapping[str, int], benchmark: bool = False) -> None:
    """Fill the inputs as the manifest says. By default floats are standard normal, and integers are below 100."""
    manifest, made = case.manifest, _made_for(case, benchmark, 0)
    for name, layout in case.layouts.items():
        if manifest.tensors[name].role == "out":
            continue
        fill = manifest.tensors[name].fill
        own_seed = int(digest(f"{SEED} {name}")[:15], 16)
        rng = np.random.default_rng(own_seed)
        if name in made:
            _upload(name, addresses[name], layout, made[name])
        elif isinstance(fill, Hook):
            values = call_hook(fill, constants({**case.problem, "rng": rng, "shape": layout.shape}))
            _upload(name, addresses[name], layout, values)
        elif fill and fill.kind == "permutation":
            _upload(name, addresses[name], layout, rng.permutation(layout.count).reshape(layout.shape))
        else:
            normal = fill.kind == "normal" if fill else layout.dtype.is_float
            bound = 2 if layout.dtype.name == "bool" else 100
            a, b = [arg(dict(case.problem)) for arg in fill.args] if fill else (0, 1 if normal else bound)
            harness.run("fill", addresses[name], layout.span, layout.dtype, normal, a, b, own_seed, threads=layout.span)


def other_draws(case: Case, count: int, owned: ExitStack) -> list[dict[str, int]]:
    """Return the addresses of the inputs for draws 1 to `count` - 1, if the `inputs` hook takes a `draw`."""
    hook = case.manifest.inputs
    if not hook or "draw" in case.problem or not asked_for(hook, {"draw": 0}):
        return []
    draws = []
    for draw in range(1, count):
        addresses = {}
        for name, values in _made_for(case, False, draw).items():
            if name in case.layouts and case.manifest.tensors[name].role == "in":
                addresses[name] = memory.allocate(case.layouts[name].nbytes)
                owned.callback(memory.free, addresses[name])
                _upload(name, addresses[name], case.layouts[name], values)
        draws.append(addresses)
    return draws


def _made_for(case: Case, benchmark: bool, draw: int) -> Mapping[str, Any]:
    """Return the arrays that the manifest's `inputs` hook makes for a draw, by name."""
    hook, tensors = case.manifest.inputs, case.manifest.tensors
    if not hook:
        return {}
    made = _made_by(hook, SEED + draw, **asked_for(hook, {"draw": draw, **case.problem, "benchmark": benchmark}))
    if not isinstance(made, Mapping):
        raise InputError(f"{hook.file}: {hook.function} must return a dict of arrays")
    for name in made.keys() - tensors.keys():
        raise InputError(
            f"{hook.file}: {unknown('input', name, [n for n in case.layouts if tensors[n].role != 'out'])}"
        )
    return made


@lru_cache(maxsize=1)
def _made_by(hook: Hook, seed: int, /, **values: object) -> Any:
    """Call a hook, and keep its last result: a layer's weights are slow to make, and serve every size of a range."""
    return call_hook(hook, constants({**values, "rng": np.random.default_rng(seed)}))


def _upload(name: str, address: int, layout: Layout, values: Any) -> None:
    if np.shape(values) != layout.shape:
        raise InputError(f"the input made for {name} has shape {list(np.shape(values))}, not {list(layout.shape)}")
    host_arrays.upload(address, layout, np.asarray(values))
