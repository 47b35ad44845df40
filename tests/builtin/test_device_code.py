"""These tests check what the GEMMs and the quantiser compile to, on every target, with no GPU."""

import itertools
import re

import pytest
from support import H100, entry
from support.disassembly import build, disassemble

from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.space import legal_for_some_size
from kernelctl.spec.target import find_target

MANIFESTS = {name: load_manifest(name) for name in ("gemm", "gemm_fp8", "gemm_grouped", "quantize_fp8")}
INSTRUCTIONS = {
    "wgmma": [r"[HQ]GMMA", "UTMALDG", "UTMASTG", "STSM"],
    "mma": ["HMMA", "LDSM", "LDGSTS"],
    "ffma": ["FFMA", "LDS.128", "LDGSTS"],
    "simt": ["FFMA"],
    "gemv": ["FFMA", r"LDG\S*128", "SHFL"],
    "registers": [r"F2FP\S*E4M3", r"LDG\S*128"],
}
LARGEST = {"TILE_M": 128, "TILE_N": 256, "STAGES": 3, "CLUSTER_M": 2}
BUILDS = [
    *(
        (name, v.name, target, {})
        for name, m in MANIFESTS.items()
        for v in m.variants.values()
        for target in ("sm80", "sm89", "sm90", "sm100", "sm120")
        if target in v.targets
    ),
    *((name, "wgmma", "sm90", LARGEST) for name in ("gemm", "gemm_fp8", "gemm_grouped")),
    ("gemm", "wgmma", "sm90", {"TILE_M": 128, "TILE_N": 128, "STAGES": 4, "PINGPONG": 1, "dtype": "f16"}),
    ("gemm", "wgmma", "sm90", LARGEST | {"layout": "tn"}),
    ("gemm", "wgmma", "sm90", LARGEST | {"dtype": "tf32"}),
    ("gemm", "wgmma_swapped", "sm90", {"layout": "nn"}),
    ("gemm", "wgmma_swapped", "sm90", {"TILE_M": 224, "TILE_N": 128, "STAGES": 4, "CLUSTER_M": 2}),
    ("gemm", "mma", "sm80", {"layout": "tn"}),
    ("gemm", "mma", "sm80", {"layout": "nn", "dtype": "tf32"}),
    ("gemm", "simt", "sm80", {"TILE_M": 128, "TILE_N": 128, "layout": "tt", "dtype": "f32"}),
    ("gemm", "gemv", "sm90", {"TILE_M": 1, "layout": "nn"}),
    ("gemm", "gemv", "sm90", {"TILE_M": 8, "TILE_N": 32, "WARPS": 16}),
    ("gemm", "wgmma", "sm90", LARGEST | {"TILE_M": 256, "TILE_N": 160}),
    ("gemm", "wgmma_swapped", "sm90", LARGEST | {"TILE_M": 160}),
    ("gemm_fp8", "wgmma_stream_k", "sm90", {"TILE_N": 128}),
    ("gemm_fp8", "wgmma", "sm90", {"TILE_M": 128, "TILE_N": 192, "STAGES": 3}),
    ("gemm_fp8", "wgmma_swapped", "sm90", {"TILE_M": 112, "TILE_N": 128, "STAGES": 6, "CLUSTER_M": 2}),
    ("gemm_grouped", "wgmma", "sm90", {"layout": "offsets", "dtype": "bf16"}),
    ("gemm_grouped", "wgmma_swapped", "sm90", {"layout": "masked"}),
]


@pytest.mark.parametrize(("kernel", "variant", "target", "values"), BUILDS, ids=str)
def test_it_uses_the_intended_instructions_with_no_spills_or_notes(kernel, variant, target, values, request):
    if (kernel, variant, values) == ("gemm_fp8", "wgmma_stream_k", {}):
        request.applymarker(pytest.mark.xfail(reason="its wide tiles spill between their main loops", strict=True))
    manifest = MANIFESTS[kernel]
    choices = {name: value for name, value in values.items() if name in manifest.problem}
    config = {name: value for name, value in values.items() if name not in choices}
    choices |= {"dtype": "f32"} if variant in ("ffma", "gemv") else {}
    chosen = entry(manifest, dict.fromkeys(manifest.sizes, 128) | choices, variant, **config)
    cubin = build(manifest, chosen.candidate, chosen.problem, target)
    assert (cubin.resources.spill_bytes, cubin.resources.stack_bytes, cubin.resources.notes) == (0, 0, ())
    sass = disassemble(cubin)
    missing = [pattern for pattern in INSTRUCTIONS[variant.partition("_")[0]] if not re.search(pattern, sass)]
    assert missing == ["STSM"] * (variant == "wgmma" and values.get("dtype") == "tf32")  # which moves 16-bit elements
    assert ("MULTICAST" in sass) == (
        chosen.candidate.config.get("CLUSTER_M", 1) * chosen.candidate.config.get("CLUSTER_N", 1) > 1
    )


def legal(gpu, variant, *params):
    candidates = legal_for_some_size(MANIFESTS["gemm"], {"dtype": "bf16", "layout": "nt"}, gpu)
    return {tuple(c.config[name] for name in params) for c in candidates if c.variant.name == variant}


def test_the_gemm_has_the_usual_hopper_tiles_and_clusters():
    usual = itertools.product((64, 128), (16, 32, 64, 128, 256), (1, 2), (1, 2))
    wanted = {(m, n, cm, cn) for m, n, cm, cn in usual if (cm == 1 or m >= 128) and (cn == 1 or n >= 128)}
    assert len(wanted) == 21
    assert wanted | {(256, 128, 2, 2)} <= legal(H100, "wgmma", "TILE_M", "TILE_N", "CLUSTER_M", "CLUSTER_N")


@pytest.mark.parametrize("target", ["sm80", "sm89", "sm100", "sm120"])
def test_the_gemm_has_the_usual_portable_tiles(target):
    gpu = find_target(target).card
    tiles = [(32, 128, 32, 32), (64, 128, 32, 64), (128, 128, 64, 32)]
    wanted = {(*tile, 128, stages, split) for tile in tiles for stages in (2, 3, 4) for split in range(1, 8)}
    fitting = {each for each in wanted if each[5] * 128 * (each[0] + each[1]) <= gpu.max_shared}
    assert fitting <= legal(gpu, "mma", "TILE_M", "TILE_N", "WARP_M", "WARP_N", "K_BYTES", "STAGES", "SPLIT_K")
    assert set(itertools.product((64, 128, 256), repeat=2)) - legal(gpu, "mma", "TILE_M", "TILE_N") == {(256, 256)}
