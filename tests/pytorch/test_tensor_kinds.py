"""A torch tensor whose memory is not simply its values gives the right result or a refusal, from any kernel."""

import pytest
from support import ROW_SUMS, TRANSPOSE

import kernelctl
from kernelctl import ops
from kernelctl.runtime import interop

torch = pytest.importorskip("torch")


@pytest.fixture(params=["built-in", "loaded"])
def call(request):
    """Return a function of a square matrix and an optional output."""
    if request.param == "built-in":
        return lambda x, out=None: ops.gemm(x, x, out=out)
    transpose = kernelctl.load(TRANSPOSE)
    return lambda x, out=None: transpose(x=x, y=out)


def freed(x):
    x.untyped_storage().resize_(0)
    return x


def shrunk(x):
    x.untyped_storage().resize_(16)
    return x


def waiting_for_a_collective(x):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor(x)


KINDS = {
    "freed": (freed, "has no memory"),
    "view of freed": (lambda x: freed(torch.cat([x, x])[8:]), "has no memory"),
    "shrunk": (shrunk, "has no memory"),
    "zero tensor": (lambda x: torch._efficientzerotensor(x.shape, device=x.device), "has no (strided )?memory"),
    "wrapper": (waiting_for_a_collective, "has the type AsyncCollectiveTensor"),
    "fake": (lambda x: torch._subclasses.FakeTensorMode().from_tensor(x), "has the type FakeTensor"),
    "meta": (lambda x: x.to("meta"), "is not on a GPU"),
    "sparse": (lambda x: x.to_sparse(), "has no strided memory"),
    "negated": (lambda x: torch._neg_view(x), "lazily negated"),
    "conjugated": (lambda x: torch.complex(x, x).conj(), "is lazily conjugated"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_refused_as_an_input_and_as_an_output(device, call, kind):
    make, message = KINDS[kind]
    x = torch.ones(8, 8, device=device)
    call(x), call(x, x.clone())
    for arguments in ([make(x.clone())], [x, make(x.clone())]):
        with pytest.raises(kernelctl.InputError, match=message):
            call(*arguments)


def test_a_subclass_with_its_own_memory_is_an_ordinary_tensor(device, monkeypatch):
    class Tagged(torch.Tensor):
        pass

    readers = interop.READERS
    assert readers[Tagged] is interop._read_torch
    monkeypatch.setitem(readers, Tagged, readers[torch.Tensor])
    x = torch.rand(3, 4, device=device)
    assert torch.equal(kernelctl.load(TRANSPOSE)(x=x.as_subclass(Tagged)), x.T)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_and_transforms_that_would_miss_the_kernel_are_refused(device, call):
    x = torch.ones(8, 8, device=device)
    with pytest.raises(kernelctl.InputError, match=r"torch\.jit\.trace cannot"):
        torch.jit.trace(lambda x: call(x) + x, x)
    with pytest.raises(kernelctl.InputError, match="no strided memory"):
        torch.vmap(call)(x[None])
    with pytest.raises(kernelctl.InputError, match="forward-mode tangent"):
        torch.func.jvp(call, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        call(x)
        dual = torch.autograd.forward_ad.make_dual(x.clone(), x.clone())
        for arguments in ([dual], [x, dual]):
            with pytest.raises(kernelctl.InputError, match="forward-mode tangent"):
                call(*arguments)


def test_autograd_notices_a_write_to_a_tensor_that_it_saved(device, call):
    x, buffer = torch.ones(8, 8, device=device), torch.ones(16, 8, device=device)
    call(x, buffer[8:])
    loss = (torch.ones_like(buffer, requires_grad=True) * buffer).sum()
    call(x, buffer[8:])
    assert x._version == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():  # whose tensors have no version
        call(x, torch.ones_like(x))


def test_the_caches_and_a_callers_workspace_count_as_written(device):
    def zeros(*shape, dtype=torch.float16):
        return torch.zeros(shape, dtype=dtype, device=device)

    q, k, v, new = zeros(1, 4, 64), zeros(1, 16, 1, 64), zeros(1, 16, 1, 64), zeros(1, 1, 64)
    lengths, table, workspace = zeros(1, dtype=torch.int32) + 1, zeros(16, 64).float(), zeros(1 << 16)
    ops.attention_decode(q, k, v, lengths)
    assert (k._version, v._version) == (0, 0)
    ops.attention_decode(q, k, v, lengths, rope="neox", rope_table=table, k_new=new, v_new=new)
    workspace = workspace[-workspace.data_ptr() % 256 // 2 :]
    kernelctl.load(ROW_SUMS)(x=table, weights=table[0], workspace=workspace)
    assert [each._version for each in (q, k, v, workspace)] == [0, 1, 1, 1]
