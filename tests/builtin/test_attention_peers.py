"""These tests cover decode attention's peers, and the check that they must pass."""

from pathlib import Path

import pytest
from support import H100, entry
from support.attention import ATTENTION
from support.gpu_checks import case_here, gpu_worker

from kernelctl.compiler.request import RequestBuilder
from kernelctl.errors import InputError
from kernelctl.kernels.attention_decode.peers import dense_table, page_lists
from kernelctl.measure.results import Fault, Timing
from kernelctl.measure.worker.reference import trial_scalars
from kernelctl.measure.worker.timer import FINAL
from kernelctl.runtime.entry_check import launchable
from kernelctl.spec.abi import leaves
from kernelctl.spec.manifest.hooks import call_hook, constants
from kernelctl.spec.manifest.model import Candidate, Hook
from kernelctl.spec.plan import make_plan
from kernelctl.spec.problem import Case

PROBLEM = {"batch": 3, "length": 1001, "heads": 28, "kv_heads": 4, "max_pages": 64}
FORGETFUL = """
from kernelctl.kernels.attention_decode.peers import Xqa
from functools import wraps

@wraps(Xqa, updated=())
def peer(**values):
    return Xqa(**values | {{"{}": 1.0}})
"""


def nominal(**values):
    return Case.nominal(ATTENTION, entry(ATTENTION, PROBLEM | values).problem, H100)


@pytest.mark.parametrize(("kv", "slack"), [("bf16", 8), ("fp8", 256)])
def test_the_peers_reference_differs_only_in_its_scales(kv, slack):
    case = nominal(kv=kv)
    plan = make_plan(case, Candidate(ATTENTION.peer_reference, {}))
    assert not isinstance(launchable(plan, RequestBuilder().build, H100), str)
    first, second = ([arg for _, arg in leaves(step.args)] for step in plan.steps)
    (v_scale, wider), (out, _) = [pair for pair in zip(first, second, strict=True) if pair[0] != pair[1]]
    assert (v_scale.value, wider.value, out.buffer) == ("v_scale", slack * trial_scalars(case)["v_scale"], "out")


@pytest.mark.parametrize(
    "option", [{"kv": "i8"}, {"paged": 0, "max_pages": 1}, {"windowed": 1}, {"with_lse": 1}, {"draft": "causal"}]
)
@pytest.mark.parametrize("peer", ATTENTION.peers)
def test_what_the_peers_are_not_compared_on_is_refused(option, peer):
    case = nominal(**option)
    values = {**dict.fromkeys(ATTENTION.tensors), **case.problem, **trial_scalars(case), "stream": 0}
    with pytest.raises(InputError, match="NotImplementedError: it is compared only"):
        call_hook(ATTENTION.peers[peer], constants(values))


def test_a_csr_table_becomes_the_dense_one_that_it_was_made_from():
    torch = pytest.importorskip("torch")
    table, lengths = torch.tensor([[7, 1, 0], [0, 0, 0], [4, 2, 5], [3, 0, 0]]), torch.tensor([17, 0, 48, 1])
    lists = page_lists(table, lengths, 16)
    again, same_lengths = dense_table(*lists, page_size=16)
    assert torch.equal(same_lengths, lengths)
    assert torch.equal(page_lists(again, lengths, 16)[1], torch.tensor([7, 1, 4, 2, 5, 3]))


@pytest.mark.gpu
@pytest.mark.parametrize(("kv", "layout"), [("bf16", "nhd"), ("fp8", "nhd"), ("bf16", "hnd")])
def test_xqa_passes_its_check_and_would_not_without_a_scale(kv, layout):
    pytest.importorskip("flashinfer")
    gpu_worker().load(case_here(ATTENTION, PROBLEM | {"kv": kv, "layout": layout}, "tma"))
    number = gpu_worker().enter(ATTENTION.peers["xqa"], FINAL)
    assert not isinstance(number, Fault), number
    assert isinstance(gpu_worker().take_turn(number, FINAL), Timing)
    assert gpu_worker().recheck(number) is None
    for scale in ("k_scale", "v_scale"):
        Path(f"{scale}.py").write_text(FORGETFUL.format(scale))
        assert gpu_worker().enter(Hook(Path(f"{scale}.py").absolute(), "peer"), FINAL).cause == "wrong_value"
