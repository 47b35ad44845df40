"""These tests run decode attention on a GPU, on the caches, page tables and scales that inference engines have."""

import ctypes
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import to_device, to_host
from support.attention import ATTENTION, Step, random_step, with_random_cache
from support.attention_on_gpu import LENGTHS, check_cuda_reference, legal_configs, on_stream, rows_for, use_config
from support.cpp import load_library
from support.gpu_checks import verdict_on

from kernelctl.compiler.backends.nvrtc import include_folders
from kernelctl.device import memory
from kernelctl.device.context import context_for
from kernelctl.device.streams import Graph, new_stream, synchronize

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*using a config tuned for")]
each_variant = pytest.mark.parametrize("variant", ATTENTION.variants)


@pytest.fixture(autouse=True)
def use(monkeypatch):
    with context_for().entered():
        yield use_config(monkeypatch)


@each_variant
def test_keys_and_values_side_by_side_in_any_order_and_pages_of_any_multiple_of_16(variant, use):
    use(Step(LENGTHS, **rows_for(variant)), variant, TILE=16)
    for order, page_size in [("pth", 64), ("pht", 48), ("hpt", 16), ("tph", 80), ("pth", 528)]:
        step = Step(LENGTHS, order=order, page_size=page_size, **rows_for(variant))
        step.run_and_check(typical_length=1536)


FORMS = {
    "csr": {"csr": True, "page_size": 48, "window": 100},
    "scales": {"kv": "fp8", "per_tensor": "k", "per_head": "qv", "order": "pht", "layout": "hnd", "sinks": True},
    "ragged": {"ragged": True, "q_tokens": 9, "window": 100, "lse": True, "sinks": True},
    "ragged trees": {"ragged": True, "q_tokens": 35, "tree": True, "group": 1, "csr": True},
    "head of 16 in i8": {"head_size": 16, "kv": "i8", "order": "pth"},
    "head of 80 in fp8": {"head_size": 80, "kv": "fp8", "order": "pth"},
    "head of 96": {"head_size": 96, "order": "pht"},
    "head of 144 in fp8": {"head_size": 144, "kv": "fp8"},
    "head of 192": {"head_size": 192},
    "head of 240": {"head_size": 240},
}


@each_variant
@pytest.mark.parametrize("form", FORMS)
def test_each_form(form, variant, use):
    step = Step(LENGTHS, **rows_for(variant) | FORMS[form])
    use(step, variant)
    step.run_and_check()


TOKEN_PAGES = {
    "sglang": ({}, {}),
    "csr in fp8": ({"csr": True, "kv": "fp8", "window": 700}, {"TILE": 32, "HEADS": 2, "STAGES": 3}),
    "one stage": ({"head_size": 64}, {"STAGES": 1}),
    "appended": ({"csr": True, "rope": "neox", "head_size": 96, "kv": "i8", "per_head": "kv", "order": "pth"}, {}),
}


@pytest.mark.parametrize("form", TOKEN_PAGES)
def test_pages_of_one_token(form, use):
    """The cap of two SMs gives a warp more steps than its lanes look up at once."""
    options, config = TOKEN_PAGES[form]
    step = Step([*LENGTHS, 5000], page_size=1, **options)
    use(step, "cp_async", **config)
    step.run_and_check()
    step.run_and_check(sms=2)


SPOILT_CSR = {"tma": {}, "wgmma": {}, "cp_async": {"rope": "neox"}}


@pytest.mark.parametrize(("variant", "page_size"), [*((variant, 48) for variant in SPOILT_CSR), ("cp_async", 1)])
def test_a_csr_table_out_of_range_gives_empty_requests_and_pages_of_zeros(variant, page_size, use):
    step = Step([100] * 14, csr=True, page_size=page_size, lse=True, **rows_for(variant) | SPOILT_CSR[variant])
    use(step, variant)
    step.k, step.v = np.nan_to_num(step.k, nan=3), np.nan_to_num(step.v, nan=3)  # other requests' tokens
    tensors = step.tensors()
    step.table[10], step.table[11, 0], step.table[12, 99 // page_size] = -1, 1 << 30, len(step.k)
    arrays = step.page_arrays(step.table)
    arrays["page_indptr"][[1, 3, 5]] = -1, len(arrays["page_indices"]) + 1, -(1 << 31)  # each spoils two requests
    arrays["last_page_lengths"][6:10] = 0, -1, page_size + 1, (1 << 31) - 1
    step.lengths[:10] = [0] * 10
    tensors |= {name: to_device(values, "i32") for name, values in arrays.items()}
    if variant == "tma":
        check_cuda_reference(step, tensors)
    step.call(tensors)
    step.check(tensors)
    assert not to_host(tensors["out"])[:11].any()


@each_variant
def test_query_starts_out_of_range_give_zeros_and_spoil_no_other_request(variant, use):
    step = Step([150] * 40, **rows_for(variant) | FORMS["ragged"])
    use(step, variant)
    step.k, step.v = np.nan_to_num(step.k, nan=3), np.nan_to_num(step.v, nan=3)
    step.starts = np.minimum(np.arange(41) * 3 + 2, len(step.q))
    step.starts[[3, 6, 9, 12]] = -1, len(step.q) + 1, (1 << 31) - 1, -(1 << 31)
    step.starts[20:23] = step.starts[19]  # the next request then has too many
    step.starts[-2:] = 0  # as padding may be
    tensors = step.tensors()
    step.call(tensors, sms=8)
    step.check(tensors)
    if variant == "tma":
        check_cuda_reference(step, tensors)


def test_a_captured_graph_follows_the_scales_the_query_starts_and_the_csr_table():
    step, stream = Step([300] * 5, kv="fp8", csr=True, ragged=True, q_tokens=2, per_head="kv"), new_stream()
    tensors = step.tensors()
    views = on_stream(tensors, stream)
    graph = Graph(stream, lambda: step.call(views, stream=stream))
    step.lengths, step.starts = [7, 300, 0, 64, 129], np.array([0, 1, 3, 3, 4, 6])
    step.device_scales = {name: scale * 0.5 for name, scale in step.device_scales.items()}
    for name, values in (step.page_arrays(step.table) | {"query_starts": step.starts} | step.device_scales).items():
        memory.upload(tensors[name]._address, values if name in step.device_scales else values.astype("i4"))
    synchronize(0)
    graph.launch(stream)
    synchronize(stream)
    step.check(tensors)


CPP_CALLER = """
#define KERNELCTL_IMPLEMENTATION
#include "kernelctl.h"

extern "C" const char* attend(const long* sizes, void** tensors, void* workspace) {
    kernelctl::attention_decode_args args;
    args.batch = sizes[0], args.length = 100, args.heads = 8, args.kv_heads = 2, args.head_size = 96;
    args.q = tensors[0], args.k_cache = tensors[1], args.v_cache = tensors[2], args.out = tensors[3];
    args.pages = sizes[1], args.page_size = 1, args.token_pages = 1;
    args.k_cache_stride0 = args.v_cache_stride0 = 2 * 192, args.k_cache_stride2 = args.v_cache_stride2 = 192;
    args.csr = 1, args.table_entries = sizes[2], args.page_indptr = static_cast<int*>(tensors[4]);
    args.page_indices = static_cast<int*>(tensors[5]), args.last_page_lengths = static_cast<int*>(tensors[6]);
    args.draft = decltype(args.draft)::causal, args.q_tokens = 2;
    args.ragged_q = 1, args.queries = sizes[3], args.query_starts = static_cast<int*>(tensors[7]);
    args.with_k_scales = 1, args.scale_heads = 1, args.k_scales = static_cast<float*>(tensors[8]);
    args.q_scale = 0.875, args.v_scale = 1.25;
    return kernelctl::attention_decode(args, nullptr, {workspace, 1 << 24}).message;
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_bundle_runs_every_form_at_once_from_python_and_from_cpp(monkeypatch):
    step = Step(LENGTHS, head_size=96, page_size=1, order="pth", csr=True, ragged=True, q_tokens=2, per_tensor="k")
    Path("tables").mkdir()
    Path("caller.cpp").write_text(CPP_CALLER)
    Path("step.yaml").write_text(str([{"kernel": "attention_decode", **step.problem}]))
    build = ["build", "--workload", "step.yaml", "--tables", "tables", "--target", context_for().card.gpu.target]
    subprocess.run([sys.executable, "-m", "kernelctl", *build, "--out", "bundle"], check=True)
    includes = ["-Ibundle", f"-I{include_folders()[0]}"]
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", *includes, "caller.cpp", "-o", "caller.so"], check=True)
    monkeypatch.setenv("KERNELCTL_BUNDLE", "bundle")
    step.run_and_check()

    attend, tensors, workspace = load_library("caller.so").attend, step.tensors(), to_device(np.ones(1 << 22))
    attend.restype = ctypes.c_char_p
    sizes = np.array([len(LENGTHS), len(step.k), tensors["page_indices"].shape[0], len(step.q)])
    names = ["q", "k_cache", "v_cache", "out", "page_indptr", "page_indices", "last_page_lengths", "query_starts"]
    addresses = np.array([tensors[name]._address for name in (*names, "k_scale")])
    assert attend(sizes.ctypes, addresses.ctypes, ctypes.c_void_p(workspace._address)) == b"ok"
    step.check(tensors)


TUNED = {
    "side by side": ("tma", {"side_by_side": 1, "layout": "hnd", "page_size": 48, "head_size": 96}),
    "appended": ("cp_async", {"side_by_side": 1, "rope": "neox", "token_pages": 1, "csr": 1, "with_k_scales": 1}),
    "ragged": ("tma", {"ragged_q": 1, "draft": "tree", "q_tokens": 2, "queries": 7, "with_v_scales": 1}),
}


@pytest.mark.parametrize("form", TUNED)
def test_the_tuner_checks_them_between_guard_bands(form):
    variant, values = TUNED[form]
    sizes = {"batch": 5, "length": 301, "heads": 6, "kv_heads": 2, "uneven": 1}
    assert verdict_on(ATTENTION, sizes | values, variant) is None


@pytest.mark.parametrize("seed", range(200, 224))
def test_random_forms_with_random_options_and_configs(seed, use):
    rng = random.Random(seed)
    step = with_random_cache(rng, random_step(rng, seed))
    candidate = rng.choice(list(legal_configs(step)))
    use(step, candidate.variant.name, **candidate.config)
    step.run_and_check()
    step.run_and_check(sms=rng.choice([8, 13, 30]))
    if seed % 3 == 0:
        check_cuda_reference(step, step.tensors())
