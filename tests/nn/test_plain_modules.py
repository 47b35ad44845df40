"""These tests swap modules that are not transformers', and use them as torch allows."""

import copy
import gc
import pickle
import weakref

import pytest

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from kernelctl import InputError
from kernelctl.nn import swap
from kernelctl.nn.activations import name_of_plain
from kernelctl.nn.forward_source import layers_sharing_an_input

pytestmark = pytest.mark.filterwarnings("ignore:.*using a config tuned for")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv = (nn.Linear(128, 128) for _ in range(3))

    def forward(self, x):
        q, k = self.wq(x), self.wk(x)
        v = self.wv(x)
        return (q.view(-1, 64) * k.view(-1, 64)).view(x.shape) + v  # these views need adjacent rows


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = (nn.Linear(*sizes, bias=False) for sizes in [(128, 256), (256, 128), (128, 256)])
        self.act = nn.SiLU()

    def forward(self, x):
        return self.w2(self.act(self.w1(x)) * self.w3(x))


@pytest.fixture
def model(device, calls):
    torch.manual_seed(0)
    return nn.Sequential(Attention(), Mlp()).to(device, torch.bfloat16).requires_grad_(False)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 128, generator=torch.Generator().manual_seed(1)).to(device, torch.bfloat16)


def assert_near(found, wanted, tolerance=0.02):
    assert found.shape == wanted.shape and found.dtype == wanted.dtype
    assert (found - wanted).float().norm() <= tolerance * wanted.float().norm()


def test_layers_are_fused_whatever_their_names(model, x, calls):
    original = copy.deepcopy(model)
    assert swap(model).fused == {"0": "wq + wk + wv", "1": "w1 + w3 + silu"}
    assert isinstance(model[1], Mlp) and isinstance(model[0].wq, nn.Linear)
    for each in (x, x[0, 0], x.transpose(0, 1), x[:0]):
        calls.clear()
        assert_near(model(each), original(each))
        assert [len(arguments["b"]) for _, arguments in calls] == [384, 512, 128]


CHANGES = {
    "in place": lambda model: model[0].wk.weight.mul_(2),
    "new data": lambda model: setattr(model[1].w3.weight, "data", 2 * model[1].w3.weight.data),
    "assigned": lambda model: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}, assign=True),
    "no bias": lambda model: setattr(model[0].wv, "bias", None),
    "wrapped": lambda model: setattr(model[1], "w1", nn.Sequential(model[1].w1, nn.Tanh())),
    "wrapped key": lambda model: setattr(model[0], "wk", nn.Sequential(nn.Tanh(), model[0].wk)),
    "hook": lambda model: model[1].w3.register_forward_hook(lambda module, inputs, output: -output),
    "input hook": lambda model: model[0].wk.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    "activation": lambda model: setattr(model[1], "act", nn.Tanh()),
    "cast": lambda model: model.float().bfloat16(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_never_missed(change, model, x):
    original = copy.deepcopy(model)
    swap(model)
    model(x)
    for each in (model, original):
        CHANGES[change](each)
    assert_near(model(x), original(x))


class Steered(Mlp):
    steer = None

    def forward(self, x):
        y = self.w2(self.act(self.w1(x)) * self.w3(x))
        return y if self.steer is None else y + self.steer


class TestsItsInput(Mlp):
    __test__ = False

    def forward(self, x):
        y = self.w2(self.act(self.w1(x)) * self.w3(x))
        return y + x if torch.is_tensor(x) else y


class WithAHelper(Mlp):
    def forward(self, x):
        return self.finish(self.w2(self.act(self.w1(x)) * self.w3(x)))

    def finish(self, y):
        return -y if isinstance(y, torch.Tensor) else y


class Recording(Mlp):
    def forward(self, x):
        h = self.act(self.w1(x)) * self.w3(x)
        self.seen.append(h)
        return self.w2(h)


class WithAFunction(Mlp):
    def forward(self, x):
        return self.w2(self.function(self.w1(x)) * self.w3(x))


@pytest.mark.parametrize("kind", [Steered, TestsItsInput, WithAHelper, Recording, WithAFunction])
def test_an_mlp_does_all_that_its_forward_would_and_not_just_what_one_trace_saw(kind, x, calls):
    model = kind().to(x).requires_grad_(False)
    model.seen, model.function = [], functional.silu
    original = copy.deepcopy(model)
    assert ("silu" in swap(model).fused.get("", "")) == (kind is WithAFunction)
    assert_near(torch.compile(model, backend="eager", fullgraph=True)(x), original(x))
    for each in (model, original):
        each.steer, each.function = 1.0, functional.relu
    assert_near(model(x), original(x))
    assert list(map(type, model.seen)) == list(map(type, original.seen))


@pytest.mark.parametrize("change", [CHANGES["activation"], lambda model: model[1].act.register_forward_hook(print)])
def test_an_activation_that_is_part_of_a_quantised_layer_cannot_be_changed_in_silence(change, model, x):
    swap(model, bits=8)
    change(model)
    with pytest.raises(InputError, match="cannot be replaced or hooked"):
        model(x)


@pytest.mark.parametrize("bits", [None, 8])
def test_a_weight_that_a_hook_makes_is_never_used_before_that(bits, model, x):
    original = copy.deepcopy(model)
    for each in (model, original):
        prune.l1_unstructured(each[0].wv, "weight", 0.3)
    swap(model, bits=bits)
    for each in (model, original):
        each[0].wv.weight_orig.neg_()
    assert_near(model(x), original(x), 0.04)


def test_a_compiled_model_sees_a_weight_that_left_its_stack(model, x):
    original = copy.deepcopy(model)
    swap(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(x), model(x))
    for each in (model, original):
        CHANGES["new data"](each)
    assert_near(compiled(x[:, :2].contiguous()), original(x[:, :2]))


def test_a_layer_called_alone_keeps_nothing_for_its_neighbours(model, x):
    original = copy.deepcopy(model)
    swap(model)
    model[0].wq(x)
    assert_near(model[0].wk(x.neg_()), original[0].wk(x))


@pytest.mark.parametrize("bits", [None, 4])
def test_copies_work_and_a_dropped_model_is_freed_at_once(bits, model, x):
    swap(model, bits=bits)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(twin(x), model(x))
        swap(twin)
        assert torch.equal(twin(x), model(x))
    twin = copy.deepcopy(model)
    twin(x)
    layers = [weakref.ref(each) for each in twin.modules()]
    gc.disable()
    try:
        del twin
        assert not any(each() for each in layers)
    finally:
        gc.enable()


def test_a_stacked_model_is_saved_by_safetensors_and_written_through_its_state_dict(model, x):
    original = copy.deepcopy(model)
    swap(model)
    safetensors.save_model(model, "model.safetensors")
    model.state_dict()["1.w3.weight"].zero_()
    assert not model(x).any()
    safetensors.load_model(model, "model.safetensors")
    assert_near(model(x), original(x))


def test_a_model_that_was_made_in_inference_mode_is_fused(model, x):
    with torch.inference_mode():
        made = copy.deepcopy(model)
    assert len(swap(made).fused) == 2
    assert_near(made(x), model(x))


def test_casts_and_gradients_are_torchs(model, x, device, calls):
    original = copy.deepcopy(model)
    swap(model)
    with torch.autocast(device, torch.float16):
        assert_near(model(x), original(x))
    x.requires_grad_()
    assert_near(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (model, original)))
    assert not calls


def test_a_quantised_model_keeps_its_values_through_casts_and_its_state_dict(model, x):
    original, other, narrower = (copy.deepcopy(model) for _ in range(3))
    assert set(swap(model, bits=8, group=32).replaced.values()) == {"gemm_quant, 8-bit"}
    assert not list(model.parameters())
    wanted = model(x)
    assert_near(wanted, original(x))
    assert torch.equal(model.half()(x), wanted)
    assert_near(model(x.half()), wanted.half())
    for parameter in other.parameters():
        parameter.neg_()
    swap(other, bits=8, group=32)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), wanted)
    swap(narrower, bits=4)
    with pytest.raises(RuntimeError, match=r"0\.wq\.format is .*\"rows8\": 128"):
        narrower.load_state_dict(model.state_dict())


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ReadsWeight(Attention):
    def forward(self, x):
        return self.wk(x) @ self.wq.weight


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.mlp = nn.Sequential(nn.Linear(128, 128)), Mlp()


class ReadsByIndex(Nested):
    def forward(self, x):
        return self.mlp(self.net(x.to(self.net[0].weight.dtype)))


class ReadsInALoop(Nested):
    def forward(self, x):
        return self.mlp(sum(x @ layer.weight for layer in self.net))


class CallsAnInnerLayer(Nested):
    def forward(self, x):
        return self.mlp(x) + self.mlp.w3(x)[..., :128]


@pytest.mark.parametrize("kind", [ReadsByIndex, ReadsInALoop, CallsAnInnerLayer])
def test_quantising_keeps_what_a_module_uses_of_the_layers_below_it(kind, x, calls):
    model = kind().to(x).requires_grad_(False)
    wanted, report = model(x), swap(model, bits=8, group=32)
    assert ("not quantised" in report.replaced["net.0"]) == (kind is not CallsAnInnerLayer)
    assert report.replaced["mlp.w2"] == "gemm_quant, 8-bit"
    assert_near(model(x), wanted)


def test_layers_that_might_behave_otherwise_are_left(model, device):
    model[0].wk.weight = model[0].wq.weight
    model.extend([Doubled(128, 128), nn.Linear(128, 128), nn.Linear(128, 128), ReadsWeight()])
    model.to(device, torch.bfloat16)[3].float()
    model[4].forward = lambda x: x
    report = swap(model, bits=4)
    assert report.left == {
        "2": "it is a Doubled, which may differ from a plain linear layer",
        "3": "its weight is float32, not bfloat16 or float16",
        "4": "another library has replaced its forward",
        "0": "wq + wk + wv not fused: another module shares their weights",
    }
    assert report.replaced["0.wq"] == "gemm, not quantised: another module shares its weight"
    assert report.replaced["5.wq"] == "gemm, not quantised: ReadsWeight reads its weight directly"


@pytest.mark.gpu
def test_a_model_is_quantised_on_the_cpu_and_then_moved():
    model, x = nn.Sequential(Attention(), Mlp()).bfloat16(), torch.randn(6, 128).bfloat16()
    wanted = model(x)
    swap(model, bits=8, group=32)
    assert len(swap(model.cuda()).fused) == 2
    assert_near(model(x.cuda()).cpu(), wanted)


def test_a_model_on_the_cpu_is_left():
    assert swap(nn.Linear(8, 8).bfloat16()).left == {"": "it is on cpu, not on a GPU"}


@pytest.mark.parametrize("options", [{"bits": 9}, {"bits": 4, "group": 0}, {"skip": ["0.wz"]}, {"skip": [1]}])
def test_bad_options_change_nothing(options, model):
    with pytest.raises(InputError):
        swap(model, **options)
    assert type(model[0].wq) is nn.Linear


class Cross:
    def forward(self, x, context):
        return self.q(x), self.k(context), self.v(context)


class Conditional:
    def forward(self, x):
        q = self.q(x)
        k = self.k(x) if self.has_keys else None
        return q, k


class ChangedThroughAnAlias:
    def forward(self, x):
        alias = x.view(-1)
        q = self.q(x)
        alias = self.relu(alias)
        return q, self.k(x), self.v(x)


class ChangedInPlace:
    def forward(self, x):
        return self.q(x), self.relu(x), self.k(x)


class Chained:
    def forward(self, x):
        x = self.q(x)
        return self.k(x)


@pytest.mark.parametrize(
    ("kind", "groups"),
    [
        (Cross, [["k", "v"]]),
        (Conditional, []),
        (ChangedThroughAnAlias, [["k", "v"]]),
        (ChangedInPlace, []),
        (Chained, []),
    ],
)
def test_only_layers_that_surely_see_one_input_share_a_gemm(kind, groups):
    assert layers_sharing_an_input(kind, frozenset("qkv")) == groups


def test_activations_are_told_apart_by_their_values():
    functions = [
        nn.SiLU(inplace=True),
        nn.GELU(),
        nn.GELU("tanh"),
        lambda x: functional.gelu(x).clamp(max=10),
        nn.Mish(),
    ]
    assert [name_of_plain(each) for each in functions] == ["silu", "gelu", "gelu_tanh", None, None]
