"""These tests cover how any decoder's config is read, against layers recorded from transformers' own models."""

import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS
from support.decoders import compare, gemms

from kernelctl.adopt.models.config import nested_configs
from kernelctl.adopt.models.decoder import decoder_layers
from kernelctl.adopt.models.fields import ALL_NAMES
from kernelctl.adopt.models.layers import Linear, Uncovered
from kernelctl.adopt.models.source import ModelSource
from kernelctl.adopt.models.workload import FUSED, ModelWorkload, ServingConfig
from kernelctl.errors import InputError
from kernelctl.spec.document import DocValue

RECORDS = {each["type"]: each for each in map(json.loads, (TESTS / "models/decoders.jsonl").read_text().splitlines())}
UNKNOWN = {"model_type": "novel", "hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8}
UNKNOWN |= {"intermediate_size": 3072, "vocab_size": 32000}


def layers(config, tp=1):
    return decoder_layers(nested_configs(DocValue(config, "config.json"))[0], tp)


def shapes(config, tp=1):
    return {each.name: (each.n, each.k) for each in layers(config, tp) if isinstance(each, Linear)}


def notes(config):
    return "\n".join(f"{each.name}: {each.reason}" for each in layers(config) if isinstance(each, Uncovered))


def workload(config):
    serving = ServingConfig(1, False, [16], [4], [1024, 16384], None, [FUSED])
    return ModelWorkload(ModelSource(DocValue(config, "config.json"), []), serving)


@pytest.mark.parametrize("form", ["saved", "written"])
@pytest.mark.parametrize("name", RECORDS)
def test_the_layers_are_those_that_transformers_builds(name, form):
    assert compare(RECORDS[name][form], RECORDS[name]) == ("match", "")


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"intermediate_size": 512}, "invents gate_up_proj"),
        ({"n_shared_experts": 0}, "misses model.layers.mlp.shared_experts"),
        ({"num_attention_heads": 24, "num_key_value_heads": 4}, "has heads"),
        ({"layer_types": ["sliding_attention"], "sliding_window": 64}, "has windows"),
    ],
)
def test_the_comparison_notices_a_wrong_or_missing_layer(change, fault):
    outcome, details = compare(RECORDS["glm4_moe"]["saved"] | change, RECORDS["glm4_moe"])
    assert outcome == "wrong"
    assert fault in details


def test_an_unknown_type_is_read_from_its_fields_and_says_what_is_assumed():
    assert shapes(UNKNOWN)["gate_up_proj"] == (6144, 1024)
    assert "'novel'" in notes(UNKNOWN)
    assert "a gated MLP" in notes(UNKNOWN)
    ungated = UNKNOWN | {"hidden_act": "relu2", "side_ffn_dim": 64}
    assert shapes(ungated)["up_proj"] == (3072, 1024)
    assert "with no gate" in notes(ungated)
    assert "the fields 'side_ffn_dim'" in notes(ungated)
    renamed = RECORDS["deepseek_v32"]["saved"] | {"model_type": "novel"}
    assert shapes(renamed) == shapes(RECORDS["deepseek_v32"]["saved"])


def test_an_unknown_kind_of_layer_is_listed_and_not_taken_for_attention():
    config = UNKNOWN | {"layer_types": ["wavelet", "wavelet"]}
    assert "qkv_proj" not in shapes(config)
    assert "'wavelet'" in notes(config)


def test_a_nested_config_takes_its_defaults_and_its_wrappers_settings():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    gemma = workload({"model_type": "gemma3", "torch_dtype": "float16", "text_config": text})
    attention = [row for row in gemma.problems if row["kernel"] == "attention_decode"]
    found = {(row["heads"], row["kv_heads"], row["head_size"], row["dtype"], row.get("window")) for row in attention}
    assert found == {(8, 4, 256, "f16", 1024), (8, 4, 256, "f16", None)}
    deep = workload({"model_type": "omni", "thinker_config": {"text_config": UNKNOWN}})
    assert "outside thinker_config.text_config" in deep.text()


@pytest.mark.parametrize(
    ("model_type", "key", "values"),
    [
        ("gpt_oss", "with_sinks", [1, 1]),
        ("gemma2", "capped", [1, 1]),
        ("llama4_text", "length", [[1024, 8192], [1024, 16384]]),
    ],
)
def test_attention_problems_have_the_models_features(model_type, key, values):
    problems = workload({"model_type": model_type}).problems
    assert [row[key] for row in problems if row["kernel"] == "attention_decode"] == values


@pytest.mark.parametrize("name", [name for name, each in RECORDS.items() if ".experts" in str(each["weights"])])
def test_the_expert_layer_has_the_shapes_that_transformers_builds(name):
    [row] = [row for row in workload(RECORDS[name]["saved"]).problems if row["kernel"] == "moe"]
    rows = row["width"] * (1 if row["gate_order"] == "none" else 2)
    matrices = {(row["experts"], *sorted((size, row["hidden"]))) for size in (rows, row["width"])}
    assert matrices == {shape for shape in gemms(RECORDS[name]["weights"]) if len(shape) == 3}


def test_attention_with_alibi_is_listed():
    bloom = workload(RECORDS["bloom"]["saved"])
    assert "attention_decode" not in {row["kernel"] for row in bloom.problems}
    assert "ALiBi" in bloom.text()


def test_mxfp4_is_only_for_the_experts_and_nested_settings_leave_out_all_that_they_quantise():
    gpt_oss = workload({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}})
    assert {row["n"] for row in gpt_oss.problems if "n" in row} == {5120, 2880, 128, 201088}
    assert [row["weight_type"] for row in gpt_oss.problems if row["kernel"] == "moe"] == ["mxfp4"]
    nested = workload(UNKNOWN | {"quantization_config": {"quantization": {"quant_algo": "FP8"}}})
    assert {row["n"] for row in nested.problems if "n" in row} == {32000}
    assert "o_proj: no built-in kernel reads the quantisation 'modelopt fp8'" in nested.uncovered


def test_ranks_split_the_heads_of_recurrent_layers_and_copy_a_scarce_group():
    assert shapes({"model_type": "qwen3_next"}, 2)["linear attention in_proj_qkvz"] == (6144, 2048)
    assert shapes({"model_type": "mamba2"}, 2)["mamba in_proj"] == (18560 // 2, 4096)
    assert shapes({"model_type": "bamba"}, 2)["mamba in_proj"] == (8192 + 512 + 64, 4096)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.sampled_from(sorted(RECORDS)),
    st.sampled_from([*sorted(ALL_NAMES), "model_type", "text_config", "per_layer_config"]),
    st.sampled_from([None, 0, -1, 1, 7, 0.5, True, False, "", "x", [], [0], [None], [[1]], {}, {"0": 1}]),
)
def test_any_value_in_any_field_gives_layers_or_one_message(name, key, value):
    config = copy.deepcopy(RECORDS[name]["saved"])
    config.get("text_config", config)[key] = value
    with suppress(InputError):
        assert all(min(shape) > 0 for shape in shapes(config).values())
