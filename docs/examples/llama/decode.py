"""This swaps a Llama's layers for kernelctl's, checks the logits, and times a decode step both ways.

The model has Llama 3 8B's widths, a few of its layers, and random weights. run.sh records, tunes and runs this.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import kernelctl.nn

WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
ROUNDS, REPLAYS = 15, 20
MAX_ERROR_RATIO = 1.25  # the swapped model's error against fp32, over the original's


def prefill(model: torch.nn.Module, tokens: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Cache all but the last token, and return a function that decodes that one each time it is called."""
    length = tokens.shape[1]
    cache = StaticCache(model.config, max_cache_len=length)
    model(tokens[:, :-1], past_key_values=cache, logits_to_keep=1)

    def step() -> torch.Tensor:
        for layer in cache.layers:
            layer.cumulative_length.fill_(length - 1)
        return model(tokens[:, -1:], past_key_values=cache).logits

    return step


def capture(step: Callable[[], torch.Tensor]) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """Return a CUDA graph of the step, and the logits of one replay."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()
    graph.replay()
    return graph, logits


def microseconds(graph: torch.cuda.CUDAGraph) -> float:
    """Return the mean time of one replay."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the rest are queued
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / REPLAYS


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--context", type=int, default=256)
    options = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = LlamaConfig(**WIDTHS, **HEADS, num_hidden_layers=options.layers)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts = [torch.randint(config.vocab_size, (batch, options.context)) for batch in options.batch]
    in_fp32 = copy.deepcopy(model).float()
    exact = [in_fp32(tokens, use_cache=False, logits_to_keep=1).logits for tokens in prompts]
    del in_fp32

    swapped = copy.deepcopy(model)
    print(kernelctl.nn.swap(swapped))
    steps = [[prefill(each, tokens) for tokens in prompts] for each in (model, swapped)]
    before, after = ([capture(step) for step in of_model] for of_model in steps)

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: before -> after the swap")
    for batch, wanted, *pair in zip(options.batch, exact, before, after, strict=True):
        errors = [float((logits - wanted).norm() / wanted.norm()) for _, logits in pair]
        rounds = [[microseconds(graph) for graph, _ in pair] for _ in range(ROUNDS)]
        old, new = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"batch {batch}: step {old:.0f} -> {new:.0f} µs ({old / new:.3f}x), "
            f"error of the logits against fp32 {errors[0]:.2%} -> {errors[1]:.2%}"
        )
        if not errors[1] <= MAX_ERROR_RATIO * errors[0]:
            sys.exit("the swapped model's logits are wrong")


if __name__ == "__main__":
    main()
