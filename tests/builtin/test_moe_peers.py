"""These tests cover the expert layer's peers: the weights that they get, their tuning and, on a GPU, their outputs."""

import pytest
from support import entry, to_device

from kernelctl.kernels.moe.peers import triton_tuning
from kernelctl.kernels.moe.peers.layer import as_mxfp4
from kernelctl.kernels.moe.peers.vllm_marlin import Marlin
from kernelctl.measure.worker.inputs import host_inputs
from kernelctl.runtime.loading import built_in
from kernelctl.spec.manifest.hooks import asked_for, call_hook, constants
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import nominal_layouts

MOE = load_manifest("moe")
LAYER = {"m": 70, "experts": 8, "top_k": 2, "hidden": 512, "width": 256}
FP8, INT4, SPLIT = {"weight_type": "fp8"}, {"weight_type": "int4"}, {"global_experts": 32, "top_k": 8}
GPT_OSS = {"weight_type": "mxfp4", "activation": "swiglu_oai", "gate_order": "interleaved", "w1_biased": 1}
GPT_OSS |= {"hidden": 576, "width": 320}


def test_peers_load_without_their_libraries_and_say_whether_they_take_pdl():
    switched = {name for name, hook in MOE.peers.items() if asked_for(hook, {"pdl": True})}
    assert switched == {"humming", "humming_grouped", "deepgemm"}


def test_mxfp4_is_recovered_exactly_whatever_a_groups_largest_code():
    torch = pytest.importorskip("torch")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    torch.manual_seed(0)
    codes = torch.randint(8, (8, 4, 32)).minimum(torch.arange(8)[:, None, None]) + 8 * torch.randint(2, (8, 4, 32))
    matrix = (values[codes] * 2.0 ** torch.randint(-20, 5, (8, 4, 1))).flatten(1).bfloat16()

    words, exponents = as_mxfp4(matrix)
    nibbles = (words[..., None] >> torch.arange(0, 32, 4) & 15).view(8, 4, 32)
    assert torch.equal((values[nibbles] * 2.0 ** (exponents[..., None] - 127.0)).flatten(1), matrix.float())


def test_each_gemm_gets_its_own_best_config_among_those_that_share_the_blocks_of_rows():
    times = [(16, 5, 5), (16, 4, 9), (16, 9, 3), (32, 1, 12)]  # the rows, and the time of each GEMM
    configs = [{"BLOCK_SIZE_M": rows, "up": up, "down": down} for rows, up, down in times]
    assert triton_tuning.fastest_pair(configs, lambda up, down: up["up"] + down["down"]) == configs[1:3]


def test_calls_share_what_is_prepared_from_the_same_weights_until_the_problem_changes():
    def peer(**changes):
        made = object.__new__(Marlin)
        vars(made).update(entry(MOE, LAYER | changes).problem)
        return made

    first = peer()._once("weights", object)
    assert peer()._once("weights", object) is first is not peer()._once("other weights", object)
    assert peer(m=1)._once("weights", object) is not first
    assert peer()._once("weights", object) is not first


def plain_torch(problem, tensors):
    """Return the layer's output in float32."""
    import torch

    def matrix(name, expert, n, k):
        if problem["weight_type"] == "dense":
            return tensors[name][expert].float()
        if problem["weight_type"] == "fp8":
            scales = tensors[f"{name}_scales"][expert].repeat_interleave(128, 0).repeat_interleave(128, 1)
            return tensors[f"fp8_{name}"][expert].float() * scales
        form = "mxfp4" if problem["weight_type"] == "mxfp4" else "integer"
        return built_in("dequantize")(weight=tensors[f"packed_{name}"][expert], n=n, k=k, weight_format=form).float()

    x, ids, hidden, width = tensors["x"].float(), tensors["topk_ids"], problem["hidden"], problem["width"]
    ids = tensors["expert_map"][ids] if problem["mapped"] else ids
    out = torch.zeros_like(x)
    for expert in range(problem["experts"]):
        biases = [tensors[name][expert] if name in tensors else 0 for name in ("w1_bias", "w2_bias")]
        both = x @ matrix("w1", expert, 2 * width, hidden).T + biases[0]
        gate, up = (both[:, ::2], both[:, 1::2]) if "packed_w1" in tensors else both.chunk(2, 1)
        if problem["activation"] == "silu":
            activated = up * gate * gate.sigmoid()
        else:
            activated = (up.clamp(-7, 7) + 1) * gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid()
        weights = (tensors["topk_weights"] * (ids == expert)).sum(1, keepdim=True)
        out += weights * (activated @ matrix("w2", expert, hidden, width).T + biases[1])
    return out


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("peer", "changes"),
    [
        ("humming", INT4),
        ("triton", {}),
        ("deepgemm", FP8 | SPLIT),
        ("marlin", INT4),
        ("marlin", GPT_OSS),
        ("torch_grouped_mm", {}),
        ("humming", GPT_OSS),
        ("triton", FP8 | SPLIT),
        ("humming", FP8 | SPLIT),
        ("humming_grouped", FP8 | SPLIT),
        ("torch_grouped_mm", SPLIT),
        ("marlin", INT4 | SPLIT),
        ("triton", FP8 | {"m": 1}),
        ("deepgemm", FP8 | {"m": 1}),
        ("humming_grouped", INT4 | {"m": 300}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_an_installed_peer_agrees_with_plain_torch(peer, changes, monkeypatch):
    torch = pytest.importorskip("torch")
    for library in {"vllm", {"deepgemm": "deep_gemm"}.get(peer, "humming" if "humming" in peer else "vllm")}:
        pytest.importorskip(library)
    monkeypatch.setattr(triton_tuning, "TILES", 1)
    problem, stream = entry(MOE, LAYER | changes).problem, torch.cuda.Stream()
    layouts = nominal_layouts(MOE, problem)
    inputs = host_inputs(MOE, problem, {})
    inputs["out"] = inputs["x"] * float("nan")
    arrays = {name: to_device(values, layouts[name].dtype.name) for name, values in inputs.items()}
    tensors = {name: torch.from_dlpack(array) for name, array in arrays.items()}
    wanted = plain_torch(problem, tensors)

    values = {**dict.fromkeys(MOE.tensors), **arrays, **problem, "stream": stream.cuda_stream, "pdl": True}
    call, graph = call_hook(MOE.peers[peer], constants(values)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        call()
    tensors["out"].fill_(float("nan"))
    graph.replay()
    # FP8 rounds the tokens and the activations, each by 2.7% on average, and the gate enlarges the first error.
    allowed = 0.1 if problem["weight_type"] == "fp8" else 0.02
    assert ((tensors["out"] - wanted).norm(dim=1) <= allowed * wanted.norm(dim=1)).all()
