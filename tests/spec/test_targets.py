"""Every architecture is a target, and an sm86 card still runs what was tuned or built for sm80."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from support import TESTS

from kernelctl.compiler.backends import nvrtc
from kernelctl.compiler.cubin import Cubin
from kernelctl.compiler.request import RequestBuilder
from kernelctl.files import KERNELS
from kernelctl.runtime.bundle import INDEX
from kernelctl.spec.manifest.model import Candidate
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import units_of
from kernelctl.spec.target import find_target, target_of, targets

RTX_3090 = {"name": "NVIDIA GeForce RTX 3090", "capability": [8, 6], "sms": 82, "max_shared": 101376}
TABLE = Path("profiles/tables/rtx-3090-82sm/transpose.yaml")
SMALL = ["-p", "m=64", "-p", "n=64"]


def transpose(*lines):
    """Write a kernel with one config and these further keys of its variant, and return its folder."""
    shutil.copytree(TESTS / "kernels/transpose", "transpose", dirs_exist_ok=True)
    path = Path("transpose/kernel.yaml")
    text = path.read_text().replace("[16, 32, 64]", "[32]").replace("[2, 4, 8, 16, 32]", "[8]").replace("[0, 1]", "[1]")
    path.write_text(text + "".join(f"    {line}\n" for line in lines))
    return "./transpose"


def test_every_architecture_that_nvrtc_knows_is_a_target():
    known = nvrtc._bindings().nvrtcGetSupportedArchs()[1]
    assert [target_of(*divmod(number, 10)).name for number in sorted(known)] == list(targets())


@pytest.mark.parametrize("target", targets().values(), ids=targets())
def test_the_limits_on_threads_and_blocks_are_those_of_ptxas(target):
    bounds = [(256, target.threads_per_sm // 256), (32, target.blocks_per_sm)]
    kernels = {f"fits{threads}": (threads, blocks) for threads, blocks in bounds}
    kernels |= {f"over{threads}": (threads, blocks + 1) for threads, blocks in bounds}
    source = "".join(f'extern "C" __global__ void __launch_bounds__{b} {name}() {{}}\n' for name, b in kernels.items())

    log = nvrtc.run(source.encode(), "k.cu", {}, None, nvrtc.options(target, False)).log
    assert {name for name in kernels if f"{name} is out of range" in log} == {"over256", "over32"}


@pytest.mark.parametrize("target", ["sm75", "sm86", "sm87", "sm88", "sm103", "sm110", "sm121"])
def test_built_in_kernels_build_for_the_targets_that_they_claim(target):
    builder, built = RequestBuilder(), 0
    for manifest in (load_manifest(path.parent) for path in KERNELS.glob("*/kernel.yaml")):
        choices = {name: manifest.problem[name].choices[0] for name in manifest.choices}
        for variant in manifest.variants_for(target):
            own = choices | ({"dtype": "f32"} if variant.name in ("ffma", "gemv") else {})
            for unit in units_of(manifest, Candidate(variant, variant.default), own, target):
                assert isinstance(builder.build(unit), Cubin), (manifest.name, variant.name)
                built += 1
    assert bool(built) == (target != "sm75")


def test_a_plus_takes_in_the_later_targets():
    assert load_manifest(transpose("targets: sm_110+")).variants["tiled"].targets == ("sm110", "sm120", "sm121")


@pytest.mark.parametrize(
    ("lines", "usable"),
    [
        ([], ("sm86", "sm80")),
        (["targets: sm80+"], ("sm86", "sm80")),
        (["targets: sm86"], ("sm86",)),
        (["targets: [a100, sm90]"], ("sm80",)),
        (["consider: [target == 'sm80']"], ("sm80",)),
        (["""consider: ['target in ("sm80", "sm86")']"""], ("sm86", "sm80")),
        (["targets: sm90"], ()),
    ],
)
def test_a_manifest_that_names_only_sm80_means_it_for_sm86_cards_too(lines, usable):
    assert load_manifest(transpose(*lines)).usable_targets(find_target("a10").card) == usable


def built_for(cli, *options):
    cli("build", "./transpose", "--check", "--out", "bundle", *options)
    return set(json.loads(Path("bundle", INDEX).read_text())["targets"])


def source(cli, *options):
    answer = json.loads(cli("lookup", "./transpose", *SMALL, "--json", *options, **RTX_3090).stdout)
    assert not answer["stale"]
    return answer["source"]


def test_an_sm86_card_is_tuned_as_sm86_and_a_build_for_sm80_keeps_its_table(cli):
    cli("tune", transpose(), *SMALL, **RTX_3090)
    assert yaml.safe_load(TABLE.read_text())["target"] == "sm86"
    assert built_for(cli, "--target", "sm80") == {"sm80", "sm86"}
    assert source(cli, "--bundle", "bundle") == "exact"


def test_a_table_of_an_sm86_card_that_says_sm80_serves_it_and_stays_so(cli):
    cli("tune", transpose(), *SMALL, "--target", "sm80", **RTX_3090)
    cli("tune", "./transpose", "-p", "m=32", "-p", "n=32", **RTX_3090)
    table = yaml.safe_load(TABLE.read_text())
    assert (table["target"], len(table["entries"])) == ("sm80", 2)
    assert source(cli) == "exact"
    assert built_for(cli, "--target", "sm86") == {"sm80", "sm86"}
    assert built_for(cli) == {"sm80"}
    assert source(cli, "--bundle", "bundle") == "exact"
    assert "tuned as sm80" in cli("tune", "./transpose", *SMALL, "--target", "sm86", status=2, **RTX_3090).stderr
