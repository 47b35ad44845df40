"""A kernel from `kernelctl.load` gets its custom op from its manifest, as the built-in ones do."""

import pytest
from support import ROW_SUMS, TRANSPOSE, copy_kernel, edit
from support.views import SCALE

import kernelctl

torch = pytest.importorskip("torch")


def compiled(function, device):
    return torch.compile(
        function, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )


def test_one_graph_serves_every_size_with_scalars_choices_and_an_output_in_place(device):
    row_sums, scale = kernelctl.load(ROW_SUMS), kernelctl.load(SCALE)

    def function(x, weights, bias, c):
        scale(x=bias, c=c, y=bias)
        return row_sums(x=x, weights=weights, bias=bias, biased=True, alpha=2) + 1

    function = compiled(function, device)
    for m in (5, 9):
        x, weights, bias = (torch.rand(shape, device=device) for shape in ((m, 4), (4,), (m,)))
        wanted = 2 * x @ weights + 3 * bias + 1, 3 * bias
        with torch.compiler.set_stance("default" if m == 5 else "fail_on_recompile"):
            got = function(x, weights, bias, torch.tensor([3.0], device=device))
        torch.testing.assert_close((got, bias), wanted)


def test_two_kernels_with_one_name_keep_their_own_ops(device):
    folder = copy_kernel(SCALE)
    edit(folder / "kernel.yaml", "name: scale", "name: transpose")
    kernels = [kernelctl.load(TRANSPOSE), kernelctl.load(TRANSPOSE), kernelctl.load(folder)]
    names = [each.register_custom_op() for each in kernels]
    assert len(set(names)) == 3
    assert kernels[0].register_custom_op() == names[0]
    x, c = torch.rand(3, 4, device=device), torch.tensor([2.0], device=device)
    got = compiled(lambda x: (kernels[1](x=x), kernels[2](x=x[0], c=c)), device)(x)
    torch.testing.assert_close(got, (x.T, 2 * x[0]))


def test_a_gradient_through_it_is_an_error_and_not_a_zero(device):
    transpose, x = kernelctl.load(TRANSPOSE), torch.rand(4, 4, device=device, requires_grad=True)
    y = transpose(x=x)
    assert torch.equal(y, x.T)
    with pytest.raises(kernelctl.KernelctlError, match="no gradients"):
        (y + x).sum().backward()
    with pytest.raises(kernelctl.InputError, match="requires a gradient"):
        transpose(x=x, y=torch.empty_like(x))
    with pytest.raises(kernelctl.InputError, match="alpha requires a gradient"):
        kernelctl.load(ROW_SUMS)(x=y.detach(), weights=y.detach()[0], alpha=x[0, 0])


def test_an_error_names_the_kernel_and_not_its_op(device):
    transpose, x = kernelctl.load(TRANSPOSE), torch.rand(4, 4, device=device, requires_grad=True)
    with pytest.raises(kernelctl.InputError, match=r"^transpose: .* takes no stream="):
        transpose(x=x, stream=0)
    with pytest.raises(kernelctl.InputError, match=r"^transpose: an argument requires a gradient"):
        transpose(x=x, y=torch.empty_like(x))
    with pytest.raises(kernelctl.InputError, match=r"^transpose: y must be a torch tensor"):
        transpose(x=x, y=[1.0])
    with pytest.raises(kernelctl.InputError, match=r"^row_sums: alpha requires a gradient"):
        kernelctl.load(ROW_SUMS)(x=x.detach(), weights=x.detach()[0], alpha=x[0, 0])


def test_an_autograd_function_gives_it_a_gradient(device):
    transpose = kernelctl.load(TRANSPOSE)

    class Transpose(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return transpose(x=x)

        @staticmethod
        def backward(ctx, gradient):
            return transpose(x=gradient.contiguous())

    x, w = torch.rand(3, 4, device=device, requires_grad=True), torch.rand(4, 3, device=device)
    assert torch.equal(torch.autograd.grad((Transpose.apply(x) * w).sum(), x)[0], w.T)


def test_shapes_are_any_expression_of_symbolic_sizes():
    folder = copy_kernel(SCALE)
    edit(folder / "kernel.yaml", "{n: int}", "{n: int, halves: {type: int, default: 'cdiv(n, 2)'}, extra: [0, 1]}")
    more = """  z: {type: "out i32[min(halves, 6), (n << 1) - 1]", strides: "round_up(2 * n, 8), 1"}
  w: {type: "out f16[n if n > 100 else 1]", when: extra}
reference:"""
    edit(folder / "kernel.yaml", "reference:", more)
    kernel = kernelctl.load(folder)

    class Layer(torch.nn.Module):
        def forward(self, x, c):
            return kernel(x=x, c=c, y=torch.empty_like(x))

    dynamic = ({0: torch.export.Dim.DYNAMIC}, None)
    program = torch.export.export(Layer(), (torch.ones(5), torch.ones(1)), dynamic_shapes=dynamic)
    _, z = (node.meta["val"] for node in program.graph.output_node().args[0])
    [n] = z.shape[1].node.expr.free_symbols
    for size, wanted in ((5, [3, 9, 16]), (41, [6, 81, 88])):
        assert [each.node.expr.subs(n, size) for each in (*z.shape, z.stride(0))] == wanted
    assert z.dtype == torch.int32
