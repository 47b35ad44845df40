"""These tests cover `kernelctl workload --model`."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import TESTS

from kernelctl.cli import main
from kernelctl.spec import yaml_text
from kernelctl.spec.workload import resolve_tasks

LLAMA, DEEPSEEK = (json.loads((TESTS / f"models/{name}.json").read_text()) for name in ("llama-3-8b", "deepseek-v3"))
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": None}
QWEN = LLAMA | {"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False, "max_window_layers": 28}
QWEN_MOE = QWEN | {"model_type": "qwen3_moe", "hidden_size": 2048, "head_dim": 128, "num_key_value_heads": 4}
QWEN_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "mlp_only_layers": []}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel", "group_size": None}


def invoke(config, *options):
    Path("config.json").write_text(json.dumps(config))
    return CliRunner().invoke(main, ["workload", "--model", ".", "-o", "w.yaml", *options], catch_exceptions=False)


class Derived:
    def __init__(self, config, options=""):
        result = invoke(config, *options.split())
        assert result.exit_code == 0, result.output
        self.uncovered, self.tasks = result.stderr, resolve_tasks(["w.yaml"])

    def __call__(self, kernel, keys="n k"):
        return values(self.tasks, kernel, keys)


def values(tasks, kernel, keys):
    return {tuple(task.problem[key] for key in keys.split()) for task in tasks if task.manifest.name == kernel}


def quantized(config, **settings):
    return config | {"quantization_config": settings}


def compressed(config, weights, **others):
    return quantized(config, quant_method="compressed-tensors", config_groups={"all": {"weights": weights, **others}})


def test_llama_gives_the_shapes_of_the_gemm_workload_and_its_head():
    shipped = values(resolve_tasks(["gemm"]), "gemm", "m n k") - {(8192, 8192, 8192)}
    assert Derived(LLAMA, "--batch 8")("gemm", "m n k") == shipped | {(8, 128256, 4096)}


def test_ranks_split_columns_then_rows_and_share_a_scarce_kv_head():
    two = Derived(LLAMA, "--tp 2 --kv fp8")
    assert two("gemm") == {(3072, 4096), (4096, 2048), (14336, 4096), (4096, 7168), (64128, 4096)}
    assert two("attention_decode", "heads kv_heads head_size kv") == {(16, 4, 128, "fp8")}
    sixteen = Derived(LLAMA, "--tp 16")
    assert sixteen("attention_decode", "heads kv_heads") == {(2, 1)}
    assert (512, 4096) in sixteen("gemm")


def test_deepseek_gives_the_shapes_of_the_fp8_and_grouped_workloads():
    whole = Derived(DEEPSEEK)
    assert whole("gemm_fp8") == values(resolve_tasks(["fp8"]), "gemm_fp8", "n k") | {(36864, 7168), (7168, 18432)}
    assert whole("gemm") == {(256, 7168), (129280, 7168)}
    assert "latent attention" in whole.uncovered
    spread = Derived(DEEPSEEK, "--tp 8 --expert-parallel --expert-layout masked --tokens 512")
    keys = "layout dtype groups m n k"
    assert len(spread("gemm_grouped", keys) & values(resolve_tasks(["grouped"]), "gemm_grouped", keys)) == 2
    assert (512, 2048) in spread("quantize_fp8", "m k")


def test_the_models_give_the_problems_of_the_moe_workload():
    gpt_oss = quantized({"model_type": "gpt_oss", "num_local_experts": 32}, quant_method="mxfp4")
    models = [
        (QWEN_MOE, ""),
        (MIXTRAL, ""),
        (DEEPSEEK, "--tp 8"),
        (DEEPSEEK, "--tp 8 --expert-parallel"),
        (gpt_oss, ""),
    ]
    models.append((quantized(QWEN_MOE, quant_method="fp8", weight_block_size=[128, 128]), ""))
    models.append((quantized(QWEN_MOE, quant_method="gptq", bits=4, group_size=128), ""))
    suite = resolve_tasks(["moe"])
    keys = " ".join(suite[0].problem)
    derived = [Derived(config, f"{options} --tokens 1,8,64,512,4096") for config, options in models]
    assert set().union(*(each("moe", keys) for each in derived)) == values(suite, "moe", keys)


def test_experts_are_written_in_each_layout_that_is_asked_for_and_can_run_them():
    def layouts(config, options=""):
        derived = Derived(config, options)
        assert "grouped" not in derived.uncovered
        return {layout for (layout,) in derived("gemm_grouped", "layout")}, bool(derived("moe", ""))

    assert layouts(MIXTRAL) == ({"contiguous"}, True)
    assert layouts(MIXTRAL, "--expert-layout fused") == (set(), True)
    assert layouts(DEEPSEEK, "--expert-layout masked --expert-layout offsets") == ({"masked", "offsets"}, False)
    assert layouts(quantized(MIXTRAL, quant_method="awq", bits=4)) == (set(), True)


@pytest.mark.parametrize(
    ("config", "keys", "expected"),
    [
        ({"model_type": "nemotron_h", "moe_intermediate_size": 1856}, "activation gate_order", ("relu2", "none")),
        ({"model_type": "llama4_text"}, "top_k weight_on_input", (1, 1)),
        ({"model_type": "minimax_m3_vl_text"}, "activation gate_order", ("swiglu_oai", "gate_first")),
        ({"model_type": "longcat_flash"}, "experts global_experts", (256, 768)),
        (quantized({"model_type": "gpt_oss", "intermediate_size": 720}, quant_method="mxfp4"), "width", (384,)),
        (quantized(MIXTRAL, quant_method="awq", bits=4, group_size=64), "weight_type group zeros", ("int4", 64, 1)),
        (quantized(MIXTRAL, quant_method="gptq", bits=3), "weight_type", ("int4",)),
        (compressed(MIXTRAL, INT8, input_activations=INT8), "weight_type", ("int8",)),
        (compressed(MIXTRAL, INT8), "weight_type group zeros", ("int8", 128, 0)),
        (compressed(MIXTRAL, {"num_bits": 4, "group_size": 32}), "weight_type group", ("int4", 32)),
        (compressed(MIXTRAL, INT8 | {"type": "float"}), "weight_type per_channel", ("fp8", 1)),
        (compressed(MIXTRAL, {"type": "float", "block_structure": "128x128"}), "weight_type per_channel", ("fp8", 0)),
    ],
)
def test_experts_keep_their_models_features_and_format(config, keys, expected):
    options = "--tp 2 --expert-parallel" if "global_experts" in keys else "--tp 2"
    assert Derived(config, options)("moe", keys) == {expected}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (QWEN_MOE, (128, 8, "bf16", "softmax", 0, 1, 1)),
        (DEEPSEEK, (256, 8, "f32", "sigmoid", 1, 8, 4)),
        (
            DEEPSEEK | {"model_type": "novel", "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
            (256, 8, "bf16", "sigmoid", 1, 1, 1),
        ),
        (DEEPSEEK | {"model_type": "deepseek_v2", "n_group": 8, "topk_group": 3}, (256, 8, "f32", "softmax", 0, 1, 1)),
        ({"model_type": "deepseek_v4"}, (256, 6, "bf16", "sqrtsoftplus", 1, 1, 1)),
        ({"model_type": "lfm2_moe", "use_expert_bias": False}, (32, 4, "bf16", "sigmoid", 0, 1, 1)),
    ],
)
def test_routing_is_the_models_own_and_covers_all_ranks_experts(config, expected):
    derived = Derived(config, "--tp 2 --expert-parallel")
    assert derived("moe_route", "experts top_k dtype scoring biased groups top_groups") == {expected}


def test_experts_are_sliced_and_see_their_share_of_the_tokens():
    mixtral = Derived(MIXTRAL, "--tp 2 --tokens 128 --expert-layout contiguous")
    assert mixtral("gemm_grouped", "dtype groups m n k") == {("bf16", 8, 32, 14336, 4096), ("bf16", 8, 32, 4096, 7168)}
    assert mixtral("gemm") == {(3072, 4096), (4096, 2048), (8, 4096), (64128, 4096)}
    qwen = Derived(QWEN_MOE, "--tokens 1 --expert-layout offsets")
    assert qwen("gemm_grouped", "groups m n k") == {(128, 1, 1536, 2048), (128, 1, 2048, 768)}
    assert qwen("gemm") == {(5120, 2048), (2048, 4096), (128, 2048), (128256, 2048)}


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        (QWEN, {0}),
        (LLAMA | {"sliding_window": 4096}, {0}),
        (QWEN | {"use_sliding_window": True}, {0, 4096}),
        (LLAMA | {"model_type": "mistral", "sliding_window": 4096}, {4096}),
        ({"model_type": "llava", "text_config": LLAMA}, {0}),
    ],
)
def test_a_window_counts_only_where_it_is_used(config, windows):
    assert Derived(config)("attention_decode", "window") == {(window,) for window in windows}


@pytest.mark.parametrize(
    ("settings", "packing"),
    [
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "desc_act": True}, (4096, 0, 128, 0, 1)),
        ({"quant_method": "awq", "bits": 4.0, "group_size": 64, "version": "GEMM"}, (0, 4096, 64, 1, 0)),
    ],
)
def test_quantised_weights_keep_their_format_and_the_head_stays_plain(settings, packing):
    derived = Derived(quantized(LLAMA | {"torch_dtype": "float16"}, **settings))
    assert (6144, "f16", *packing) in derived("gemm_quant", "n dtype rows8 rows4 group zeros permuted")
    assert derived("gemm") == {(128256, 4096)}


@pytest.mark.parametrize(
    ("config", "options", "absent", "reason"),
    [
        (LLAMA | {"head_dim": 72}, "", "attention_decode", "attention_decode has no head_size=72"),
        (LLAMA | {"num_attention_heads": 64, "num_key_value_heads": 1}, "", "attention_decode", "1 to 32 query heads"),
        (
            MIXTRAL | {"torch_dtype": "float16"},
            "--expert-layout masked",
            "gemm_grouped",
            "gemm_grouped has no dtype=f16",
        ),
        (quantized(MIXTRAL, quant_method="awq", bits=4), "--expert-layout masked", "gemm_grouped", "only bf16 or"),
        (quantized(MIXTRAL, quant_method="gptq", bits=4, desc_act=True), "", "moe", "an activation order"),
        (compressed(MIXTRAL, {"type": "float", "num_bits": 4, "group_size": 16}), "", "moe", "this 4-bit scheme"),
        ({"model_type": "deepseek_v4"}, "", "moe", "activation=silu clamped at 10"),
        ({"model_type": "phimoe"}, "", "moe_route", "in a way of its own"),
        (
            quantized(LLAMA, quant_method="fp8", weight_block_size=[64, 64]),
            "",
            "gemm_fp8",
            "a scale for each 128 x 128",
        ),
        (quantized(LLAMA, quant_method="bits\nandbytes"), "", "gemm_quant", "quantisation 'bits\\nandbytes'"),
        (DEEPSEEK, "--tp 32", "moe", "share of 64 cuts through"),
    ],
)
def test_what_no_kernel_runs_is_listed_and_left_out(config, options, absent, reason):
    derived = Derived(config, options)
    assert not derived(absent, "")
    assert reason in derived.uncovered
    assert reason in Path("w.yaml").read_text()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ([], "", "expected a mapping"),
        (LLAMA | {"model_type": "xlstm"}, "", "model_type: xlstm cannot be read"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "", "cannot be read as a decoder"),
        ({"model_type": "llava"}, "", "text_config: expected the language model's config"),
        ({"name": "a package"}, "", "hidden_size: expected a whole number"),
        (LLAMA | {"num_hidden_layers": 10**9}, "", "at most 1024 layers"),
        (LLAMA | {"hidden_size": None}, "", "hidden_size: expected a whole number"),
        (LLAMA | {"num_key_value_heads": 0}, "", "num_key_value_heads: expected a whole number"),
        (LLAMA | {"num_key_value_heads": 5}, "", "does not divide"),
        (LLAMA | {"intermediate_size": True}, "", "intermediate_size"),
        (quantized(LLAMA, quant_method="gptq", bits=7), "", "quantization_config.bits"),
        (quantized(LLAMA, quant_method="gptq", bits=4, sym="false"), "", "sym: expected true or false"),
        (MIXTRAL | {"num_local_experts": 0}, "", "num_local_experts: expected a whole number of at least 1"),
        (LLAMA, "--tp 3", "32 cannot be split among 3 ranks"),
        (LLAMA, "--tokens 1,0", "--tokens: expected a whole number"),
        (LLAMA, "--expert-parallel", "has no experts"),
    ],
)
def test_a_bad_config_gets_one_message(config, options, message):
    result = invoke(config, *options.split())
    assert (result.exit_code, Path("w.yaml").exists()) == (2, False)
    assert message in result.stderr


def test_other_layers_follow_the_formats_of_compressed_tensors():
    asymmetric = Derived(compressed(LLAMA, INT8, input_activations=INT8 | {"symmetric": False}))
    assert (
        asymmetric("gemm_w8a8", "q_dtype zero_points")
        == asymmetric("quantize_w8a8", "q_dtype zero_points")
        == {("i8", 1)}
    )
    packed = Derived(compressed(LLAMA, {"num_bits": 4, "group_size": 64, "symmetric": False, "actorder": "group"}))
    assert (6144, 4096, 64, 1, 1) in packed("gemm_quant", "n rows4 group zeros permuted")


def test_json_lists_the_same_problems_and_what_is_not_covered():
    listed = json.loads(invoke(DEEPSEEK, "--json").stdout)
    assert listed["problems"] == yaml_text.load(Path("w.yaml"))
    assert "latent attention" in listed["uncovered"][-1]


def test_numbers_may_be_written_as_text():
    as_text = json.loads(json.dumps(DEEPSEEK), parse_int=str)
    assert Derived(as_text)("gemm_fp8") == Derived(DEEPSEEK)("gemm_fp8") != set()


def test_quantisation_that_is_not_followed_is_never_passed_over_in_silence():
    awq = {"quant_method": "awq", "bits": 4}
    assert "exceptions" not in Derived(quantized(LLAMA, **awq, modules_to_not_convert=["lm_head"])).uncovered
    assert "exceptions" in Derived(quantized(LLAMA, **awq, modules_to_not_convert=["o_proj"])).uncovered
    assert "of lm_head" in Derived(quantized(LLAMA, **awq, lm_head=True)).uncovered
    Path("quantize_config.json").write_text("{}")
    assert "quantize_config.json" in Derived(LLAMA).uncovered
