"""These tests cover kernels/include/f32x2.cuh: what it compiles to, and on a GPU, its bits."""

import itertools
import re
import runpy

import numpy as np
import pytest
from support import TESTS, to_device, to_host
from support.disassembly import build, disassemble

import kernelctl
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.space import defaults

FOLDER = TESTS / "kernels" / "f32x2"
exact_results = runpy.run_path(str(FOLDER / "reference.py"))["exact_results"]


def operands():
    """Return edge values in every combination, then random ones that underflow, overflow and cancel."""
    rng = np.random.default_rng(0)
    edges = [0, 1, 0x7FFFFF, 0x800000, 0x800001, 0x33800000, 0x3F7FFFFE, 0x3F7FFFFF, 0x3F800000, 0x3F800001, 0x7F7FFFFF]
    chosen = np.array(list(itertools.product(edges, repeat=3)) * 2).T
    exponents = np.array([(0, 0, 0), (0, 126, 0), (60, 60, 0), (126, 126, 126), (126, 103, 80), (190, 190, 251)])
    drawn = (exponents.repeat(400, axis=0).T << 23) + rng.integers(4 << 23, size=(3, 2400))
    bits = np.concatenate([chosen, drawn], axis=1)
    return (bits | rng.integers(2, size=bits.shape) << 31).astype(np.uint32).reshape(3, -1, 2)


@pytest.mark.parametrize(("target", "suffix", "each"), [("sm100", "2", 1), ("sm90", "", 2), ("sm80", "", 2)])
def test_one_packed_instruction_on_sm100_and_two_scalar_ones_before(target, suffix, each):
    manifest = load_manifest(FOLDER)
    sass = disassemble(build(manifest, defaults(manifest, target)[0], {}, target))
    modifiers = itertools.product(("FFMA", "FADD", "FMUL"), ("", ".FTZ"), ("", ".RZ", ".RM", ".RP"))
    expected = [name + suffix + ftz + mode for name, ftz, mode in modifiers] * each
    assert sorted(re.findall(r"\bF(?:FMA|ADD|MUL)[\w.]*", sass)) == sorted(expected)


def test_the_exact_arithmetic_agrees_with_numpy_and_brackets_it():
    given = operands()
    results, (a, b, _) = exact_results(given), given.view("f4")
    with np.errstate(over="ignore"):
        assert np.array_equal(results[0, 0, 1:], np.stack([a + b, a * b]).view("u4"))
        nearest, zero, down, up = results[0].view("f4")
        assert np.all((down <= nearest) & (nearest <= up) & (up <= np.nextafter(down, np.inf)))
    assert np.array_equal(abs(zero), np.minimum(abs(down), abs(up)))
    subnormal = (results & 0x7F800000 == 0) & (results << 1 != 0)
    assert subnormal[0].sum() > 1000
    assert not subnormal[1].any()


@pytest.mark.gpu
def test_every_mode_matches_exact_arithmetic_bit_for_bit():
    given = operands()
    got, want = to_host(kernelctl.load(FOLDER)(operands=to_device(given, "u32"))), exact_results(given)
    wrong = [
        f"{at[:3]} of {' '.join(map(hex, given[:, *at[3:]]))} is {got[*at]:#x}, not {want[*at]:#x}"
        for at in np.argwhere(got != want).tolist()
    ]
    assert not wrong
