"""The check of a peer that rounds its sums before it applies the epilogue."""

from pathlib import Path

import pytest
from disassembly import build
from gpu_checks import case_here, session
from support import entry

from kernelctl.measure.results import Fault
from kernelctl.spec.manifest import Candidate, Hook
from kernelctl.spec.manifest_reader import load_manifest
from kernelctl.spec.specialize import for_text

GEMM = load_manifest("gemm")
PROBLEM = {"m": 4096, "n": 4096, "k": 1024}
PEER = """
import torch
from torch.nn.functional import gelu, silu
from kernelctl.kernels.epilogue.peers import _on_stream

def peer(a, b, gate, residual, d, stream):
    def run(a, b, gate, residual):
        acc = torch.mm(a, b.t()).float()
        return ({}).to(a.dtype)
    return _on_stream(stream, run, a, b, gate, residual)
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
    session().load(case_here(for_text(GEMM, "silu_mul_add"), PROBLEM | {"dtype": dtype}, "mma"))
    causes = {}
    for name, expression in expressions.items():
        Path(f"{name}.py").write_text(PEER.format(expression))
        result = session().enter(Hook(Path(f"{name}.py").absolute(), "peer"))
        causes[name] = result.cause if isinstance(result, Fault) else None
    assert causes == dict.fromkeys(expressions, "wrong_value") | {"right": None}
