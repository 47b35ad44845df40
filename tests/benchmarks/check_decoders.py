"""This script checks `workload --model` against the decoders that `record_decoders.py` recorded.

    PYTHONPATH=tests python tests/benchmarks/check_decoders.py decoders.jsonl [--update]

Each config is read as transformers saves it, and as it was written, with its defaults left out. The script prints every
type that does not match, and fails if a layer is wrong, or is missing with no note. For a new release of transformers,
`--update` first rewrites the package's defaults.json and the suite's sample.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

from support import TESTS
from support.decoders import compare

from kernelctl.adopt.models import config, fields

OUTCOMES = ["match", "listed", "refused", "wrong"]
SAMPLE = """
    afmoe bert bloom dbrx deepseek_v32 ernie4_5_moe falcon falcon_h1 gemma2 gemma3 gemma4_unified_text glm4_moe gpt2
    gpt_bigcode gpt_neo gpt_oss jamba kimi_linear lfm2 lfm2_moe llama4 longcat_flash mamba mamba2 mimo_v2_flash mistral
    nemotron_h opt phi3 qwen2_moe qwen3_5_moe qwen3_next qwen3_vl starcoder2 whisper
"""
# The config classes apply these when the field is left out, without declaring them.
UNDECLARED = {
    "gemma4_text": {"global_head_dim": 512},
    "gemma4_unified_text": {"global_head_dim": 512},
    "dots3_note_text": {"swa_kv_lora_rank": 1024, "swa_num_attention_heads": 64, "swa_qk_nope_head_dim": 192},
}
# transformers builds these variants, but they cannot run: Helium's o_proj ignores head_dim.
BROKEN = [("helium", '{"head_dim": 256}')]


def defaults_of(record, text):
    """Return the default of each field that is read, and the kinds of layers that the type has when none are stated."""
    defaults = {key: value for key, value in record["declared"].items() if key in fields.ALL_NAMES}
    defaults = {key: value for key, value in defaults.items() if value is not None or key == "sliding_window"}
    for name in fields.ALL_NAMES:
        parent, _, key = name.partition(".")
        if key and key in text.get(parent, {}):
            defaults.setdefault(parent, {})[key] = text[parent][key]
    for key in ("block_types", "attention_layers", "mlp_only_layers", "moe_intermediate_size"):
        if isinstance(text.get(key), list) and text[key]:
            defaults[key] = text[key]
    if "kv_lora_rank" in text and "no_rope_layers" in text:
        defaults["no_rope_layers"] = text["no_rope_layers"]
    if (kinds := text.get("layer_types") or text.get("layers_block_type")) and set(kinds) != {"full_attention"}:
        period = next(size for size in range(1, len(kinds) + 1) if kinds[size:-1] == kinds[: -size - 1])
        defaults["usual_layer_types"] = [kind.removesuffix("_attention") for kind in kinds[: max(period, 1)]]
        defaults["usual_layer_types"] += [kinds[-1].removesuffix("_attention")] * (kinds[-1] not in kinds[:period])
    elif kinds:
        defaults["usual_layer_types"] = ["full"]
    if dense := (text.get("mlp_layer_types") or []).count("dense"):
        defaults["usual_dense_layers"] = dense
    return defaults | UNDECLARED.get(text["model_type"], {})


def update(records):
    """Rewrite defaults.json and the suite's sample."""
    defaults = {}
    for record in records:
        if record["variant"] == "default":
            text = record["saved"].get("text_config") or record["saved"]
            if record["causal"] or not (record["saved"].get("is_encoder_decoder") or text.get("is_encoder_decoder")):
                if text is not record["saved"] and text["model_type"] != record["type"]:
                    defaults[record["type"]] = text["model_type"]
                    defaults.setdefault(text["model_type"], defaults_of(record, text))
                else:
                    defaults[record["type"]] = defaults_of(record, text)
    lines = [f"{json.dumps(name)}: {json.dumps(value, sort_keys=True)}" for name, value in sorted(defaults.items())]
    config.DEFAULTS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    sample = {each["type"]: each for each in records if each["variant"] in ("default", "resized")}
    kept = ("type", "written", "saved", "weights", "attention", "windows")
    lines = [json.dumps({key: sample[name][key] for key in kept}) + "\n" for name in SAMPLE.split()]
    (TESTS / "models/decoders.jsonl").write_text("".join(lines))


def main():
    records = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    for record in records:
        if "error" in record:
            print(f"not built {record['type']}: {record['error']}")
    records = [
        record for record in records if "error" not in record and (record["type"], record["variant"]) not in BROKEN
    ]
    if "--update" in sys.argv:
        update(records)
    results, totals = defaultdict(list), Counter()
    for record in records:
        # A wrapper's own default for its language model is not kept, since every saved config states it.
        is_stated = "text_config" in record["written"] or "text_config" not in record["saved"]
        for form in ("saved", "written") if is_stated else ("saved",):
            outcome, details = compare(record[form], record)
            results[record["causal"], record["type"]].append((outcome, f"({record['variant']}, {form}) {details}"))
            totals[outcome] += 1
    counts = {True: Counter(), False: Counter()}
    for (is_causal, name), found in results.items():
        counts[is_causal][found[0][0]] += 1
        for outcome in OUTCOMES[1:]:
            if details := [text for each, text in found if each == outcome]:
                print(f"{outcome} {name}, {len(details)} of {len(found)}: {details[0]}")
    print(f"Causal language models, by default: {dict(counts[True])}")
    print(f"Language models inside other multimodal models, by default: {dict(counts[False])}")
    unknown = Counter(
        compare((record["saved"].get("text_config") or record["saved"]) | {"model_type": "unknown"}, record)[0]
        for record in records
        if record["causal"] and record["variant"] == "default"
    )
    print(f"Causal language models from their fields alone, with the type hidden: {dict(unknown)}")
    print(f"All configs: {dict(totals)}")
    return totals["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main())
