"""These tests check which config a problem gets."""

import random
from dataclasses import replace

import pytest
from support import H100, TRANSPOSE, entry, small_transpose, write_table

from kernelctl.errors import InputError
from kernelctl.runtime.kernel_store import JitStore
from kernelctl.runtime.loading import open_store
from kernelctl.spec.manifest.reader import load_manifest
from kernelctl.spec.plan import make_plan
from kernelctl.spec.problem import Case
from kernelctl.spec.tables.table import Table
from kernelctl.spec.target import find_target

KERNEL = load_manifest(TRANSPOSE)
PCIE, GENERIC = replace(H100, name="h100-pcie-114sm", sms=114), replace(H100, name="sm90")


def choose(entries, problem, manifest=KERNEL, gpu=H100, sms=None):
    tables = [Table(manifest.name, each.gpu, (each,), "") for each in entries]
    case = Case.nominal(manifest, entry(manifest, problem).problem, gpu.capped(sms))
    return next(JitStore(manifest, tables).lookup.selections(case, gpu, sms))


def at(m, rows, **options):
    return entry(KERNEL, {"m": m, "n": 100}, ROWS=rows, **options)


def test_the_order_is_exact_neighbour_borrowed_estimate_default():
    entries = [at(100, 2), at(120, 4), at(100, 16, gpu=PCIE), at(100, 32, gpu=GENERIC, evidence={"us": None})]
    found = [choose(entries[first:][::-1], {"m": 100, "n": 100}) for first in range(5)]
    assert [choice.source for choice in found] == ["exact", "neighbour", "borrowed", "estimate", "default"]
    assert [choice.candidate.config["ROWS"] for choice in found] == [2, 4, 16, 32, 8]


def test_between_tuned_sizes_the_larger_is_favoured_and_outside_them_the_default_applies():
    entries = [at(16, 2), at(1024, 4)]
    found = {m: choose(entries, {"m": m, "n": 100}) for m in (4, 20, 100, 1100, 8192)}
    assert {m: choice.candidate.config["ROWS"] for m, choice in found.items()} == {
        4: 8,
        20: 2,
        100: 4,
        1100: 4,
        8192: 8,
    }
    assert "outside the range" in found[8192].reason


def test_a_table_for_another_architecture_is_never_used():
    choice = choose([at(100, 2, gpu=find_target("sm80").card)], {"m": 100, "n": 100})
    assert (choice.source, choice.reason) == ("default", "the tables are for sm80, not sm90")


def test_problems_that_differ_in_a_choice_never_share_an_entry():
    gemm, problem = load_manifest("gemm"), {"m": 8, "n": 8, "k": 8}
    assert choose([entry(gemm, problem, "simt")], problem | {"dtype": "f16"}, gemm).entry is None
    tuned = entry(gemm, problem | {"dtype": "f32"}, "simt")
    assert choose([tuned], problem | {"dtype": "f16"}, gemm).source == "estimate"


def test_a_cap_on_sms_prefers_its_own_entry():
    entries = [at(100, 2), at(100, 4, evidence={"sms": 64})]
    found = [choose(entries, {"m": 100, "n": 100}, sms=sms) for sms in (None, 64, 32, 500)]
    assert [(c.source, c.candidate.config["ROWS"]) for c in found] == [
        ("exact", 2),
        ("exact", 4),
        ("neighbour", 2),
        ("exact", 2),
    ]


def test_whatever_is_returned_is_legal_and_something_is_whenever_anything_is():
    manifest, rng = load_manifest(small_transpose(require=["n % TILE == 0", "m <= 100 * TILE"])), random.Random(0)
    entries = [
        entry(manifest, {"m": m, "n": n}, TILE=tile) for m, n, tile in [(10, 32, 32), (1600, 480, 16), (3000, 64, 32)]
    ]
    for _ in range(300):
        m, n = rng.randint(1, 3600), 8 * rng.randint(1, 70)
        if any(n % tile == 0 and m <= 100 * tile for tile in (16, 32)):
            tile = choose(entries, {"m": m, "n": n}, manifest).candidate.config["TILE"]
            assert n % tile == 0
            assert m <= 100 * tile
        else:
            with pytest.raises(InputError, match="no config can run this on sm90: tiled: needs"):
                choose(entries, {"m": m, "n": n}, manifest)


def test_the_shipped_gemm_table_gives_any_shape_a_config_within_the_cap():
    store, rng = open_store("gemm", [], None), random.Random(1)
    for _ in range(300):
        sizes = {name: rng.choice([1, 8]) * int(2 ** rng.uniform(0, 13)) for name in "mnk"}
        sms = rng.choice([None, 1, 7, 100])
        case = Case.nominal(store.manifest, entry(store.manifest, sizes).problem, H100.capped(sms))
        choice = next(store.lookup.selections(case, H100, sms))
        assert choice.plan == make_plan(case, choice.candidate)
        assert "wgmma" not in choice.candidate.variant.name or choice.plan.steps[0].grid[0] <= (sms or 132)


def test_a_users_tables_lie_over_the_shipped_ones(monkeypatch):
    gemm = load_manifest("gemm")
    write_table(gemm, [entry(gemm, {"m": 1, "n": 4096, "k": 4096}, "simt")])
    monkeypatch.setenv("KERNELCTL_TABLES", "tables")

    def variant(m, folders=()):
        found = open_store("gemm", folders, None).explain(
            entry(gemm, {"m": m, "n": 4096, "k": 4096}).problem, H100, None
        )
        return found["variant"], found["source"]

    assert [variant(1), variant(4096), variant(4096, ["tables"])] == [
        ("simt", "exact"),
        ("wgmma", "exact"),
        ("wgmma", "default"),
    ]


@pytest.mark.parametrize(("choices", "text", "source", "tile"), [
    ({"dtype": "f16"}, None, "exact", 64),
    ({"dtype": "f16", "m": 4000}, None, "borrowed", 112),
    ({"dtype": "f16", "layout": "tt", "m": 4000}, "bias_gelu", "borrowed", 112),
    ({"layout": "nn", "m": 4000}, None, "borrowed", 128),  # 112 is not legal for a transposed B
    ({"dtype": "f32"}, None, "default", 128),
], ids=str)  # fmt: skip
def test_an_untuned_choice_borrows_the_first_ones_configs_where_they_are_legal(choices, text, source, tile):
    gemm, sizes = load_manifest("gemm"), {"m": 256, "n": 512, "k": 512}
    tuned = [({"m": 4096}, 112), ({}, 128), ({"dtype": "f16"}, 64)]
    write_table(gemm, [entry(gemm, sizes | changes, TILE_N=width) for changes, width in tuned])
    store = open_store("gemm", ["tables"], None, text)
    case = Case.nominal(store.manifest, entry(store.manifest, sizes | choices).problem, H100)
    choice = next(store.lookup.selections(case, H100, None))
    assert (choice.source, choice.candidate.config["TILE_N"]) == (source, tile)
    assert source == "default" or choice.candidate in store.lookup.configs(case.problem, H100)


@pytest.mark.parametrize(("kernel", "problem", "like"), [
    ("gemm", {"dtype": "f32", "layout": "nn"}, {"dtype": "f32"}),
    ("gemm", {"dtype": "f16", "layout": "nt"}, {}),
    ("attention_decode", {"dtype": "f16", "kv": "f16"}, {}),
    ("attention_decode", {"dtype": "f16", "kv": "i8", "layout": "hnd"}, {"kv": "fp8"}),
], ids=str)  # fmt: skip
def test_a_choice_borrows_the_shipped_selector_that_is_most_like_it(kernel, problem, like):
    store = open_store(kernel, [], None)
    sizes = (
        {"m": 3, "n": 4096, "k": 4000} if kernel == "gemm" else {"batch": 3, "length": 900, "heads": 8, "kv_heads": 2}
    )
    cases = (
        Case.nominal(store.manifest, entry(store.manifest, sizes | each).problem, H100) for each in (problem, like)
    )
    borrower, lender = (next(store.lookup.selections(case, H100, None)) for case in cases)
    assert (borrower.source, lender.source) == ("borrowed", "predicted")
    assert (borrower.candidate, borrower.predicted_us) == (lender.candidate, lender.predicted_us)


@pytest.mark.parametrize(("borrows", "message"), [({"b": "c"}, "'c'"), ({"c": "a"}, "'c'"), ("a", "a mapping such as")])
def test_borrows_names_only_the_keys_own_choices(borrows, message):
    problem = {"m": "int", "n": "int", "form": {"type": ["a", "b"], "borrows": borrows}}
    with pytest.raises(InputError, match=f"borrows.*{message}"):
        load_manifest(small_transpose(top={"problem": problem}))
