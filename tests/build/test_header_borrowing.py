"""These tests check that a bundle borrows the configs that compiling Python does, in Python and in C++."""

import random
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import H100, TESTS, entry, simulated, small_transpose, write_table
from support.cpp import compile_cpp, fake_libcuda, implementation
from support.fitting import REGION, use_few_problems, waves_clock

from kernelctl.cli import main
from kernelctl.runtime.loading import open_store
from kernelctl.spec.manifest.model import describe
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.manifest.specialize import for_text
from kernelctl.spec.tables import folders
from kernelctl.spec.tables.rejection import Rejection
from kernelctl.spec.workload import resolve_tasks

H20 = replace(H100, name="h20-78sm", sms=78, clusters=(78,))
CARDS = {
    "H100 80GB HBM3": H100,
    "H20": H20,
    "H800 PCIe": replace(H100, name="h800-pcie-114sm", sms=114, clusters=(114,)),
}
# The specialised kernel has a size that the plain one lacks, and lacks one of its tiles.
HOOK = """
def specialize(text, manifest):
    manifest["problem"]["extra"] = {"type": "int", "default": 1, "selects": False}
    manifest["variants"]["tiled"]["params"]["TILE"] = [16, 32]
    return manifest | {"name": "special", "key": "special"}
"""


@pytest.fixture
def plain():
    problem = {"m": "int", "n": "int", "other": {"type": [0, 1], "borrows": True}}
    kernel = small_transpose(
        top={"problem": problem, "specialize": {"key": "form", "hook": "hook.py:specialize"}},
        params={"TILE": [16, 32, 64], "ROWS": [4, 8, 16], "PAD": [0, 1]},
        require=["ROWS < 16 or not other"],
    )
    (kernel / "hook.py").write_text(HOOK)
    return load_manifest(kernel)


def choice(store, gpu=H100, cap=None, **problem):
    found = store.explain(entry(store.manifest, problem).problem, gpu, cap)
    return f"{found['source']} {describe(found['config'])}"


@pytest.mark.filterwarnings("ignore:.*using a config")
@pytest.mark.parametrize(("text", "other"), [(None, 1), ("special", 0), ("special", 1)])
def test_cpp_and_a_bundle_choose_as_compiling_python_does(cli, monkeypatch, plain, text, other):
    use_few_problems(monkeypatch)
    simulated.tune(resolve_tasks(["kernel"], REGION), simulated.SimulatedRunner(waves_clock))
    manifest = for_text(plain, text) if text else plain
    lent = {64: {"PAD": 0}, "500..600": {"ROWS": 16}, 30000: {"TILE": 64}, 60000: {"ROWS": 4, "PAD": 0}}
    write_table(plain, [entry(plain, {"m": m, "n": 256}, **config) for m, config in lent.items()])
    wrong = entry(plain, {"m": 200, "n": 256}, gpu=H20, TILE=16, ROWS=4, PAD=0)
    rejected = [Rejection(wrong.problem | {"m": 3}, wrong.candidate, "crash")]
    write_table(plain, [wrong, entry(plain, {"m": 2000, "n": 256}, gpu=H20, TILE=16)], rejected=rejected)
    write_table(manifest, [entry(manifest, {"m": m, "n": 256, "other": other}, TILE=16) for m in (100, 20000)])
    if text:
        write_table(plain, [entry(plain, {"m": m, "n": 256, "other": 1}, ROWS=4) for m in (200, 40000)])
    cli("build", "kernel", "--tables", "tables", "--out", "bundle")
    source = (TESTS / "build/select_problems.cpp").read_text().replace("transpose_", f"{manifest.name}_")
    Path("select.cpp").write_text(source.replace("_args args;", f"_args args;\n    args.other = {other};"))
    compile_cpp(implementation(), *fake_libcuda(), "select.cpp", "-o", "select")

    compiling, bundled = open_store("kernel", ["tables"], None, text), open_store(manifest.name, [], "bundle")
    rng, lines, expected = random.Random(0), [], []
    for _ in range(600):
        card, cap = rng.choices(list(CARDS), (3, 1, 1))[0], rng.choice([0, 0, 0, 64])
        m = rng.choice([rng.choice([64, 100, 200, 550, 20000]), rng.randint(9000, 99000), int(2 ** rng.uniform(1, 14))])
        n = rng.choice([256, 256, int(2 ** rng.uniform(1, 14))])
        found = [choice(store, CARDS[card], cap or None, m=m, n=n, other=other) for store in (compiling, bundled)]
        assert found[0] == found[1], (card, cap, m, n)
        lines.append(f"NVIDIA {card}: {CARDS[card].sms} {cap} {m} {n}")
        expected.append(found[0])
    done = subprocess.run("./select", input="\n".join(lines), capture_output=True, text=True)
    assert done.stdout.splitlines() == expected, done.stderr
    counts = Counter(line.split()[0] for line in expected)
    assert min(counts[source] for source in ("exact", "neighbour", "borrowed", "default")) >= 5, counts
    assert len({line for line in expected if line.startswith("borrowed")}) >= 3


def test_the_plain_kernels_selector_comes_before_a_neighbour_however_near(monkeypatch, plain):
    use_few_problems(monkeypatch)
    simulated.tune(resolve_tasks(["kernel"], REGION), simulated.SimulatedRunner(waves_clock))
    special = for_text(plain, "special")
    write_table(special, [entry(special, {"m": m, "n": 256}) for m in (100, 20000)])
    store = open_store("kernel", ["tables"], None, "special")
    assert [choice(store, m=m, n=256).split()[0] for m in (100, 101, 19999)] == ["exact", "borrowed", "neighbour"]


def test_a_bundle_borrows_only_for_the_choices_of_a_workload_or_of_the_users_tables(monkeypatch, plain):
    tuned = [entry(plain, {"m": 4000, "n": 64}, TILE=64), entry(plain, {"m": 8, "n": 64, "other": 1}, TILE=16)]
    write_table(plain, tuned)
    Path("workload.yaml").write_text("- {kernel: kernel, m: 8, n: 64, other: 1}")

    def source(*options):
        done = CliRunner().invoke(main, ["build", "kernel", "--tables", "tables", "--out", "bundle", *options])
        assert done.exit_code == 0, done.output
        return choice(open_store("transpose", [], "bundle"), m=4000, n=64, other=1).split()[0]

    assert source() == "borrowed"
    monkeypatch.setattr(folders, "SHIPPED", Path("tables/h100-80gb-hbm3-132sm"))
    assert [source(), source("--workload", "workload.yaml")] == ["default", "borrowed"]


def test_a_bundle_borrows_nothing_for_choices_that_have_a_selector_on_every_gpu_model(cli, monkeypatch, plain):
    use_few_problems(monkeypatch)
    simulated.tune(resolve_tasks(["kernel"], [*REGION, "other=1"]), simulated.SimulatedRunner(waves_clock))
    write_table(plain, [entry(plain, {"m": 60000, "n": 64}, TILE=64)])
    cli("build", "kernel", "--tables", "tables", "--out", "bundle")
    stores = open_store("kernel", ["tables"], None), open_store("transpose", [], "bundle")
    assert [choice(store, m=60000, n=64, other=1).split()[0] for store in stores] == ["borrowed", "default"]

    write_table(plain, [entry(plain, {"m": 60000, "n": 64}, gpu=H20, TILE=64)])
    cli("build", "kernel", "--tables", "tables", "--out", "bundle")
    assert choice(open_store("transpose", [], "bundle"), H20, m=60000, n=64, other=1).startswith("borrowed TILE=64")


def test_a_borrowed_config_that_does_not_compile_is_left_out_of_a_bundle(cli, plain):
    with Path("kernel/transpose.cu").open("a") as source:
        source.write("static_assert(!other || TILE != 64);")
    write_table(plain, [entry(plain, {"m": m, "n": 64}, TILE=tile) for m, tile in ((4000, 64), (100, 16))])
    Path("workload.yaml").write_text("- {kernel: kernel, m: 8, n: 64, other: 1}")
    cli("build", "kernel", "--tables", "tables", "--workload", "workload.yaml", "--out", "bundle")
    with pytest.warns(RuntimeWarning, match="passing over"):
        assert choice(open_store("transpose", [], "bundle"), m=4000, n=64, other=1).startswith("borrowed TILE=16 ")
