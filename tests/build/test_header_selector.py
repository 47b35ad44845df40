"""These tests check that C++ evaluates a fitted selector exactly as Python does."""

import random
import subprocess
from collections import Counter
from dataclasses import replace

from support import H100, TESTS, entry, random_expression, simulated, sizes, small_transpose, write_table
from support.cpp import compile_cpp, fake_libcuda, implementation
from support.fitting import BY_COST, REGION, use_few_problems, waves_clock

from kernelctl.runtime.loading import open_store
from kernelctl.spec.document import DocValue
from kernelctl.spec.expr.parser import SymbolTable
from kernelctl.spec.expr.tree import Undefined
from kernelctl.spec.fitted.program import OPERATIONS, Program
from kernelctl.spec.manifest.model import describe
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.rejection import Rejection
from kernelctl.spec.tables.writer import TableWriter
from kernelctl.spec.workload import resolve_tasks

CARDS = {"NVIDIA H100 80GB HBM3": H100, "NVIDIA H20": replace(H100, name="h20-78sm", sms=78, clusters=(78,))}
LETS = {
    "tiles": "cdiv(m, TILE) * cdiv(n, TILE)",
    "odd": "(m ^ TILE) & (n | ROWS) & 7",
    "slack": "abs(m % TILE - n // ROWS % 5) + min(tiles >> PAD, 3) + (not tiles < resident_clusters(1))",
    "rounds": "sqrt(tiles / sms) + log2(1 + tiles) ** 3 / 500 if several else max(n, ROWS) / max_shared",
    "several": "tiles != 1 and (m >= ROWS or PAD)",
}


def test_cpp_and_python_choose_alike(cli, monkeypatch):
    use_few_problems(monkeypatch, 20)
    params = {"TILE": [16, 32, 64], "ROWS": [4, 8], "PAD": [0, 1]}
    kernel = small_transpose(
        params=params, let=LETS, cost="2 + rounds + (odd + slack) / 50", consider=["PAD or m <= 4000"]
    )
    [result] = simulated.tune(resolve_tasks([str(kernel)], REGION), simulated.SimulatedRunner(waves_clock))
    model, manifest = result.selector, result.case.manifest
    used = {instruction.op for each in model.variant_features for instruction in each.program.instructions}
    assert used == OPERATIONS.keys()
    path = write_table(manifest, [entry(manifest, {"m": m, "n": 256}, PAD=0) for m in (64, "500..600", 30000)])
    TableWriter(manifest, path, H100).add_model(replace(model, neighbour_distance=1.3))
    wrong = model.entries[0].candidate
    write_table(manifest, [entry(manifest, {"m": 1, "n": 1})], rejected=[Rejection({"m": 3, "n": 3}, wrong, "crash")])
    cli("build", kernel, "--tables", "tables", "--out", "bundle")
    sources = [implementation(), *fake_libcuda(), TESTS / "build/select_problems.cpp"]
    compile_cpp("-fsanitize=undefined,address", "-fno-sanitize-recover", *sources, "-o", "select")

    lookup, rng, lines, expected = open_store("transpose", [], "bundle").lookup, random.Random(0), [], []
    for _ in range(1500):
        card, cap = rng.choices(list(CARDS), (4, 1))[0], rng.choice([0, 0, 0, 7, 64])
        m = rng.choice([64, rng.randint(40, 800), *(int(2 ** rng.uniform(1, 15)) for _ in range(4))])
        n = rng.choice([256, int(2 ** rng.uniform(1, 14))])
        case = Case.nominal(manifest, {"m": m, "n": n}, CARDS[card].capped(cap or None))
        choice = next(lookup.selections(replace(case, manifest=lookup.tables.manifest), CARDS[card], cap or None))
        lines.append(f"{card}: {CARDS[card].sms} {cap} {m} {n}")
        expected.append(f"{choice.source} {describe(choice.candidate.config)}")
    done = subprocess.run(
        "./select", input="\n".join(lines), capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
    )
    assert done.stdout.splitlines() == expected, done.stderr
    counts = Counter(line.split()[0] for line in expected)
    assert min(counts[source] for source in ("exact", "predicted", "neighbour", "borrowed", "default")) >= 20, counts
    assert len({line for line in expected if line.startswith("predicted")}) > 1, len(model.entries)
    assert f"predicted {describe(wrong.config)}" not in expected


def test_of_two_models_with_as_many_sms_a_card_borrows_from_the_one_of_its_family(cli):
    manifest, problem = load_manifest(small_transpose()), {"m": 64, "n": 64}
    for gpu, tile in ((H100, 16), (replace(H100, name="h200-132sm"), 32)):
        write_table(manifest, [entry(manifest, problem, gpu=gpu, TILE=tile)])
    cli("build", "kernel", "--tables", "tables", "--out", "bundle")
    compile_cpp(implementation(), *fake_libcuda(), TESTS / "build/select_problems.cpp", "-o", "select")

    for card, tile in {"H200 NVL": 32, "H100 NVL": 16, "GH200 480GB": 16}.items():
        done = subprocess.run("./select", input=f"NVIDIA {card}: 132 0 64 64", capture_output=True, text=True)
        said = cli("lookup", "kernel", *sizes(**problem), "--tables", "tables", "--json", name=f"NVIDIA {card}").json
        assert done.stdout.startswith(f"borrowed TILE={tile} ") and said["config"]["TILE"] == tile


def test_with_no_table_cpp_and_python_choose_alike_by_cost_among_what_compiles(cli):
    kernel = small_transpose(**BY_COST | {"params": BY_COST["params"] | {"TILE": [8, 16, 32, 64]}})
    with (kernel / "transpose.cu").open("a") as source:
        source.write("static_assert(TILE != 8);")
    cli("build", kernel, "--target", "sm90", "--out", "bundle")
    compile_cpp(implementation(), *fake_libcuda(), TESTS / "build/select_problems.cpp", "-o", "select")
    store, rng = open_store("transpose", [], "bundle"), random.Random(1)
    problems = [{name: int(2 ** rng.uniform(0, 15)) for name in "mn"} for _ in range(200)]
    answers = [store.explain(problem, H100, None) for problem in problems]
    lines = "\n".join(f"NVIDIA H100 80GB HBM3: 132 0 {each['m']} {each['n']}" for each in problems)
    done = subprocess.run("./select", input=lines, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"estimate {describe(each['config'])}" for each in answers]
    assert {each["config"]["TILE"] for each in answers} == {16, 32, 64}


def test_a_program_gives_what_the_expression_does_wherever_that_is_defined_and_small():
    rng, names, column = random.Random(2), SymbolTable(), [-3, 0, 1, 2, 7]
    for name in "xyz":
        names.declare(name)
    compared = 0
    for expr in (names.parse(DocValue(random_expression(rng, 3), "test")) for _ in range(400)):
        program = Program({"z": (z := rng.randint(-4, 9))}, {"y": column})
        index, x = program.add(expr.node), rng.randint(-9, 9)
        for y, found in zip(column, program.run({"x": x}, [index])[0], strict=True):
            try:
                wanted = expr({"x": x, "y": y, "z": z})
            except Undefined:
                continue
            if abs(wanted) < 2**40:
                compared += 1
                assert found == wanted, (expr.text, x, y, z)
    assert compared > 1000
