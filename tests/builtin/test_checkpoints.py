"""These tests read GPTQ, AWQ and EXL2 layers, and pack them. None needs a GPU."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import TESTS, rounded
from support.properties import examples
from support.quantized import LAYER, awq, exl2, gptq, matrix_of_layer, matrix_of_weight, random_layer, stream, write

from kernelctl import InputError, MachineError
from kernelctl.kernels.checkpoints.bit_streams import unpack
from kernelctl.kernels.gemm_quant.packing import WIDTHS
from kernelctl.ops import QuantizedWeight, read_quantized
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case, read_problem
from kernelctl.spec.target import find_target

PACKED_BY_OTHERS = json.loads((TESTS / "packers" / "digests.json").read_text())
VECTORS = {
    2: "6C1BC6B1 6C1BC6B1",
    3: "73F0E5E1 ACC53988 ABC15762",
    4: "F49E27C1 9E38C16B 38D26B05 D27C05AF",
    5: "32E15D81 8E44DB79 2C154FA6 4F1E1A2B EC8FC817",
    6: "6E897301 199B3C4E A5E4C8F3 6258B035 568F0F8B 7521FCC2",
    8: "22170C01 4F44392E 7C71665B A99E9388 D6CBC0B5 03F8EDE2 30251A0F 5D52473C",
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def column(text):
    return np.array([[int(word, 16)] for word in text.split()], "<u4").view("<i4")


def read(tensors, config, **options):
    return read_quantized(write(tensors, config), LAYER, **options)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_bit_stream(bits):
    values = [[(11 * i + i // 4 + 1) % 2**bits] for i in range(32)]
    assert unpack(column(VECTORS[bits]), bits).tolist() == values
    assert np.array_equal(stream(values, bits), column(VECTORS[bits]))


@examples(120)
@given(st.sampled_from(WIDTHS), arrays(np.uint8, st.tuples(st.integers(1, 200), st.just(3))))
def test_any_bit_stream_unpacks_to_its_values(bits, values):
    values = values & (1 << bits) - 1
    assert np.array_equal(unpack(stream(values, bits), bits)[: len(values)], values)


@pytest.mark.parametrize(
    ("version", "word", "zeros"),
    [
        ("gptq", "77777777", [8] * 8),
        ("gptq_v2", "88888888", [8] * 8),
        ("gptq", "6E084127", [8, 3, 2, 5, 9, 1, 15, 7]),
        ("gptq_v2", "7F195238", [8, 3, 2, 5, 9, 1, 15, 7]),
        ("gptq", "6E083F27", [8, 3, 0, 5, 9, 1, 15, 7]),
        ("gptq_v2", "7F195038", [8, 3, 0, 5, 9, 1, 15, 7]),
    ],
)
def test_gptq_zero_points(version, word, zeros):
    tensors = {"qweight": np.zeros((4, 8), "i4"), "qzeros": column(word), "scales": np.ones((1, 8), "f2")}
    weight = read(tensors, {"bits": 4, "group_size": -1, "checkpoint_format": version})
    assert (-matrix_of_weight(weight)).tolist() == [zeros] * 32
    assert weight.problem["zeros"] == (zeros != [8] * 8)


def packed_with_no_mask(zeros, bits):
    """Pack GPTQ v1 zero points as AutoGPTQ does: a 0 becomes -1, whose bits fill the rest of its word."""
    words = stream((zeros.T - 1) % (1 << bits), bits).T.copy().view("<u4")
    for group, at in np.argwhere(zeros == 0).tolist():
        word, shift = divmod(at * bits, 32)
        words[group, word] |= 0xFFFFFFFF << shift & 0xFFFFFFFF
    return words.view("<i4")


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_a_zero_point_that_overwrote_its_neighbours_is_refused(bits, rng):
    tensors = {"qweight": np.zeros((2 * bits, 32), "i4"), "scales": np.ones((2, 32), "f2")}
    for at in range(32):
        zeros = rng.integers(2, 1 << bits, size=(2, 32))
        zeros[1, at] = 0
        layer = tensors | {"qzeros": packed_with_no_mask(zeros, bits)}, {"bits": bits, "group_size": 32}
        if at * bits % 32 + bits < 32:
            with pytest.raises(InputError, match=f"qzeros has a zero point of 0 in group 1, column {at},"):
                read(*layer)
        else:  # nothing lies above it in its word
            assert np.array_equal(-matrix_of_weight(read(*layer))[::32], zeros)


def test_gptqmodel_may_write_what_looks_overwritten():
    tensors = {"qweight": np.zeros((4, 8), "i4"), "qzeros": column("FF777777"), "scales": np.ones((1, 8), "f2")}
    weight = read(tensors, {"bits": 4, "group_size": -1, "meta": {"quantizer": ["gptqmodel:7.7.0"]}})
    assert (-matrix_of_weight(weight))[0].tolist() == [8] * 6 + [0, 1]


def test_awq_nibbles():
    tensors = {"qweight": column("75316420 " * 32), "qzeros": column("0"), "scales": np.ones((1, 8), "f2")}
    weight = read(tensors, {"quant_method": "awq", "bits": 4, "group_size": 32})
    assert matrix_of_weight(weight).tolist() == [list(range(8))] * 32


def test_an_exl2_layer_worked_by_hand():
    tensors = {"q_weight": column(f"{VECTORS[5]} {VECTORS[3]}").repeat(32, axis=1)}
    tensors |= {"q_groups": np.array([5, 0, 3, 5], "i2"), "q_scale": column("591B307F 7").repeat(4, axis=1)}
    tensors |= {"q_scale_max": np.array([0.5, 0.25], "f2"), "q_invperm": (np.arange(64, dtype="i4") + 1) % 64}
    matrix = matrix_of_weight(read(tensors, {}))
    assert matrix[[0, 33, 63], 0].tolist() == [-2, 0.1875, -7.5]
    assert (matrix[0, :3] / (12 - 16)).tolist() == [0.5, 0.125, 0.001953125]


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(bits, version, rng):
    for group_size, sym, desc_act in [(128, True, False), (32, False, True), (-1, False, False), (16, True, True)]:
        tensors, config, want = gptq(rng, 288, 96, bits, group_size, sym, desc_act, version)
        weight = read(tensors, config)
        assert np.array_equal(matrix_of_weight(weight), want)
        assert (weight.problem["zeros"], weight.problem["permuted"]) == (not sym, desc_act)
        assert weight.problem[f"rows{bits}"] == weight.problem["rows"]


@pytest.mark.parametrize("make", [awq, exl2])
def test_awq_and_exl2(make, rng):
    tensors, config, want = make(rng, n=96)
    assert np.array_equal(matrix_of_weight(read(tensors, config)), want)


@pytest.mark.parametrize("name", PACKED_BY_OTHERS)
def test_layers_from_each_formats_own_packer(name):
    shutil.copy(TESTS / "packers" / "layers.safetensors", ".")
    Path("config.json").write_text(json.dumps({"quantization_config": PACKED_BY_OTHERS[name]["config"]}))
    matrix = matrix_of_weight(read_quantized(".", name)).astype(np.float16) + 0
    assert hashlib.sha256(matrix.tobytes()).hexdigest() == PACKED_BY_OTHERS[name]["sha256"]


def test_weights_pack_to_the_bytes_that_commit_06351b3_gave():
    shutil.copy(TESTS / "packers" / "layers.safetensors", ".")
    for name, digest in json.loads((TESTS / "builtin/released/packed_digests.json").read_text()).items():
        Path("config.json").write_text(json.dumps({"quantization_config": PACKED_BY_OTHERS[name]["config"]}))
        weight = read_quantized(".", name)
        data = b"".join(each.tobytes() for each in (weight.data, weight.order, weight.bias) if each is not None)
        data += json.dumps(dict(weight.problem), sort_keys=True).encode()
        assert hashlib.sha256(data).hexdigest()[:32] == digest, name


def test_both_gptq_versions_give_the_same_bytes():
    packed = [read(*gptq(np.random.default_rng(1), version=version)[:2]).data for version in ("gptq", "gptq_v2")]
    assert np.array_equal(*packed)


def test_a_mixed_layer_keeps_its_widths(rng):
    problem = read(*exl2(rng, [(6, 32)] * 5 + [(4, 128)] * 6 + [(2, 32)] * 11)[:2]).problem
    assert [problem[key] for key in ("rows", "rows6", "rows4", "rows2", "group")] == [1280, 256, 768, 256, 32]


def test_exl2_padding_is_dropped_by_n_or_by_the_bias(rng):
    tensors, config, want = exl2(rng)
    assert np.array_equal(matrix_of_weight(read(tensors, config, n=33)), want[:, :33])
    assert read(tensors | {"bias": np.ones(40, "f2")}, config).shape == (40, len(want))
    with pytest.raises(InputError, match="q_weight has 64 columns, which n=32 does not fit"):
        read(tensors, config, n=32)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_any_layer_survives_packing_and_meets_the_manifest(dtype, rng):
    manifest = load_manifest("gemm_quant")
    for _ in range(40):
        layer = random_layer(rng)
        weight = QuantizedWeight.from_layer(layer, dtype)
        assert np.array_equal(matrix_of_weight(weight), matrix_of_layer(layer, dtype))
        problem = read_problem(manifest, DocValue({"m": 1, **weight.problem}, "test"))
        case = Case.nominal(manifest, problem, find_target("sm90").card)
        case.check_contract()
        assert case.layouts["weight"].shape == weight.data.shape


@pytest.mark.parametrize("indexed", [True, False])
def test_shards_and_the_quantisers_own_config(indexed, rng):
    tensors, config, want = gptq(rng, desc_act=True)
    for name, value in (tensors | {"bias": np.arange(64, dtype="f4")}).items():
        folder = write({name: value}, None, file=f"{name}.safetensors")
    (folder / "quantize_config.json").write_text(json.dumps(config))
    if indexed:
        files = {f"{LAYER}.{path.stem}": path.name for path in folder.glob("*.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        write({"scales": tensors["scales"] * 2}, None, file="stray.safetensors")
    weight = read_quantized(folder, LAYER)
    assert np.array_equal(matrix_of_weight(weight), want)
    assert weight.bias.tolist() == list(range(64))


def test_bf16_scales(rng):
    tensors, config, want = gptq(rng, group_size=-1)
    scales = rounded(tensors["scales"], "bf16")
    folder = write(tensors | {"scales": (scales.astype("f4").view("u4") >> 16).astype("u2")}, config)
    raw = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = raw[8:end].replace(b'"U16"', b'"BF16"')
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + raw[end:])
    assert np.array_equal(
        matrix_of_weight(read_quantized(folder, LAYER, dtype="bf16")), want / tensors["scales"] * scales
    )


def test_a_blank_g_idx_means_in_order(rng):
    tensors, config, want = gptq(rng)
    assert np.array_equal(matrix_of_weight(read(tensors | {"g_idx": np.zeros(256, "i4")}, config)), want)


@pytest.mark.parametrize("make", [lambda rng: gptq(rng, desc_act=True), awq, exl2])
def test_each_missing_or_misshapen_tensor_is_named(make, rng):
    tensors, config, _ = make(rng)
    for name, value in tensors.items():
        with pytest.raises(InputError, match=f"{LAYER}.{name} is missing"):
            read({other: v for other, v in tensors.items() if other != name}, config)
        for wrong in (value[None], value[:0], value.astype("f8")):
            with pytest.raises(InputError, match=f"{LAYER}.{name} must"):
                read(tensors | {name: wrong}, config)
        with pytest.raises(InputError, match=name):
            read(tensors | {name: value[..., :-1]}, config)


def changed(index, value):
    def change(array):
        array = array.copy()
        array.flat[index] = value
        return array

    return change


@pytest.mark.parametrize(
    ("make", "settings", "changes", "message"),
    [
        (gptq, {"bits": 8}, {}, r"scales must have shape \[1, 64\] .*8 bits"),
        (gptq, {"bits": 3}, {}, "qweight has 32 rows"),
        (gptq, {"bits": 5}, {}, "qweight .* bits is 5"),
        (gptq, {"bits": None}, {}, "qweight .* bits is missing"),
        (gptq, {"group_size": 64}, {}, "scales must have shape .*groups of 64"),
        (gptq, {"group_size": 0}, {}, "qweight .* group_size is 0"),
        (gptq, {"sym": True}, {}, "qzeros is not all 8"),
        (gptq, {"checkpoint_format": "marlin"}, {}, "qweight .* checkpoint_format is 'marlin'"),
        (gptq, {"is_marlin_format": True}, {}, "qweight .* is_marlin_format"),
        (gptq, {"pack_dtype": "int16"}, {}, "qweight .* pack_dtype"),
        (gptq, {"quant_method": "bitsandbytes"}, {}, "qweight .* quant_method"),
        (gptq, {"quant_method": "awq", "checkpoint_format": "gemm"}, {}, "g_idx cannot be run beside qweight"),
        (gptq, {}, {"g_idx": changed(5, 2)}, "g_idx runs from 0 to 2"),
        (gptq, {}, {"g_idx": changed(5, -1)}, "g_idx runs from -1"),
        (gptq, {}, {"g_idx": changed(5, 1)}, "g_idx reorders the rows"),
        (gptq, {}, {"scales": changed(5, np.inf)}, "scales has a value that is not finite"),
        (gptq, {}, {"scales": lambda scales: scales.astype("f4") * 1e9}, "scales has a value too large for f16"),
        (gptq, {}, {"bias": lambda _: np.ones(63, "f2")}, r"bias must have shape \[64\]"),
        (awq, {"version": "gemv"}, {}, "qweight .* version is 'gemv'"),
        (awq, {"bits": 8}, {}, "qweight .* bits is 8"),
        (exl2, {}, {"q_invperm": changed(0, 608)}, "q_invperm is not a permutation"),
        (exl2, {}, {"q_invperm": np.zeros_like}, "q_invperm is not a permutation"),
        (exl2, {}, {"q_groups": changed(0, 7)}, "q_groups has a width of 7"),
        (exl2, {}, {"q_groups": changed(-1, 999)}, "q_groups must have starts that rise"),
    ],
)
def test_bad_layers_are_refused(make, settings, changes, message, rng):
    tensors, config, _ = make(rng)
    with pytest.raises(InputError, match=f"{LAYER}.{message}"):
        read(tensors | {name: change(tensors.get(name)) for name, change in changes.items()}, config | settings)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.json", "{}", "qweight needs quantize_config.json"),
        ("config.json", "{", "config.json: cannot be read as JSON"),
        ("quantize_config.json", "[]", "expected a JSON object"),
        ("model.safetensors", "not tensors", "model.safetensors: cannot be read as safetensors"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "weight_map must map"),
        (
            "model.safetensors.index.json",
            json.dumps({"weight_map": {f"{LAYER}.qweight": "gone", f"{LAYER}.scales": "model.safetensors"}}),
            "gone: cannot be",
        ),
    ],
)
def test_bad_files_are_refused(file, text, message, rng):
    folder = write(*gptq(rng)[:2])
    (folder / file).write_text(text)
    with pytest.raises(InputError, match=message):
        read_quantized(folder, LAYER)


def test_bad_arguments_are_refused(rng, monkeypatch):
    folder = write(*gptq(rng)[:2])
    with pytest.raises(InputError, match=f"did you mean '{LAYER}'"):
        read_quantized(folder, "layers.0.mlp.up")
    with pytest.raises(InputError, match="unknown dtype 'float32'"):
        read_quantized(folder, LAYER, dtype="float32")
    with pytest.raises(InputError, match="no such folder"):
        read_quantized("elsewhere", LAYER)
    Path("pytorch_model.bin").write_bytes(b"\x80\x04.")
    with pytest.raises(InputError, match=r"pickles .* are never loaded"):
        read_quantized(".", LAYER)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(MachineError, match=r"kernelctl\[checkpoints\]"):
        read_quantized(folder, LAYER)
