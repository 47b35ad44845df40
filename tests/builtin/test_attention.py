"""These tests run decode attention on a GPU, and check every element against float64."""

import ctypes
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import TESTS, copy_kernel, edit, entry, to_device, to_host
from support.attention import ATTENTION, Step, random_step
from support.attention_on_gpu import (
    LENGTHS,
    case_of,
    check_cuda_reference,
    legal_configs,
    on_stream,
    rows_for,
    use_config,
)
from support.cpp import load_library

from kernelctl.compiler.backends.nvrtc import include_folders
from kernelctl.compiler.pool import CompilerPool
from kernelctl.device import memory
from kernelctl.device.commands import copy_bytes, enqueue, set_bytes
from kernelctl.device.context import context_for
from kernelctl.device.streams import Graph, new_stream, synchronize
from kernelctl.files import KERNELS
from kernelctl.measure.worker.gpu_worker import CompiledConfig, GpuWorker
from kernelctl.runtime.array import DeviceArray
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import make_plan
from kernelctl.spec.problem import Case, Layout

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*using a config tuned for")]

ALONE = {
    "plain": {},
    "f16": {"dtype": "f16", "kv": "f16"},
    "fp8": {"kv": "fp8"},
    "i8": {"kv": "i8"},
    "mha": {"group": 1, "kv_heads": 5},
    "group of 7": {"group": 7},
    "mqa": {"group": 32, "kv_heads": 1},
    "head of 64": {"head_size": 64},
    "head of 256": {"head_size": 256},
    "hnd": {"layout": "hnd"},
    "pages of 16": {"page_size": 16},
    "pages of 128": {"page_size": 128},
    "shared pages": {"page_size": 32, "shared_pages": 3},
    "contiguous": {"page_size": None},
    "window": {"window": 100},
    "sinks": {"sinks": True},
    "soft cap": {"soft_cap": 2.0},
    "lse": {"lse": True},
    "causal": {"q_tokens": 3},
    "tree": {"q_tokens": 35, "tree": True, "group": 1},
    "beams": {"beams": 4, "lengths": [n for n in (0, 1, 65, 700) for _ in range(4)]},
    "neox": {"rope": "neox"},
    "gptj": {"rope": "gptj"},
}

DRAFTS = {"group": 7, "q_tokens": 5}
WITH_DRAFTS = {
    "two warpgroups": {"group": 8, "q_tokens": 9},
    "two warpgroups in fp8": {"group": 8, "q_tokens": 16, "kv": "fp8"},
    "several blocks of rows": {"group": 32, "q_tokens": 9, "kv_heads": 1},
    "a tree of several words": {"group": 2, "q_tokens": 70, "tree": True},
    "more drafts than a step has tokens": {"group": 1, "q_tokens": 150, "window": 40},
    "head of 64 in fp8": DRAFTS | {"head_size": 64, "kv": "fp8"},
    "head of 256 in i8": DRAFTS | {"head_size": 256, "kv": "i8"},
    "window": DRAFTS | {"window": 100},
    "sinks and lse": DRAFTS | {"sinks": True, "lse": True},
}


@pytest.fixture
def use(monkeypatch, current_context):
    return use_config(monkeypatch)


@pytest.mark.parametrize("variant", ATTENTION.variants)
@pytest.mark.parametrize("option", ALONE)
def test_each_option_alone(option, variant, use):
    step = Step(**{"lengths": LENGTHS} | rows_for(variant) | ALONE[option])
    use(step, variant)
    step.run_and_check()


@pytest.mark.parametrize("seed", range(48))
def test_random_options_with_random_configs(seed, use):
    rng = random.Random(seed)
    step = random_step(rng, seed)
    candidate = rng.choice(list(legal_configs(step, rng.choice([None, "cp_async", None]))))
    use(step, candidate.variant.name, **candidate.config)
    step.run_and_check()
    step.run_and_check(sms=rng.choice([8, 13, 30]))


MERGES = [("cp_async", {}), ("tma", {"MERGE": "workspace"}), ("tma", {"MERGE": "cluster"})]


@pytest.mark.parametrize(("variant", "config"), [*MERGES, ("wgmma", {})])
def test_a_captured_graph_follows_the_lengths_across_split_boundaries_with_the_same_bits(variant, config, use):
    """The cuts between 8 splits move from the ends of requests to their insides, in a batch of more than a warp."""
    step, stream = Step([1100] * 70, kv_heads=1, head_size=64, **rows_for(variant)), new_stream()
    use(step, variant, **config)
    tensors = step.tensors()
    views = on_stream(tensors, stream)
    graph = Graph(stream, lambda: [step.call(views, stream=stream, sms=8) for _ in range(3)])
    rng = np.random.default_rng(0)
    mixes = [[0] * 70, *([n] * 64 + [0] * 6 for n in (511, 512, 513)), [0] * 69 + [1100], [1100] + [1] * 69]
    for step.lengths in [*mixes, *(rng.integers(1100, size=70).tolist() for _ in range(3))]:
        memory.upload(tensors["lengths"]._address, np.array(step.lengths, "i4"))
        results = []
        for _ in range(5):
            synchronize(0)
            graph.launch(stream)
            synchronize(stream)
            results.append(to_host(tensors["out"]))
        step.check(tensors)
        assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(("variant", "config"), MERGES)
def test_one_request_either_side_of_a_split_boundary(variant, config, use):
    """Each of 8 splits has one to three steps, and then there are more splits than are merged at once."""
    use(Step([1], kv_heads=1, lse=True), variant, **config)
    for length, sms in [*((n + d, 8) for n in (1024, 2048) for d in (-1, 0, 1)), (9000, None)]:
        Step([length], kv_heads=1, lse=True).run_and_check(sms=sms, typical_length=64)


@pytest.mark.parametrize(("variant", "config"), [*MERGES, ("wgmma", {})])
def test_requests_of_like_lengths_get_a_split_each_and_then_no_bits_from_the_others(variant, config, use):
    """The first request is as long as a split's share or longer, so an even cut would move with the others' lengths."""
    batch = 7 if config.get("MERGE") == "cluster" else 40
    step = Step([400] * batch, kv_heads=1, head_size=64, **rows_for(variant))
    use(step, variant, **config)
    tensors, rng, results = step.tensors(), np.random.default_rng(0), []
    for others in ([400] * (batch - 1), [0] * (batch - 1), rng.integers(400, size=batch - 1).tolist()):
        step.lengths = [400, *others]
        memory.upload(tensors["lengths"]._address, np.array(step.lengths, "i4"))
        step.call(tensors)
        step.check(tensors)
        results.append(to_host(tensors["out"])[0])
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("options", WITH_DRAFTS)
def test_wgmma_with_drafts(options, use):
    step = Step(LENGTHS, **WITH_DRAFTS[options])
    use(step, "wgmma")
    step.run_and_check()


@pytest.mark.parametrize("seed", range(12))
def test_wgmma_with_random_options_and_configs(seed, use):
    rng = random.Random(seed)
    rows = {"group": rng.randint(9, 32), "q_tokens": rng.randint(4, 6), "beams": 1, "rope": None}
    step = replace(random_step(rng, seed), **rows)
    if not (configs := list(legal_configs(step, "wgmma"))):
        pytest.skip("wgmma does not run here")
    use(step, "wgmma", **rng.choice(configs).config)
    step.run_and_check()
    step.run_and_check(sms=rng.choice([8, 13, 30]))


def test_wgmma_splits_meet_in_a_tree_of_any_shape_with_the_same_bits(use):
    """The trees have from one split to four levels, with groups of one, and with requests that share blocks."""
    use(Step([1], kv_heads=1, lse=True, **DRAFTS), "wgmma")
    for lengths, sms in [*(([1100], n) for n in (1, 2, 4, 5, 6)), ([1088], 17), ([9000], None), ([700, 0, 2000], 21)]:
        step = Step(lengths, kv_heads=1, lse=True, **DRAFTS)
        tensors, results = step.tensors(), []
        for _ in range(5):
            step.call(tensors, sms=sms, typical_length=64)
            results.append(to_host(tensors["out"]))
        step.check(tensors)
        assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("group", [4, 19])
@pytest.mark.parametrize("written", ["q", "lengths", "page_table", "v_cache"])
def test_the_previous_kernel_may_write_any_input(written, group, current_context):
    """The writer is another call, which lets the next start early, and then stores zeros over one of its inputs."""
    step, stream = Step([100, 64], kv_heads=1, group=group), new_stream()
    step.k, step.v = np.nan_to_num(step.k), np.nan_to_num(step.v)
    writer = Step([500] * 8, kv_heads=1, group=32, scales={"q_scale": 1, "k_scale": 1, "v_scale": 0})
    writer.v = abs(writer.v)  # so that the zeros are positive
    tensors, writers = step.tensors(), writer.tensors()
    stale, target = tensors[written], writers["out"]._address
    tensors[written] = DeviceArray(context_for(), stale._layout, 0, target)
    reset = copy_bytes(target, stale._address, stale._layout.nbytes, stream)
    first, second = on_stream(writers, stream), on_stream(tensors, stream)
    calls = [
        lambda: enqueue([reset]),
        lambda: writer.call(first, stream=stream),
        lambda: step.call(second, stream=stream),
    ]
    graph = Graph(stream, lambda: [call() for call in calls])
    name = {"page_table": "table", "v_cache": "v"}.get(written, written)
    setattr(step, name, np.zeros_like(getattr(step, name)))
    for _ in range(5):
        synchronize(0)
        graph.launch(stream)
        synchronize(stream)
        step.check(tensors)


@pytest.mark.parametrize("group", [4, 19])
@pytest.mark.parametrize("kv", ["bf16", "fp8"])
@pytest.mark.parametrize("size", [2.0**7, 2.0**40, -(2.0**100)])
def test_very_large_logits(size, kv, group):
    """The inputs are small integers, so products and ties are exact. The queries go far outside f16's range."""
    step = Step([1, 70, 900], kv=kv, group=group, lse=True, sinks=size > 0)
    step.k, step.q = np.rint(abs(step.k)), np.rint(abs(step.q)) * size
    step.run_and_check()


@pytest.mark.parametrize("variant", ATTENTION.variants)
def test_a_cache_above_4_gib_with_keys_and_values_in_one_pool(variant, use):
    """The pool is [page, 2, ...], as in FlashInfer. The offsets are past 2^32 in elements too."""
    step = Step([700, 130], kv="fp8", **rows_for(variant))
    use(step, variant)
    tensors, page_bytes, pages = step.tensors(), step.k[0].size, 150_000
    pool = DeviceArray(context_for(), Layout(tensors["k_cache"]._layout.dtype, (2 * pages * page_bytes,), (1,)), 0)
    enqueue([set_bytes(pool._address, 0xFF, 2 * pages * page_bytes, 0)])
    moved = pages - 1 - 997 * np.arange(len(step.k))
    large = {"page_table": to_device(moved[step.table], "i32")}
    assert moved.max() * 2 * page_bytes > 2**32 > moved.min() * 2 * page_bytes
    for half, name in enumerate(("k_cache", "v_cache")):
        small, start = tensors[name], pool._address + half * page_bytes
        for page, place in enumerate(moved.tolist()):
            enqueue([copy_bytes(start + 2 * place * page_bytes, small._address + page * page_bytes, page_bytes, 0)])
        layout = Layout(small._layout.dtype, (pages, *small.shape[1:]), (2 * page_bytes, *small._layout.strides[1:]))
        large[name] = DeviceArray(context_for(), layout, 0, start)
    step.call(tensors | large)
    step.check(tensors)


def test_packed_qkv_and_a_slice_of_a_wider_page_table():
    step = Step([5, 64, 300], rope="neox", kv="fp8")
    step.scales["v_scale"] = 2.0**-8  # so that some values saturate
    packed = (12 * 128, 128, 1)
    tensors = step.tensors() | {
        name: to_device(getattr(step, name), "bf16", packed) for name in ("q", "k_new", "v_new")
    }
    step.call(tensors, page_table=to_device(step.table, "i32", (50, 1)))
    step.check(tensors)


def out_of_range(step):
    """Spoil a step of `SPOILT_LENGTHS` in every way, and return its tensors. The last two requests stay whole."""
    step.k, step.v = np.nan_to_num(step.k, nan=3), np.nan_to_num(step.v, nan=3)  # other requests' tokens
    tensors, given = step.tensors(), [-5, -(1 << 31), step.capacity + 1, (1 << 31) - 1, *step.lengths[4:]]
    step.lengths[:4] = [0] * 4
    if step.page_size:
        step.table[4], step.table[5], step.table[6, 0], step.table[7, -1] = -1, len(step.k), 1 << 30, -(1 << 31)
        tensors["page_table"] = to_device(step.table, "i32")
    if step.beams > 1:
        step.sources[8, :3], step.sources[9, step.lengths[9] - 1] = (-1, step.beams, 1 << 30), 0
        tensors["beam_sources"] = to_device(step.sources, "i32")
    return tensors | {"lengths": to_device(given, "i32")}


SPOILT_LENGTHS = [70, 70, 70, 70, 1, 150, 150, 150, 90, 90, 0, 150]
SPOILT_OPTIONS = {
    "plain": {"lse": True},
    "fp8 in hnd": {"kv": "fp8", "layout": "hnd"},
    "contiguous": {"page_size": None},
    "window and drafts": {"window": 100, "q_tokens": 3},
}
SPOILT_APPENDS = {
    "rope": {"rope": "neox"},
    "rope, contiguous": {"rope": "gptj", "page_size": None},
    "rope and beams": {"rope": "neox", "beams": 2, "kv": "i8"},
    "beams": {"beams": 2},
}


@pytest.mark.parametrize(
    ("variant", "option"),
    [(variant, option) for variant in ATTENTION.variants for option in SPOILT_OPTIONS]
    + [("cp_async", option) for option in SPOILT_APPENDS],
)
def test_a_length_out_of_range_is_0_and_a_page_out_of_range_is_zeros_that_are_never_written(variant, option, use):
    step = Step([*SPOILT_LENGTHS], **rows_for(variant) | (SPOILT_OPTIONS | SPOILT_APPENDS)[option])
    use(step, variant)
    tensors = out_of_range(step)
    step.call(tensors)
    step.check(tensors)
    padding = 6 if step.page_size else 4
    assert not to_host(tensors["out"])[: padding * step.q_tokens].any()


@pytest.mark.parametrize("option", ["plain", "rope and beams"])
def test_the_cuda_reference_agrees_on_what_is_out_of_range(option):
    step = Step([*SPOILT_LENGTHS], **(SPOILT_OPTIONS | SPOILT_APPENDS)[option])
    check_cuda_reference(step, out_of_range(step))


@pytest.mark.parametrize("seed", range(100, 110))
def test_the_cuda_reference_matches_numpy_and_passes_the_kernel_between_guard_bands(seed):
    step = random_step(random.Random(seed), seed)
    check_cuda_reference(step, step.tensors())
    case = case_of(step)
    gpu_worker, plan = GpuWorker(), make_plan(case, next(legal_configs(step)))
    gpu_worker.load(case)
    with CompilerPool(1) as pool:
        assert gpu_worker.check(CompiledConfig(plan, pool.cubins(plan))) is None


def test_the_tuner_rejects_a_kernel_that_drops_one_page_of_512():
    folder = copy_kernel(KERNELS / "attention_decode")
    edit(
        folder / "decode.cuh",
        "first_token < work.visible.end)",
        "first_token < work.visible.end && first_token / 64 != 99)",
    )
    manifest, problem = load_manifest(folder), {"batch": 1, "length": 32768, "heads": 32, "kv_heads": 8}
    chosen = entry(manifest, problem, "cp_async", STAGES=2)
    case = Case.nominal(manifest, chosen.problem, context_for().card.gpu)
    gpu_worker, plan = GpuWorker(), make_plan(case, chosen.candidate)
    gpu_worker.load(case)
    with CompilerPool(1) as pool:
        assert gpu_worker.check(CompiledConfig(plan, pool.cubins(plan))).cause == "wrong_value"


def test_every_byte_is_widened_exactly():
    manifest, gpu_worker = load_manifest(TESTS / "kernels" / "widen"), GpuWorker()
    case = Case.nominal(manifest, {"words": 256}, context_for().card.gpu)
    plan = make_plan(case, entry(manifest, case.problem).candidate)
    gpu_worker.load(case)
    with CompilerPool(1) as pool:
        assert gpu_worker.check(CompiledConfig(plan, pool.cubins(plan))) is None


CPP_CALLER = """
#define KERNELCTL_IMPLEMENTATION
#include "kernelctl.h"

extern "C" const char* attend(const long* sizes, void** tensors, void* workspace) {
    kernelctl::attention_decode_args args;
    args.batch = sizes[0], args.length = sizes[1], args.heads = sizes[2], args.kv_heads = sizes[3];
    args.q = tensors[0], args.k_cache = tensors[1], args.v_cache = tensors[2], args.out = tensors[5];
    args.lengths = static_cast<int*>(tensors[3]), args.page_table = static_cast<int*>(tensors[4]);
    args.q_scale = 0.875, args.k_scale = 0.75, args.v_scale = 1.25;
    return kernelctl::attention_decode(args, nullptr, {workspace, 1 << 24}).message;
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("group", [12, 19])
def test_a_bundle_runs_it_from_python_and_from_cpp(group, current_context, monkeypatch):
    Path("tables").mkdir()
    Path("caller.cpp").write_text(CPP_CALLER)
    build = ["build", "attention_decode", "--tables", "tables", "--target", context_for().card.gpu.target]
    subprocess.run([sys.executable, "-m", "kernelctl", *build, "--out", "bundle"], check=True)
    includes = ["-Ibundle", f"-I{include_folders()[0]}"]
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", *includes, "caller.cpp", "-o", "caller.so"], check=True)
    step = Step(LENGTHS, group=group)
    monkeypatch.setenv("KERNELCTL_BUNDLE", "bundle")
    step.run_and_check()

    attend, tensors, workspace = load_library("caller.so").attend, step.tensors(), to_device(np.ones(1 << 22))
    attend.restype = ctypes.c_char_p
    sizes = np.array([step.problem[name] for name in ("batch", "length", "heads", "kv_heads")])
    addresses = np.array([tensors[n]._address for n in ("q", "k_cache", "v_cache", "lengths", "page_table", "out")])
    assert attend(sizes.ctypes, addresses.ctypes, ctypes.c_void_p(workspace._address)) == b"ok"
    step.check(tensors)
