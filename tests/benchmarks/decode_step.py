"""This times a transformers model's decode step in a CUDA graph, as it is in bf16 and after `kernelctl.nn.swap`.

    python tests/benchmarks/decode_step.py [--models qwen3-4b qwen3-30b-a3b] [--layers N] [--json FILE]

Weights are random. Every variant decodes the same token from the same static cache, and its logits are compared with
those of the model in fp32: `error` with the original weights, and `own_error` with the weights that the variant has,
which leaves out the rounding to 4 bits. The baseline is the faster of transformers' two ways to run experts in a graph.
"""

import argparse
import copy
import json
import statistics
import time
from pathlib import Path

import torch
import transformers

import kernelctl.nn
from kernelctl import ops

QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
DENSE = {"hidden_size": 2560, "intermediate_size": 9728, "num_key_value_heads": 8, "tie_word_embeddings": True}
EXPERTS = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
# Each model's type and config, and the widths that it is swapped with. Qwen3-30B-A3B has 48 layers.
MODELS = {
    "qwen3-4b": ("qwen3", DENSE | {"num_hidden_layers": 36}, [None, 4]),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        EXPERTS | {"num_key_value_heads": 4, "norm_topk_prob": True, "num_hidden_layers": 8},
        [None],
    ),
}
ROW = (
    "{model}, {layers} layers, batch {batch:2}: {variant:21} {us:6.0f} µs {speedup:6.3f}x, "
    "error {error:.2%}, own {own_error:.2%}"
)
ROUNDS, REPLAYS = 7, 5


def random_model(kind, fields):
    """Return a model in bf16 on the GPU."""
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(kind, **QWEN3 | fields)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prefill(model, batch, context):
    """Return the keys and values of all but the last token of random prompts, and that token."""
    tokens = torch.randint(model.config.vocab_size, (batch, context), device="cuda")
    cache = model(tokens[:, :-1], logits_to_keep=1).past_key_values
    return [(layer.keys, layer.values) for layer in cache.layers], tokens[:, -1:]


def make_step(model, past, token):
    """Return a function that decodes the token from a static cache that it fills, each time from the same state."""
    length = past[0][0].shape[2]
    cache = transformers.StaticCache(model.config, max_cache_len=length + 1)
    for index, (keys, values) in enumerate(past):
        cache.update(keys.to(model.dtype), values.to(model.dtype), index)
    lengths = torch.stack([layer.cumulative_length for layer in cache.layers])
    for layer, own in zip(cache.layers, lengths, strict=True):
        layer.cumulative_length = own  # so that one launch winds them all back

    def step():
        lengths.fill_(length)
        return model(token, past_key_values=cache).logits

    return step


def capture(step):
    """Return a CUDA graph of a step that has run once, and the logits of one replay."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would collect garbage and empty the cache too
        graph.capture_begin()
        logits = step()
        graph.capture_end()
    graph.replay()
    return graph, logits


def microseconds(graph):
    """Return the mean time of one replay."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the rest are queued
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / REPLAYS


def with_same_weights(model):
    return copy.deepcopy(model, {id(each): each for each in (*model.parameters(), *model.buffers())})


def variants_of(model, widths):
    """Return the baselines and the swapped copies, by name."""
    variants = {"torch": model}
    if hasattr(model.config, "num_experts"):
        variants["torch batched_mm"] = with_same_weights(model)
        variants["torch batched_mm"].set_experts_implementation("batched_mm")
    for bits in widths:
        label = f"kernelctl {bits}-bit" if bits else "kernelctl bf16"
        swapped = variants[label] = copy.deepcopy(model)
        if left := kernelctl.nn.swap(swapped, bits=bits).left:
            raise SystemExit(f"some layers were not swapped: {left}")
        variants[f"{label}, sdpa"] = with_same_weights(swapped)  # to show how much of the gain is attention's
        variants[f"{label}, sdpa"].set_attn_implementation("sdpa")
    return variants


def measure(name, options):
    """Yield a row for each batch and variant of one model."""
    kind, fields, widths = MODELS[name]
    model = random_model(kind, fields | ({"num_hidden_layers": options.layers} if options.layers else {}))
    inputs = [prefill(model, batch, options.context) for batch in options.batch]
    in_fp32 = copy.deepcopy(model).float()
    in_fp32.set_experts_implementation("eager")
    exact = [make_step(in_fp32, *each)() for each in inputs]
    if 4 in widths:
        for layer in in_fp32.model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.copy_(ops.dequantize(ops.quantize_weight(layer.weight.bfloat16(), 4)))
        rounded = [make_step(in_fp32, *each)() for each in inputs]
    del in_fp32
    variants = variants_of(model, widths)
    steps = [{label: make_step(variant, *each) for label, variant in variants.items()} for each in inputs]
    for by_label in steps:
        for step in by_label.values():
            step()
    torch.cuda.synchronize()

    for index, (batch, by_label) in enumerate(zip(options.batch, steps, strict=True)):
        graphs = {label: capture(step) for label, step in by_label.items()}
        rounds = [[microseconds(graph) for graph, _ in graphs.values()] for _ in range(ROUNDS)]
        times = dict(zip(graphs, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        baseline = min(us for label, us in times.items() if label.startswith("torch"))
        for label, (_, logits) in graphs.items():
            row = {"model": name, "layers": model.config.num_hidden_layers, "batch": batch, "variant": label}
            own = rounded if "4-bit" in label else exact
            for key, wanted in (("error", exact[index]), ("own_error", own[index])):
                row[key] = round(float((logits - wanted).norm() / wanted.norm()), 5)
            yield row | {"us": round(times[label], 1), "speedup": round(baseline / times[label], 3)}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, help="in place of each model's own number")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--context", type=int, default=512, help="tokens in each request")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()

    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    start, rows = time.monotonic(), []
    for name in options.models:
        for row in measure(name, options):
            rows.append(row)
            print(ROW.format(**row), flush=True)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    print(f"took {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
