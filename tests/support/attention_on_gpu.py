"""This helper runs decode attention's steps on a GPU with a chosen config, or with the CUDA reference."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kernelctl.device import host_arrays
from kernelctl.device.context import context_for
from kernelctl.device.streams import synchronize
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.reference import ReferenceOutputs
from kernelctl.runtime.array import DeviceArray
from kernelctl.runtime.loading import built_in
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.space import legal_for_some_size
from support import entry, write_table
from support.attention import ATTENTION

# Either side of a tile, a page and a step. The long one is divided among many splits.
LENGTHS = [0, 1, 15, 16, 17, 63, 64, 65, 0, 127, 128, 129, 1500]


def rows_for(variant):
    """Return options with enough query rows that the variant can run the step."""
    return {"group": 19} if variant == "wgmma" else {}


def case_of(step, manifest=ATTENTION):
    return Case.nominal(manifest, entry(manifest, step.problem).problem, context_for().card.gpu)


def on_stream(tensors, stream):
    return {name: DeviceArray(context_for(), t._layout, stream, t._address) for name, t in tensors.items()}


def legal_configs(step, variant=None):
    """Yield the configs that can run a step, those most like the default first."""
    case = case_of(step)
    for candidate in legal_for_some_size(ATTENTION, case.problem, case.gpu):
        try:
            if variant in (None, candidate.variant.name) and make_plan(case, candidate):
                yield candidate
        except IllegalConfig:
            continue


def use_config(monkeypatch):
    """Return a function that makes the operator run a step with a variant's first config that has these values."""

    def choose(step, variant, **values):
        matching = (c for c in legal_configs(step, variant) if values.items() <= c.config.items())
        if (candidate := next(matching, None)) is None:
            pytest.skip(f"{variant} does not run this here")
        write_table(ATTENTION, [entry(ATTENTION, step.problem, variant, context_for().card.gpu, **candidate.config)])
        monkeypatch.setenv("KERNELCTL_TABLES", str(Path("tables").resolve()))
        built_in.cache_clear()
        assert built_in("attention_decode").explain(**step.problem)["config"] == candidate.config

    return choose


def check_cuda_reference(step, tensors):
    """Check the manifest's reference against NumPy."""
    step.scales = {name: ATTENTION.scalars[name].test for name in step.scales}
    step.soft_cap = step.soft_cap and ATTENTION.scalars["soft_cap"].test
    step.both_scales = True
    renamed = {name: f"{name}s" for name in step.device_scales}
    renamed |= {"k_cache": "k_append", "v_cache": "v_append"} if step.rope else {}
    tensors = {renamed.get(name, name): tensor for name, tensor in tensors.items()}
    addresses = {name: tensor._address for name, tensor in tensors.items()}
    layouts = {name: tensor._layout for name, tensor in tensors.items()}
    layouts |= {
        name: replace(layout, shape=(step.kv_heads,), strides=(0,))
        for name, layout in layouts.items()
        if not layout.shape
    }
    entries = {"table_entries": tensors["page_indices"].shape[0]} if step.csr else {}
    case = Case(ATTENTION, case_of(step).problem | entries, layouts, context_for().card.gpu)
    want, harness = step.expected(), Harness()
    reference_outputs = ReferenceOutputs(harness, case)
    synchronize(0)
    reference_outputs.compute(addresses)
    synchronize(harness.stream)
    out = reference_outputs.outputs["out"]
    np.testing.assert_allclose(host_arrays.download(out.values, out.layout), want["out"], rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(host_arrays.download(out.scale, out.layout), want["scale"], rtol=1e-6)
    if lse := reference_outputs.outputs.get("lse"):
        np.testing.assert_allclose(host_arrays.download(lse.values, lse.layout), want["lse"], rtol=1e-6)
