"""Inputs that are derived for other sizes keep what made the given ones valid."""

import numpy as np
import pytest

from kernelctl.api.resized_inputs import resize_inputs
from kernelctl.spec.document import DocValue
from kernelctl.spec.manifest.reader import read_manifest

OLD = {"m": 40, "n": 96, "v": 300}
SIZES = [(1, 1, 1), (7, 5, 3), (3, 5, 7), (40, 96, 300), (400, 2, 67), (2, 400, 67), (67, 65, 1201), (63, 143, 449)]
any_problem = pytest.mark.parametrize("new", [dict(zip(OLD, sizes, strict=True)) for sizes in SIZES])


def resized(new, **tensors):
    """Take each tensor as its declaration and its values."""
    launch = {"source": "k.cu", "entry": "k", "grid": 1, "block": 1, "args": "y"}
    declared = {name: f"in {text}" for name, (text, _) in tensors.items()} | {"y": "out f32[m, n]"}
    document = {"name": "k", "problem": dict.fromkeys(OLD, "int"), "tensors": declared, "variants": {"only": launch}}
    manifest = read_manifest(DocValue(document | {"reference": "unverified", "tolerance": "exact"}, "test"), None)
    return resize_inputs(manifest, {name: values for name, (_, values) in tensors.items()}, OLD, new)


@any_problem
def test_indices_stay_under_every_size_that_they_might_index(new):
    rng = np.random.default_rng(0)
    made = resized(
        new,
        rows=("i64[m, 8]", rng.integers(0, 300, (40, 8))),
        small=("i32[m]", rng.integers(0, 30, 40)),
        labels=("i32[m]", np.where(np.arange(40) % 4, rng.integers(0, 96, 40), -100)),
        positions=("i32[m]", np.arange(40)),
        flat=("i32[m]", rng.integers(1000, 40 * 96, 40)),
    )
    assert made["rows"].shape == (new["m"], 8) and 0 <= made["rows"].min() <= made["rows"].max() < new["v"]
    assert max(made["small"].max(), made["positions"].max()) < min(new.values())
    assert made["labels"][0] == -100 and made["labels"].max() < new["n"]
    assert made["flat"].max() < new["m"] * new["n"]


@any_problem
def test_offsets_counts_lengths_and_permutations_stay_what_they_are(new):
    rng = np.random.default_rng(0)
    offsets = np.array([0, *np.sort(rng.integers(0, 300, 39)), 300])
    made = resized(
        new,
        offsets=("i32[m + 1]", offsets),
        counts=("i32[m]", np.diff(offsets)),
        lengths=("i32[m]", np.array([96, *rng.integers(1, 96, 39)])),
    )
    assert (made["offsets"][0], made["offsets"][-1], made["counts"].sum()) == (0, new["v"], new["v"])
    assert np.diff(made["offsets"]).min() >= 0 <= made["counts"].min()
    assert min(1, new["v"] - 1) <= made["lengths"].min() <= made["lengths"].max() <= new["n"]
    assert sorted(resized(new, order=("i32[m]", rng.permutation(40)))["order"]) == list(range(new["m"]))


@any_problem
def test_a_scatter_has_one_result_even_where_its_indices_must_repeat(new):
    rng = np.random.default_rng(0)
    made = resized(new, slots=("i64[m]", rng.choice(300, 40, replace=False)), x=("f32[m, n]", rng.random((40, 96))))
    cache = np.zeros((new["v"], new["n"]), "f4")
    cache[made["slots"]] = made["x"]
    np.testing.assert_array_equal(cache[made["slots"]], made["x"])


def test_floats_keep_their_values_and_constants_are_varied():
    x = np.random.default_rng(0).uniform(1, 2, (40, 96)).astype("f4")
    made = resized(OLD | {"m": 100, "n": 7}, x=("f32[m, n]", x), w=("f32[n]", np.ones(96, "f4")))
    np.testing.assert_array_equal(made["x"][:40], x[:, :7])
    assert np.isin(made["x"], x).all() and not np.array_equal(made["x"][40:80], made["x"][:40])
    assert len(set(made["w"])) == 7 and made["w"].min() > 0
