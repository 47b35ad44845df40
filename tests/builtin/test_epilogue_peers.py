"""These tests cover the check of a peer that rounds its sums before it applies the epilogue."""

from pathlib import Path

import pytest
from support import H100, entry
from support.disassembly import build
from support.gpu_checks import case_here, gpu_worker

from kernelctl.measure.results import Fault
from kernelctl.measure.worker.timer import FINAL
from kernelctl.spec.manifest.model import Candidate, Hook
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text
from kernelctl.spec.problem import Case

GEMM = load_manifest("gemm")
PROBLEM = {"m": 4096, "n": 4096, "k": 1024}
PEER = """
import torch
from torch.nn.functional import gelu, silu
from kernelctl.kernels.torch_peers import on_stream

def peer(a, b, gate, residual, d, stream):
    def run(a, b, gate, residual):
        acc = (a @ b.mT).float()
        return ({}).to(a.dtype)
    return on_stream(stream, run, a, b, gate, residual)
"""


def test_only_the_peer_that_rounds_has_a_reference_of_its_own():
    manifest = for_text(GEMM, "silu_mul_add")
    problem = entry(manifest, PROBLEM).problem
    ours, theirs = (
        build(manifest, Candidate(each, {}), problem, "sm90") for each in (manifest.reference, manifest.peer_reference)
    )
    assert ours.hash != theirs.hash
    assert for_text(GEMM, "bias_gelu").peer_reference is None
    assert not for_text(load_manifest("gemm_quant"), "silu_mul_add").peers


def test_the_planted_peer_takes_the_kernels_tensors(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("kernelctl.kernels.torch_peers.on_stream", lambda _, run, *tensors: run(*tensors))
    case = Case.nominal(for_text(GEMM, "silu_mul_add"), entry(GEMM, {"m": 2, "n": 3, "k": 4}).problem, H100)
    exec(PEER.format("acc * gate + residual"), module := {})
    result = module["peer"](**{name: torch.ones(layout.shape) for name, layout in case.layouts.items()}, stream=0)
    assert torch.equal(result, torch.full(case.layouts["d"].shape, 5.0))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_a_peer_may_round_its_sums_and_do_nothing_else_wrong(dtype):
    pytest.importorskip("torch")
    expressions = {
        "right": "silu(acc) * gate + residual",
        "gelu": "gelu(acc) * gate + residual",
        "scaled": "silu(acc * 1.01) * gate + residual",
        "no_residual": "silu(acc) * gate",
        "four_bit_sums": "silu((acc / 8).to(torch.float8_e4m3fn).float() * 8) * gate + residual",
    }
    gpu_worker().load(case_here(for_text(GEMM, "silu_mul_add"), PROBLEM | {"dtype": dtype}, "mma"))
    causes = {}
    for name, expression in expressions.items():
        Path(f"{name}.py").write_text(PEER.format(expression))
        result = gpu_worker().enter(Hook(Path(f"{name}.py").absolute(), "peer"), FINAL)
        causes[name] = result.cause if isinstance(result, Fault) else None
    assert causes == dict.fromkeys(expressions, "wrong_value") | {"right": None}
