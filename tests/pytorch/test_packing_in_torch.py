"""These tests round and pack torch tensors, and run weights that hold them."""

import numpy as np
import pytest
from support.checkpoints import matrix_of, random_mxfp4, save

from kernelctl import InputError, ops

torch = pytest.importorskip("torch")
on_each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("bits", "group", "symmetric"), [(4, 128, True), (4, 96, False), (8, -1, True), (8, 32, False)]
)
def test_torch_gives_the_bytes_that_numpy_does(bits, group, symmetric, dtype, place):
    torch.manual_seed(0)
    layer = torch.nn.Linear(1000, 1130, dtype=dtype, device=place)
    options = {"symmetric": symmetric, "gated": True, "dtype": dtype}
    got = ops.quantize_weight(layer.weight, bits, group, bias=layer.bias, **options)
    matrix, bias = (each.detach().float().cpu().numpy() for each in (layer.weight, layer.bias))
    want = ops.quantize_weight(matrix, bits, group, bias=bias, **options).to_torch(place)
    assert (got.problem, got.data.is_contiguous(), got.bias.requires_grad) == (want.problem, True, False)
    assert torch.equal(got.data, want.data)
    assert torch.equal(got.bias, want.bias)


@on_each_device
def test_stacked_experts_may_be_views_or_mxfp4(place):
    w1, w2 = (torch.randn(shape, device=place).bfloat16().mT for shape in [(2, 96, 128), (2, 64, 96)])
    on_host = ops.Experts(w1.float().cpu().numpy(), w2.float().cpu().numpy())
    got, want = ops.pack_experts(ops.Experts(w1, w2), 4), ops.pack_experts(on_host, 4, dtype="bf16").to_torch(place)
    assert all(torch.equal(getattr(got, name), getattr(want, name)) and got.w1.is_contiguous() for name in ("w1", "w2"))

    (w1, s1, _), (w2, s2, _) = (random_mxfp4(np.random.default_rng(0), *each.shape) for each in (w1, w2))
    got = ops.pack_experts(ops.Experts(*(torch.tensor(each, device=place) for each in (w1, w2, s1, s2))))
    assert torch.equal(got.w1, ops.pack_experts(ops.Experts(w1, w2, s1, s2)).to_torch(place).w1)
    alone = ops.QuantizedWeight.from_mxfp4(*(torch.tensor(each[1], device=place) for each in (w2, s2)))
    assert torch.equal(got.w2[1], alone.data)


def test_rounding_leaves_a_float32_matrix_as_it_was():
    before = (matrix := torch.randn(64, 128)).clone()
    ops.quantize_weight(matrix, dtype="bf16")
    assert torch.equal(matrix, before)
    with pytest.raises(InputError, match="matrix must be floats"):
        ops.quantize_weight(matrix.to("meta"), dtype="bf16")


def test_any_stored_tensor_comes_back():
    from safetensors.torch import save_file

    types = (torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool)
    tensors = {f"{t}{shape}": torch.randn(shape).mul(9).to(t) for t in types for shape in [(), (0, 2), (2, 3)]}
    save_file(tensors, save({}) / "model.safetensors")
    checkpoint = ops.Checkpoint("checkpoint")
    for name in checkpoint.names:
        got, want = checkpoint.torch_tensor(name), tensors.pop(name)
        assert (got.dtype, got.float().tolist()) == (want.dtype, want.float().tolist())
    assert not tensors


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*using a config")
def test_a_weight_of_torch_tensors_runs_eagerly_and_compiled():
    blocks, scales, _ = random_mxfp4(np.random.default_rng(1), 192, 256)
    matrix, x = np.random.default_rng(2).normal(size=(192, 256)), torch.randn(5, 256, device="cuda").bfloat16()
    for on_host in (ops.QuantizedWeight.from_mxfp4(blocks, scales), ops.quantize_weight(matrix, dtype="bf16")):
        weight = on_host.to_torch("cuda")
        want = x.float() @ torch.tensor(matrix_of(on_host), device="cuda").bfloat16().float().T
        torch.testing.assert_close(ops.gemm_quant(x, weight).float(), want, rtol=1 / 256, atol=0.001 * want.std())
        compiled = torch.compile(ops.gemm_quant, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(x, weight), ops.gemm_quant(x, weight))
