"""This module lets torch's CPU tensors pass for a GPU's, since the fake driver's device memory is host memory."""

from kernelctl.runtime import checked_call, interop


def cpu_tensors_as_gpu(monkeypatch):
    import torch

    def read(tensor, stream):
        address, (*described, _), producer = interop._read_torch(tensor, stream)
        return address, (*described, -1 if tensor.is_meta else 0), producer

    def allocator(tensors, context, layout):
        dtype = getattr(torch, layout.dtype.common_name)
        return lambda _: torch.empty_strided(layout.shape, layout.strides, dtype=dtype)

    for kind in (torch.Tensor, torch.nn.Parameter):
        monkeypatch.setitem(interop.READERS, kind, read)
    monkeypatch.setattr(checked_call, "allocator", allocator)
    monkeypatch.setattr(checked_call, "torch_stream_getter", lambda: lambda ordinal: 0)
