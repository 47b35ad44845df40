"""These tests cover decode attention with no GPU: what it compiles to, what it refuses, and how sharp its check is."""

import ctypes
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import H100, entry, rounded, to_device, write_table
from support.attention import ATTENTION, Step, random_step, with_random_cache
from support.disassembly import build, disassemble

from kernelctl.errors import InputError
from kernelctl.runtime.kernel_store import JitStore
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.folders import find_tables
from kernelctl.spec.target import find_target


def first_choice(problem, gpu):
    """Return the full problem, and the config that runs it when there is no table."""
    case = Case.nominal(ATTENTION, entry(ATTENTION, problem).problem, gpu)
    case.check_contract()
    return case.problem, next(JitStore(ATTENTION, []).lookup.selections(case, gpu, None)).candidate


TARGETS = ["sm80", "sm89", "sm90", "sm100", "sm120"]
BUILDS = [(target, {"kv": "bf16" if target in ("sm89", "sm90") else "fp8"}) for target in TARGETS] + [
    ("sm90", {"kv": "fp8", "group": 7, "q_tokens": 2, "tree": True, "sinks": True, "lse": True, "soft_cap": 30.0}),
    ("sm90", {"kv": "i8", "head_size": 256, "beams": 2, "rope": "neox", "window": 9}),
    ("sm80", {"kv": "fp8", "dtype": "f16", "head_size": 64, "group": 32, "rope": "gptj", "page_size": None}),
    ("sm90", {"head_size": 96, "csr": True, "ragged": True, "q_tokens": 2, "per_head": "qkv"}),
    ("sm90", {"kv": "fp8", "head_size": 80, "page_size": 1, "csr": True}),
]


@pytest.mark.parametrize(("target", "options"), BUILDS)
def test_defaults_use_tensor_cores_and_do_not_spill(target, options):
    problem, candidate = first_choice(Step([9, 9], **options).problem, find_target(target).card)
    cubin = build(ATTENTION, candidate, problem, target)
    assert (cubin.resources.spill_bytes, cubin.resources.notes) == (0, ())
    sass = disassemble(cubin)
    assert "HMMA" in sass
    assert (
        "UTMALDG" if target == "sm90" and "rope" not in options and not problem["token_pages"] else "LDGSTS"
    ) in sass
    assert ".CONSTANT" not in sass  # such a load may move above the wait for the previous kernel
    assert target != "sm100" or all(name in sass for name in ("FMUL2", "FADD2", "FFMA2"))


@pytest.mark.parametrize(
    "options",
    [
        {"group": 8, "q_tokens": 16},
        {"kv": "fp8", "group": 7, "q_tokens": 4, "tree": True, "sinks": True, "lse": True, "soft_cap": 30.0},
    ],
)
def test_wgmma_is_not_serialised_and_does_not_spill(options):
    problem, candidate = first_choice(Step([2000] * 16, **options).problem, H100)
    cubin = build(ATTENTION, candidate, problem, "sm90")
    assert (cubin.resources.spill_bytes, cubin.resources.notes) == (0, ())
    sass = disassemble(cubin)
    assert all(name in sass for name in ("HGMMA", "UTMALDG", "USETMAXREG"))
    assert ".CONSTANT" not in sass


@pytest.mark.parametrize(
    ("options", "variant"),
    [
        ({"group": 16}, "tma"),
        ({"group": 17}, "wgmma"),
        ({"group": 32, "q_tokens": 9, "page_size": 16}, "wgmma"),
        ({"group": 8, "head_size": 256}, "tma"),
        ({"group": 9, "head_size": 256}, "wgmma"),
        ({"group": 32, "rope": "neox"}, "cp_async"),
        ({"group": 32, "page_size": 1}, "cp_async"),
        ({"group": 9, "head_size": 144, "page_size": 48, "csr": True}, "wgmma"),
    ],
)
def test_with_no_table_many_rows_go_to_wgmma(options, variant):
    assert first_choice(Step([2000] * 16, **options).problem, H100)[1].variant.name == variant


@pytest.mark.parametrize("target", ATTENTION.variants["cp_async"].targets)
def test_every_supported_combination_has_a_config(target):
    rng, gpu = random.Random(target), find_target(target).card
    for seed in range(6):
        step = random_step(rng, seed)
        first_choice((with_random_cache(rng, step) if seed % 2 else step).problem, gpu)
    first_choice({"batch": 70_000, "length": 100, "heads": 32, "kv_heads": 1, "head_size": 256, "page_size": 16}, gpu)


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"rope": "neox", "q_tokens": 2}, {}, "RoPE with cache append cannot be combined with speculative decoding"),
        ({"beams": 2, "q_tokens": 2}, {}, "beam search cannot be combined with speculative decoding"),
        ({"window": 8, "q_tokens": 2, "tree": True}, {}, "a sliding window cannot be combined with a tree mask"),
        ({"kv": "f16"}, {}, "a 16-bit cache must have the type of the queries"),
        ({"kv": "e5m2"}, {}, "k_cache must be .*, not e5m2"),
        ({"group": 33}, {}, "each KV head must have 1 to 32 query heads"),
        ({"head_size": 72}, {}, "head_size.*72"),
        ({"page_size": 24}, {}, "a page must have one token or a multiple of 16"),
        ({"csr": True, "beams": 2}, {}, "beam search cannot be combined with a CSR page table"),
        ({"csr": True}, {"page_indices": None}, "a CSR page table needs page_indptr, page_indices and last_page"),
        ({"csr": True}, {"lengths": ((2,), "i32")}, "lengths is used only when not csr"),
        ({"csr": True}, {"page_indptr": ((2,), "i32")}, "page_indptr must have shape"),
        ({}, {"lengths": None}, "lengths is missing"),
        ({"ragged": True, "q_tokens": 3}, {"q_tokens": None}, "query_starts needs q_tokens"),
        ({"ragged": True, "rope": "neox"}, {}, "RoPE with cache append cannot be combined with speculative"),
        ({}, {"k_scale": ((8,), "f32")}, "a tensor of scales must have one element, or one for each KV head"),
        ({}, {"k_scale": ((2, 2), "f32")}, "k_scales must have shape"),
        ({}, {"v_scale": ((2,), "bf16")}, "v_scales must be f32, not bf16"),
        ({}, {"v_cache": ((4, 64, 2, 128), "bf16", (16384, 128, 8192, 1))}, "K and V must have the same strides"),
        (
            {},
            dict.fromkeys(["k_cache", "v_cache"], ((4, 64, 2, 128), "bf16", (32768, 512, 132, 1))),
            "pages, tokens and heads must start on 16-byte boundaries",
        ),
        ({}, {"page_table": None}, "a contiguous cache must have one entry for each request"),
        ({}, {"layout": "nhwc"}, "layout.*nhwc"),
        ({}, {"window": 0}, "a sliding window must have 1 to"),
        ({}, {"soft_cap": 0}, "soft_cap must be positive"),
        ({}, {"beams": 2}, "beam search needs whole groups of beams"),
        ({}, {"q_tokens": 2}, "q must have shape"),
        ({}, {"rope": "neox"}, "k_new is missing"),
        ({"rope": "neox"}, {"rope": None}, "k_new is used only when"),
        ({"rope": "neox"}, {"rope_table": ((100, 128), "f32")}, "rope_table must cover every position"),
        ({}, {"k_cache": ((4, 64, 128), "bf16")}, "k_cache must be a GPU tensor with 4 axes"),
        ({}, {"v_cache": ((4, 64, 2, 128), "bf16", (32768, 256, 128, 1))}, "K and V must have the same strides"),
        ({}, {"lengths": ((2,), "i64")}, "lengths must be i32, not i64"),
    ],
)
def test_what_is_not_supported_is_refused_by_name_before_any_launch(options, changes, message, fake, monkeypatch):
    monkeypatch.setattr("kernelctl.runtime.prepared_call.PreparedCall.launch", lambda *_: pytest.fail("launched"))
    step = Step([70, 70], **options)
    changes = {name: to_device(np.zeros(v[0]), *v[1:]) if isinstance(v, tuple) else v for name, v in changes.items()}
    with pytest.raises(InputError, match=message):
        step.call(step.tensors(), **changes)


@pytest.mark.parametrize(("dtype", "kv"), [("bf16", "bf16"), ("bf16", "fp8"), ("f16", "i8")])
def test_the_bound_passes_rounding_and_fails_a_dropped_page_or_a_2_percent_error(dtype, kv):
    """The request has the suite's greatest length and spread of logits, and the smallest page."""
    step = Step([32768], kv_heads=1, head_size=64, dtype=dtype, kv=kv, page_size=16)
    step.q *= 0.8
    expected = step.expected()
    want, scale = expected["out"], expected["scale"]
    assert not step.misses("out", rounded(want, dtype), want, scale).size
    dropped = [step.expected(without=np.arange(16) + 16 * page)["out"] for page in (0, 1, 700, 1024, 2047)]
    for wrong in (*dropped, want * 1.02):
        assert step.misses("out", rounded(wrong, dtype), want, scale).size


def test_the_bound_passes_rounding_to_subnormal_f16():
    step = Step([100], dtype="f16", kv="f16")
    step.scales["v_scale"] = 1e-5
    expected = step.expected()
    want, scale = expected["out"], expected["scale"]
    assert not step.misses("out", rounded(want, "f16"), want, scale).size
    assert step.misses("out", rounded(want + 2.0**-24, "f16"), want, scale).size


@pytest.mark.parametrize(
    ("form", "source"),
    [
        ({"side_by_side": 1, "page_size": 48}, "exact"),
        ({"side_by_side": 1, "layout": "hnd", "with_k_scales": 1, "with_v_scales": 1}, "borrowed"),
        ({"csr": 1, "page_size": 16}, "borrowed"),
        ({"dtype": "f16", "kv": "f16"}, "borrowed"),
    ],
)
def test_other_forms_of_cache_run_the_config_that_was_tuned_for_the_default(form, source):
    sizes = {"batch": 8, "length": 999, "heads": 8, "kv_heads": 2}
    tuned = entry(ATTENTION, sizes, "tma", H100, WARPS=4, STAGES=3)
    write_table(ATTENTION, [tuned])
    lookup = JitStore(ATTENTION, find_tables(ATTENTION, [Path("tables")])).lookup
    case = Case.nominal(ATTENTION, entry(ATTENTION, sizes | form).problem, H100)
    chosen = next(lookup.selections(case, H100, None))
    assert (chosen.source, chosen.candidate) == (source, tuned.candidate)


@pytest.mark.parametrize(("length", "source"), [(1, "default"), (32768, None), (1 << 20, None)])
def test_one_request_of_few_heads_fills_the_gpu_if_it_is_said_to_be_long_or_gets_the_default(length, source):
    problem = {"batch": 1, "length": length, "max_pages": 512, "heads": 8, "kv_heads": 1}
    case = Case.nominal(ATTENTION, entry(ATTENTION, problem).problem, H100)
    selections = JitStore(ATTENTION, []).lookup.selections(case, H100, None)
    chosen = next(each for each in selections if source in (None, each.source))
    assert chosen.plan.steps[0].grid[1] >= H100.sms


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_split_ranges_cover_every_step_once_and_agree_on_who_has_a_request():
    """This test compiles split_range.cuh itself for the host."""
    Path("common.cuh").write_text(
        "#include <algorithm>\n#define KC_DEVICE\nusing std::min;\nnamespace kc { using u32 = unsigned; }"
    )
    Path("host.cpp").write_text(
        """#include "split_range.cuh"
        extern "C" void ask(int total, int split, int splits, int start, int steps, unsigned* to) {
            const SplitRange range(total, split, splits);
            const SplitRequest request = range.split_request(0, start, steps);
            to[0] = range.begin, to[1] = range.end, to[2] = range.holds(start, steps);
            to[3] = request.first_split, to[4] = request.splits;
        }"""
    )
    subprocess.run(["g++", "-shared", "-fPIC", "-I.", f"-I{ATTENTION.folder}", "host.cpp", "-o", "host.so"], check=True)
    library, answer, rng = ctypes.CDLL(str(Path("host.so").resolve())), (ctypes.c_uint * 5)(), random.Random(0)

    def ask(*numbers):
        library.ask(*numbers, answer)
        return list(answer)

    for _ in range(200):
        splits = rng.choice([1, 2, 7, 16, 33])
        requests = [rng.choice([1, rng.randint(1, 40), rng.randint(1, 1 << 26)]) for _ in range(rng.randint(1, 12))]
        total, start = sum(requests), 0
        begins, ends = zip(*(ask(total, split, splits, 0, 1)[:2] for split in range(splits)), strict=True)
        assert (0, *ends) == (*begins, total)
        assert max(np.subtract(ends, begins)) == -(-total // splits)
        for steps in requests:
            having = [s for s in range(splits) if max(begins[s], start) < min(ends[s], start + steps)]
            for split in having:
                assert ask(total, split, splits, start, steps)[2:] == [len(having) == 1, having[0], len(having)]
            start += steps
