"""These tests cover the built-in kernels' peers: the data that they are given and, on a GPU, their outputs."""

import pytest
from support import TRANSPOSE, sizes
from support.cli import Cli

from kernelctl.kernels.attention_decode.peers import page_lists
from kernelctl.kernels.gemm_quant.peers import eight_to_a_word
from kernelctl.measure.worker.gpu_worker import GpuWorker
from kernelctl.spec.manifest.hooks import asked_for
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case

ATTENTION = {"batch": 3, "length": 1001, "heads": 16, "kv_heads": 4, "max_pages": 64}


@pytest.mark.parametrize(
    ("kernel", "switched"),
    [
        ("gemm", set()),
        ("gemm_fp8", {"deepgemm", "humming"}),
        ("gemm_grouped", {"deepgemm"}),
        ("gemm_quant", {"humming"}),
        ("attention_decode", {"xqa", "flashinfer"}),
    ],
)
def test_peers_load_without_their_libraries_and_say_whether_they_take_pdl(kernel, switched):
    assert {name for name, hook in load_manifest(kernel).peers.items() if asked_for(hook, {"pdl": True})} == switched


def test_the_first_code_is_in_a_words_lowest_bits():
    torch = pytest.importorskip("torch")
    codes = torch.tensor([[1, 2, 3, 4, 5, 6, 15, 7, *[0] * 7, 8]], dtype=torch.uint8)
    assert eight_to_a_word(codes).tolist() == [[0x7F654321, -(1 << 31)]]


def test_page_lists_leave_out_the_unused_pages():
    torch = pytest.importorskip("torch")
    table, lengths = torch.tensor([[7, 0, 0], [3, 5, 9], [4, 2, 0]]).int(), torch.tensor([1, 33, 32]).int()
    lists = page_lists(table, lengths, 16)
    assert [each.tolist() for each in lists] == [[0, 1, 4, 6], [7, 3, 5, 9, 4, 2], [1, 1, 16]]
    assert {each.dtype for each in lists} == {torch.int32}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        ("gemm", {"m": 16, "n": 4096, "k": 4096}),
        ("gemm_fp8", {"m": 16, "n": 4096, "k": 7168}),
        ("gemm_grouped", {"layout": "masked", "groups": 4, "m": 256, "n": 4096, "k": 7168}),
        ("gemm_quant", {"m": 13, "n": 4096, "k": 4096}),
        ("attention_decode", ATTENTION),
        ("attention_decode", ATTENTION | {"kv": "fp8", "layout": "hnd"}),
    ],
)
def test_every_installed_peer_is_right_and_gets_both_times(kernel, problem, tmp_path):
    [row] = Cli(False, tmp_path)("bench", kernel, *sizes(**problem), "--json").json["rows"]
    assert {name: why for name, why in row["peer_errors"].items() if not why.startswith("absent")} == {}
    assert (
        row["peers"].keys() == row["peers_in_model"].keys() == load_manifest(kernel).peers.keys() - row["peer_errors"]
    )
    assert row["in_model_us"] > 0


@pytest.mark.gpu
def test_the_memory_that_a_peer_freed_is_there_for_the_next_problem():
    torch = pytest.importorskip("torch")
    worker, manifest = GpuWorker(benchmark=True), load_manifest(TRANSPOSE)
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    kept = torch.cuda.memory_reserved()
    worker.load(Case.nominal(manifest, {"m": 64, "n": 64}, worker.card().gpu))
    assert torch.cuda.memory_reserved() <= kept - (1 << 30)
