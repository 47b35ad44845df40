"""This module tunes vLLM's Triton kernel for one problem, and keeps the winners in Triton's cache.

vLLM's own tuner tries nearly two thousand configs. This one tries those that won there, for like numbers of tokens on
Hopper. It then lets the two GEMMs differ, which vLLM's does not.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from kernelctl.files import digest
from kernelctl.kernels.moe.peers.layer import FP8_BLOCK, vllm_module

Config = dict[str, int]
Run = Callable[[Config, Config], None]  # the layer, with a config for each GEMM

TILES = 8  # tried for each height of a block
FINALISTS = 4  # tried for each GEMM alone
_HEIGHTS = (16, 32, 64, 128)
_TILE_KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")
_FP8_SUFFIX = r",dtype=fp8_w8a8,block_shape=\[128,128\]"


class Shape(NamedTuple):
    """A `Shape` is what decides the best config."""

    m: int
    experts: int
    global_experts: int
    top_k: int
    hidden: int
    width: int
    is_fp8: bool


def candidates(shape: Shape) -> list[Config]:
    """Return vLLM's default config, any that it has for these experts, and its commonest winners."""
    fused_moe = vllm_module("fused_moe.fused_moe")
    fp8_options = ("fp8_w8a8", [FP8_BLOCK] * 2) if shape.is_fp8 else (None, None)
    configs = [
        fused_moe.get_default_config(shape.m, shape.experts, shape.width, shape.hidden, shape.top_k, *fp8_options)
    ]
    winners: Counter[tuple[int, ...]] = Counter()
    for sizes, by_tokens in _tuned_files(Path(fused_moe.__file__).with_name("configs"), shape.is_fp8):
        nearest = min(by_tokens, key=lambda tokens: abs(tokens - shape.m))
        if sizes == (shape.experts, shape.width):
            configs.append(by_tokens[nearest])
        winners.update(_tile(each, shape) for tokens, each in by_tokens.items() if nearest / 2 <= tokens <= nearest * 2)
    rows = shape.m * shape.top_k / shape.global_experts
    enough = next((height for height in _HEIGHTS if height >= 1.5 * rows), _HEIGHTS[-1])
    for height in (enough, enough // 2):
        tiles = [tile for tile, _ in winners.most_common() if tile[0] == height][:TILES]
        raster = {"GROUP_SIZE_M": 16 if rows > height else 1}
        configs += [dict(zip(_TILE_KEYS, tile, strict=True)) | raster for tile in tiles]
    distinct = dict.fromkeys((*_tile(config, shape), config["GROUP_SIZE_M"]) for config in configs)
    return [dict(zip((*_TILE_KEYS, "GROUP_SIZE_M"), values, strict=True)) for values in distinct]


def _tile(config: Config, shape: Shape) -> tuple[int, ...]:
    """Return the values of a config that make its tile. In FP8, vLLM cuts K down to one block of scales."""
    cut = config | {"BLOCK_SIZE_K": min(config["BLOCK_SIZE_K"], FP8_BLOCK)} if shape.is_fp8 else config
    return tuple(cut[key] for key in _TILE_KEYS)


@cache
def _tuned_files(folder: Path, is_fp8: bool) -> list[tuple[tuple[int, int], dict[int, Config]]]:
    """Return the experts and width of each of vLLM's files for the H100 and H200, with its config for each size."""
    name = re.compile(rf"E=(\d+),N=(\d+),device_name=NVIDIA_H[12]00\w*{_FP8_SUFFIX if is_fp8 else ''}\.json")
    return [
        (
            (int(found[1]), int(found[2])),
            {int(m): each for m, each in json.loads(path.read_text()).items() if m.isdigit()},
        )
        for path in sorted(folder.iterdir())
        if (found := name.fullmatch(path.name))
    ]


def tuned_configs(shape: Shape, run: Run) -> list[Config]:
    """Return the best configs of the two GEMMs, which are timed only if the cache does not have them."""
    import torch

    triton, configs = import_module("triton"), candidates(shape)
    source = vllm_module("fused_moe.fused_moe").fused_moe_kernel.cache_key
    key = digest(repr((shape, configs, source, triton.__version__, torch.cuda.get_device_name())))
    folder, name = triton.runtime.cache.get_cache_manager(key), "kernelctl_moe.json"
    if not folder.get_file(name):
        folder.put(json.dumps(fastest_pair(configs, _GraphTimer(run))), name)
    best: list[Config] = json.loads(Path(folder.get_file(name)).read_text())
    return best


def fastest_pair(configs: list[Config], time: Callable[[Config, Config], float]) -> list[Config]:
    """Return the fastest config for both GEMMs, and then for each in turn. They share their blocks of rows."""
    times = {(i, i): time(config, config) for i, config in enumerate(configs)}
    ranked = [i for i, _ in sorted(times, key=times.__getitem__)]
    finalists = [i for i in ranked if configs[i]["BLOCK_SIZE_M"] == configs[ranked[0]]["BLOCK_SIZE_M"]][:FINALISTS]
    for varies_up in (False, True):
        up, down = min(times, key=times.__getitem__)
        pairs = [(i, down) if varies_up else (up, i) for i in finalists]
        times |= {pair: time(configs[pair[0]], configs[pair[1]]) for pair in pairs if pair not in times}
    return [configs[i] for i in min(times, key=times.__getitem__)]


class _GraphTimer:
    """This times the whole layer in a CUDA graph, with a cold L2."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._graphs: list[Any] = []  # they share one pool of memory, which lasts only as long as one of them

    def __call__(self, up: Config, down: Config) -> float:
        import torch

        try:
            self._run(up, down)
        except import_module("triton").OutOfResources:
            return float("inf")
        # `torch.cuda.graph` would empty torch's cache, which the graphs of other peers still write to.
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        graph.capture_begin(self._graphs[0].pool() if len(self._graphs) > 1 else None)
        try:
            self._run(up, down)
        finally:
            graph.capture_end()
        return float(import_module("triton.testing").do_bench(graph.replay, warmup=0, rep=5, return_mode="median"))
