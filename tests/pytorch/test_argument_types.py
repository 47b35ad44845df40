"""These tests cover integer and bool scalars, bool and complex tensors, and partial sums under torch.compile."""

import pytest
from support import FEATURES

import kernelctl

torch = pytest.importorskip("torch")


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


def test_a_bool_output_is_returned_beside_one_that_is_given(device):
    squares = kernelctl.load(FEATURES / "squares")
    x, mask = torch.tensor([1 + 2j, -3j], device=device), torch.tensor([True, False], device=device)
    y, positive = compiled(lambda x, mask: squares(x=x, mask=mask, y=torch.empty_like(x)))(x, mask)
    assert (y.tolist(), positive.tolist()) == ([-3 + 4j, -3j], [True, False])
    with pytest.raises(kernelctl.InputError, match="x is lazily conjugated"):
        squares(x=x.conj(), mask=mask)


def test_integer_and_bool_scalars_and_partial_sums_are_traced(device):
    echo, block_sums = kernelctl.load(FEATURES / "echo"), kernelctl.load(FEATURES / "block_sums")

    @compiled
    def function(x, y, shift, negate):
        echo(y=y, n=3, shift=shift, seed=1 << 60, alpha=0.5, negate=negate)
        return block_sums(x=x)

    y = torch.zeros(22, dtype=torch.float64, device=device)
    for n, shift, negate in ((300, -7, True), (700, 9, False)):
        sums = function(torch.ones(n, device=device), y, shift, negate)
        assert (len(sums), sums.sum().item()) == (-(-n // 64), n)
        assert y[[0, 6, 7]].tolist() == [shift, negate, 1 << 60]
