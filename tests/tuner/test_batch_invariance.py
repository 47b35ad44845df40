"""`tune --batch-invariant`: a row's bits do not depend on the batch that it comes in."""

import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import (
    H100,
    ROW_SUMS,
    TRANSPOSE,
    copy_kernel,
    edit,
    entry,
    simulated,
    sizes,
    small_transpose,
    to_device,
    to_host,
    write_table,
)
from support.gpu_checks import case_here

import kernelctl
from kernelctl.compiler.pool import CompilerPool
from kernelctl.errors import InputError, KernelctlError
from kernelctl.runtime.loading import open_store
from kernelctl.spec.manifest.hooks import call_hook, constants
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import IllegalConfig, make_plan
from kernelctl.spec.space import legal_for_some_size
from kernelctl.spec.workload import resolve_tasks

TABLE = Path("tables", H100.name, "row_sums.yaml")


def splitting_pays_when_small(case, build):
    splits = build.plan.steps[0].grid[1]
    return 20 / splits + case.problem["m"] * splits / 50


def tune(m, kernel=ROW_SUMS, tables="tables", **settings):
    tasks = resolve_tasks([str(kernel)], [f"m={m}"])
    return simulated.tune(tasks, simulated.SimulatedRunner(splitting_pays_when_small, noise=0), tables, **settings)


def splits():
    return {row["config"]["SPLITS"] for row in yaml.safe_load(TABLE.read_text())["entries"]}


def results_for_one_row(tables):
    """Check a row's bits in batches inside the tuned range and far outside it, at random places."""
    rng, kernel = np.random.default_rng(0), kernelctl.load(ROW_SUMS, tables=tables)
    row, weights, found = rng.normal(size=(8, 64)), to_device(rng.normal(size=64)), set()
    for m in (8, 9, 100, 300, 1000, 4000, 20000):
        x, place = rng.normal(size=(m, 64)), rng.integers(m - 7)
        x[place : place + 8] = row
        found.add(to_host(kernel(x=to_device(x), weights=weights))[place : place + 8].tobytes())
    return len(found)


@pytest.mark.filterwarnings("ignore:.*using a config tuned for")
def test_a_rows_bits_depend_on_the_batch_unless_it_is_asked_that_they_do_not(any_driver):
    tune("1..4000", tables="free")
    tune("1..300", batch_invariant=True)
    assert splits() == {4}  # not the default's, which would serve the largest batches
    assert results_for_one_row("free") > 1
    assert results_for_one_row("tables") == 1


def test_the_order_that_loses_least_is_chosen_and_priced_and_later_tunes_keep_it():
    outcomes = tune("1,3000,4000", batch_invariant=True)
    assert splits() == {1}
    assert [outcome.slowdown for outcome in outcomes] == pytest.approx([20.02 / 5.08, 1, 1])
    assert tune(2)[0].batch_invariant
    tune("3,2000", max_kernels=1)
    assert splits() == {1}


def test_what_cannot_be_invariant_is_refused():
    tune(1)
    with pytest.raises(InputError, match="was tuned without --batch-invariant"):
        tune(2, batch_invariant=True)
    with pytest.raises(InputError, match="has no `batch_sizes`"):
        simulated.tune(
            resolve_tasks([str(TRANSPOSE)], ["m=8", "n=8"]), simulated.SimulatedRunner(None), batch_invariant=True
        )
    for summation, require in (({"when": "SPLITS > 4"}, []), ({}, ["m < 1000"])):
        with pytest.raises(KernelctlError, match="no order of summation"):
            tune(8, copy_kernel(ROW_SUMS, summation=summation, require=require), "other", batch_invariant=True)
    for summation, message in (({"when": "m > 1"}, "only params"), ({"params": "SPLIT"}, "SPLITS")):
        with pytest.raises(InputError, match=f"summation.*{message}"):
            load_manifest(copy_kernel(ROW_SUMS, summation=summation))


def test_the_command_reports_the_cost_and_a_bundle_keeps_the_order(cli, fake):
    command = ["tune", ROW_SUMS, *sizes(m="8,100,500"), "--tables", "tables", "--batch-invariant"]
    assert cli(*command, "--json").json["batch_invariant"]["row_sums"]["slowdown"] >= 1
    assert "keeping to one order of summation costs" in cli(*command).stdout
    cli("build", ROW_SUMS, "--tables", "tables", "--out", "bundle", "--check")
    kernel = kernelctl.load("row_sums", bundle="bundle")
    assert {kernel.explain(m=m)["config"]["SPLITS"] for m in (1, 8, 300, 10**6)} == splits()


def operands(manifest, problem, rng):
    """Return the inputs with a row for each of the batch, and the others."""
    m, n, k = (problem[name] for name in "mnk")
    if manifest.name == "gemm_quant":
        weight = to_device(call_hook(manifest.inputs, constants({**problem, "rng": rng}))["weight"], "u8")
        return {"x": (rng.normal(size=(m, k)), "bf16")}, {"weight": weight, "n": n}
    dtype = "e4m3" if manifest.name == "gemm_fp8" else "bf16"
    rows, others = {"a": (rng.normal(size=(m, k)), dtype)}, {"b": to_device(rng.normal(size=(n, k)), dtype)}
    if dtype == "e4m3":
        rows["a_scales"] = (rng.uniform(0.5, 2, (m, k // 128)), "f32")
        others["b_scales"] = to_device(rng.uniform(0.5, 2, (n // 128, k // 128)))
    return rows, others


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemm", "gemm_fp8", "gemm_quant"])
def test_configs_that_are_marked_alike_give_the_same_bits(name):
    """Each config gets a size of its own, so that each also meets the rows at other places in its tiles."""
    manifest, rng = load_manifest(name), random.Random(0)
    whole = case_here(manifest, {"m": 300, "n": 1024, "k": 2048})
    configs = list(legal_for_some_size(manifest, whole.problem, whole.gpu))
    rng.shuffle(configs)
    sampled, unused = defaultdict(list), rng.sample(range(20, 290), 270)
    with CompilerPool() as pool:
        for config in configs:
            kind, case = (config.variant, config.order), case_here(manifest, whole.problem | {"m": unused[-1]})
            if len(sampled[kind]) < (6 if config.order else 1):
                try:
                    pool.start(plan := make_plan(case, config))
                except IllegalConfig:
                    continue
                sampled[kind].append((config, plan, unused.pop()))
        trials = [(c, m) for own in sampled.values() for c, plan, m in own if isinstance(pool.cubins(plan), list)]
    problems = [(c, whole.problem | {"m": m}) for c, m in trials]
    write_table(manifest, [entry(manifest, p, c.variant.name, whole.gpu, **c.config) for c, p in problems])
    kernel, found = kernelctl.load(name, tables="tables"), defaultdict(set)
    rows, others = operands(manifest, whole.problem, np.random.default_rng(0))
    for config, problem in problems:
        assert kernel.explain(**problem)["config"] == config.config
        place = rng.randrange(problem["m"] - 16)
        batch = {key: to_device(np.roll(x, place, 0)[: problem["m"]], dtype) for key, (x, dtype) in rows.items()}
        found[config.order].add(to_host(kernel(**batch, **others))[place : place + 16].tobytes())
    unordered = found.pop(None)
    assert {order: len(results) for order, results in found.items()} == dict.fromkeys(found, 1)
    assert unordered.difference(*found.values())  # so a change of order does show


def test_marks_that_are_false_are_found_by_comparing_bits(any_cli):
    """Every config claims one order, though the number of splits changes it."""
    kernel = copy_kernel(ROW_SUMS, summation={}, consider=["SPLITS == 4 and RESETS"], default={"SPLITS": 1})
    edit(kernel / "kernel.yaml", "- n % SPLITS == 0", "- n % SPLITS == 0 and (SPLITS > 1 or m > 100)")
    done = any_cli("tune", kernel, *sizes(m="8,500"), "--batch-invariant", "--tables", "tables", status=1)
    assert "are marked as adding alike, but" in done.stderr
    assert not list(Path().glob("tables/*/*.yaml"))


def test_a_later_run_compares_its_winner_with_an_earlier_ones():
    manifest, compared = load_manifest(small_transpose(top={"batch_sizes": "m"}, summation={"params": "PAD"})), []
    write_table(manifest, [entry(manifest, {"m": 8, "n": 64}, TILE=32, PAD=0)], batch_invariant=True)
    runner = simulated.SimulatedRunner(lambda case, build: build.plan.steps[0].block[0], noise=0)
    runner.compare_rows = lambda _, one, __, other: compared.append({c.plan.steps[0].block[0] for c in (one, other)})
    [result] = simulated.tune(resolve_tasks([str(manifest.folder)], ["m=64", "n=64"]), runner)
    assert result.entry.candidate.config == {"TILE": 16, "ROWS": 8, "PAD": 0}
    assert {16, 32} in compared


@pytest.mark.parametrize(("text", "n", "k"), [("relu(acc)", 4096, 4096), ("bias_gelu", 1024, 8192)])
def test_an_epilogue_keeps_the_plain_kernels_guarantee_from_tables_and_from_a_bundle(cli, monkeypatch, text, n, k):
    gemm, layer = load_manifest("gemm"), {"n": n, "k": k}
    write_table(gemm, [entry(gemm, layer | {"m": 4096})], batch_invariant=True)
    cli("build", "gemm", "--tables", "tables", "--out", "bundle")

    def splits_of_k():
        store = open_store("gemm", [], None, text)
        cases = (entry(store.manifest, layer | {"m": m}).case(store.manifest) for m in (1, 16, 4096))
        return {next(store.lookup.selections(case, H100, None)).candidate.config["SPLIT_K"] for case in cases}

    assert len(splits_of_k()) > 1
    for variable, folder in (("KERNELCTL_TABLES", "tables"), ("KERNELCTL_BUNDLE", "bundle")):
        with monkeypatch.context() as patch:
            patch.setenv(variable, folder)
            assert splits_of_k() == {1}
