"""These tests cover the W8A8 GEMM's configs: what they compile to, how they are checked, and how precise they are."""

import random
import re

import numpy as np
import pytest
from support import H100, entry, rounded, sizes, to_device, to_host, write_table
from support.cli import Cli
from support.disassembly import build, disassemble
from support.epilogues import EVERY_FORM
from support.gpu_checks import case_here, check_config, check_random_configs, ragged_sizes, reference_on_device
from support.w8a8 import W8A8, Operand, within_bounds

import kernelctl
from kernelctl.spec.manifest.specialize import for_text
from kernelctl.spec.problem import Case
from kernelctl.spec.space import candidate_plans
from kernelctl.spec.workload import resolve_tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")
LARGEST = {"TILE_M": 128, "TILE_N": 256, "STAGES": 4, "CLUSTER_M": 2}
TAKING_TURNS = {"PINGPONG": 1}
SPLIT = {"TILE_M": 32, "TILE_N": 64, "SPLIT_K": 4}
KINDS = [{"q_dtype": "i8"}, {"q_dtype": "e4m3"}, {"q_dtype": "i8", "zero_points": 1}]


@pytest.mark.parametrize(
    ("variant", "target", "problem", "config", "instruction"),
    [
        ("wgmma", "sm90", {"q_dtype": "e4m3"}, LARGEST, "QGMMA.64x256x32"),
        ("wgmma", "sm90", {"zero_points": 1}, LARGEST, "IGMMA.64x256x32"),
        ("wgmma_swapped", "sm90", {}, {}, "IGMMA.64x32x32"),
        ("mma_few_rows", "sm80", {}, {}, "IMMA.16832"),
        ("mma", "sm89", {"q_dtype": "e4m3"}, {}, "QMMA.16832"),
    ],
    ids=str,
)
def test_it_uses_the_intended_instruction_with_no_spills_or_notes(variant, target, problem, config, instruction):
    chosen = entry(W8A8, dict.fromkeys("mnk", 128) | problem, variant, **config)
    cubin = build(W8A8, chosen.candidate, chosen.problem, target)
    assert (cubin.resources.spill_bytes, cubin.resources.stack_bytes, cubin.resources.notes) == (0, 0, ())
    assert re.search(instruction, disassemble(cubin))


def test_a_layer_has_few_enough_candidates_to_tune_quickly():
    tasks = resolve_tasks(["w8a8"])
    assert len(tasks) == 32
    for task in tasks[:16:5]:
        assert 10 <= len(candidate_plans(Case.nominal(W8A8, task.problem, H100))) <= 150, task.problem


@pytest.mark.parametrize("dtype", ["i8", "e4m3"])
def test_the_bound_fails_a_neighbours_scale_a_2_percent_error_and_a_dropped_step(dtype):
    rng = np.random.default_rng(0)
    a, b = Operand.random(rng, 16, 4096, dtype), Operand.random(rng, 256, 4096, dtype)
    want = a.real @ b.real.T
    assert within_bounds(rounded(want, "bf16"), a, b)
    for wrong in (want / a.scales * np.roll(a.scales, 1), want * 1.02, a.real[:, 16:] @ b.real[:, 16:].T):
        assert not within_bounds(rounded(wrong, "bf16"), a, b)


@pytest.mark.parametrize("variant", ["wgmma_swapped", "mma_few_rows"])
def test_the_tuners_inputs_have_sums_that_belong_to_the_weights(any_cli, variant):
    problem = sizes(m=9, n=24, k=48, zero_points=1, biased=1)
    assert any_cli("run", "gemm_w8a8", *problem, "--variant", variant).status == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS[1:], ids=str)
def test_the_reference_matches_float64(kind):
    rng, dtype = np.random.default_rng(1), kind["q_dtype"]
    a = Operand.random(rng, 67, 400, dtype, zero_points="zero_points" in kind)
    b, bias = Operand.random(rng, 200, 400, dtype, per_row=False), rounded(rng.normal(size=200), "bf16")
    inputs = {"a": a.values, "a_scales": a.scales, "b": b.values, "b_scales": b.scales, "bias": bias}
    inputs |= {} if a.zeros is None else {"a_zeros": a.zeros, "b_sums": np.zeros(200)}
    values, scale = reference_on_device(
        W8A8, {"m": 67, "n": 200, "k": 400, "per_channel": 0, "biased": 1} | kind, inputs
    )
    np.testing.assert_allclose(scale, np.sqrt(a.real**2 @ (b.real**2).T), rtol=1e-5)
    assert np.all(abs(values - a.real @ b.real.T - bias) <= 2e-5 * scale + 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", W8A8.variants)
def test_random_configs_on_random_ragged_shapes(variant):
    rng, problems = random.Random(variant), []
    for kind in KINDS:
        problem = ragged_sizes(rng, 8, 16) | kind | {"dtype": rng.choice(["bf16", "f16"])}
        problem |= {name: rng.randint(0, 1) for name in ("per_token", "per_channel", "biased")}
        m = problem["m"] % 256 + 1 if variant == "mma_few_rows" else problem["m"]
        problems.append(problem | {"m": m, "k": 3 * problem["k"]})
    check_random_configs(W8A8, variant, problems, rng, each=3)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("config", [LARGEST, TAKING_TURNS], ids=str)
def test_large_tiles_in_many_waves_at_each_place_that_k_can_end(config, kind):
    problems = [{"m": 700, "n": 1032, "k": k, "biased": 1} | kind for k in (16, 272, 1024, 1040, 2048, 3088)]
    check_config(W8A8, {"variant": "wgmma", **config}, problems, [None, 6])


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["wgmma", "wgmma_swapped", "mma"])
@pytest.mark.parametrize("dtype", ["i8", "e4m3"])
def test_an_epilogue_with_every_form_of_input(variant, dtype):
    problem = {"m": 150, "n": 264, "k": 1168, "q_dtype": dtype, "biased": 1}
    check_config(for_text(W8A8, EVERY_FORM), {"variant": variant}, [problem], [4])


def product(a, b, variant, config, **problem):
    """Return what one config gives in fp16, which shows eight times less of an error than bf16 does."""
    (m, k), n = a.values.shape, len(b.values)
    problem |= {"m": m, "n": n, "k": k, "q_dtype": a.dtype, "dtype": "f16"}
    write_table(W8A8, [entry(W8A8, problem, variant, case_here(W8A8, problem, variant).gpu, **config)])
    kernel = kernelctl.load("gemm_w8a8", tables="tables")
    assert kernel.explain(**problem)["variant"] == variant
    tensors = dict(zip(("b", "b_scales", "a", "a_scales", "a_zeros"), b.on_device() + a.on_device(), strict=False))
    sums = {} if a.zeros is None else {"b_sums": to_device(b.values.sum(1), "i32")}
    return to_host(kernel(**problem, **tensors, **sums))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["wgmma_swapped", "mma_few_rows"])
def test_int8_sums_are_exact_at_the_longest_k_even_when_it_is_split(variant):
    """The zero points cancel all but a few units of sums near 2^30, which fp32 would not hold."""
    k, rng = 2**16, np.random.default_rng(2)
    a = Operand(np.full((8, k), -127), np.ones((8, 1), "f4"), zeros=np.full((8, 1), -127))
    a.values[range(8), rng.integers(0, k, 8)] += range(1, 9)
    a.values[0], a.zeros[0], a.scales[0] = -128, 127, 2.0**-20  # this row's sums reach 2^31 - 2^23
    b = Operand(rng.integers(-128, -120, (16, k)), np.ones((16, 1), "f4"))
    b.values[0] = -128
    assert np.array_equal(product(a, b, variant, SPLIT, zero_points=1), rounded(a.real @ b.real.T, "f16"))


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "config"), [("wgmma", LARGEST), ("wgmma_swapped", {}), ("mma", {})], ids=str)
def test_fp8s_error_does_not_grow_with_k(variant, config):
    """Sums that stayed in the tensor cores would have about three times the error at eight times the K."""
    rng, errors = np.random.default_rng(3), []
    for k in (4096, 32768):
        a, b = Operand.random(rng, 64, k, "e4m3", per_row=False), Operand.random(rng, 256, k, "e4m3", per_row=False)
        want = a.real @ b.real.T
        errors.append(
            np.linalg.norm(product(a, b, variant, config, per_token=0, per_channel=0) - want) / np.linalg.norm(want)
        )
    assert errors[1] < 1.1 * errors[0]
    assert errors[1] < np.linalg.norm(rounded(want, "bf16") - want) / np.linalg.norm(want)


@pytest.mark.gpu
def test_an_fp8_row_has_the_same_bits_in_any_tile_and_beside_any_rows():
    rng = np.random.default_rng(4)
    a, b = Operand.random(rng, 200, 3088, "e4m3"), Operand.random(rng, 264, 3088, "e4m3")
    some = rng.permutation(200)[:21]
    few = product(Operand(a.values[some], a.scales[some], "e4m3"), b, "wgmma_swapped", {})
    assert np.array_equal(product(a, b, "wgmma", LARGEST)[some], few)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_installed_peer_that_takes_the_type_is_right(kind, tmp_path):
    [row] = Cli(False, tmp_path)("bench", "gemm_w8a8", *sizes(m=16, n=4096, k=4096, biased=1, **kind), "--json").json[
        "rows"
    ]
    failed = {name for name, why in row["peer_errors"].items() if not why.startswith("absent") and "no int8" not in why}
    assert not failed, row["peer_errors"]
    assert row["peers"].keys() == W8A8.peers.keys() - row["peer_errors"]
