"""These tests cover an input that is measured in the memory of another."""

import pytest
from support import H100, copy_kernel, edit, entry

from kernelctl.errors import InputError
from kernelctl.files import KERNELS
from kernelctl.measure.worker.harness import Harness
from kernelctl.measure.worker.rotating_buffers import RotatingBuffers
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case

INSIDE = "inside: {tensor: k_cache, offset: head_size if side_by_side else 0}"


def buffers_of(manifest, **values):
    problem = entry(manifest, {"batch": 2, "length": 100, "heads": 4, "kv_heads": 2} | values).problem
    case = Case.nominal(manifest, problem, H100)
    return RotatingBuffers(Harness(), case, 0, for_timing=False), case.layouts["k_cache"].nbytes


@pytest.mark.usefixtures("fake")
def test_it_starts_at_its_offset_and_the_guard_band_follows_both():
    buffers, nbytes = buffers_of(load_manifest("attention_decode"), side_by_side=1)
    for addresses in (buffers.pristine, buffers.addresses(0)):
        assert addresses["v_cache"] - addresses["k_cache"] == 256
    assert buffers.slots["k_cache"].body_end - buffers.slots["k_cache"].body == nbytes + 256 == 4 * 64 * 2 * 512
    buffers, nbytes = buffers_of(load_manifest("attention_decode"))
    assert buffers.pristine["v_cache"] - buffers.pristine["k_cache"] > nbytes


@pytest.mark.usefixtures("fake")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (INSIDE, "inside: {tensor: lengths, offset: 8}", "unknown input 'lengths'"),
        (INSIDE, "inside: {tensor: k_cache, offset: -8}", "must not be negative"),
        (INSIDE, "inside: {tensor: k_cache, offset: 1}", "must keep its alignment"),
        (INSIDE, "inside: {tensor: k_cache, offset: 8 // side_by_side}", "the offset of v_cache: .*zero"),
        ("v_append: {extends: k_append}", f"v_append: {{extends: k_append, {INSIDE}}}", "only an input can be inside"),
    ],
)
def test_a_place_that_cannot_be_is_refused(old, new, message):
    folder = copy_kernel(KERNELS / "attention_decode")
    edit(folder / "kernel.yaml", old, new)
    with pytest.raises(InputError, match=message):
        buffers_of(load_manifest(folder))
