"""These tests cover the lengths and page tables that `tune` and `bench` give decode attention."""

import random

import numpy as np
import pytest
from support import entry
from support.attention import ATTENTION

from kernelctl.measure.worker.inputs import SEED
from kernelctl.spec.expr.tree import cdiv
from kernelctl.spec.manifest.hooks import call_hook, constants
from kernelctl.spec.size_range import resized
from kernelctl.spec.workload import resolve_tasks


def inputs_of(problem):
    return call_hook(ATTENTION.inputs, constants({**problem, "rng": np.random.default_rng(SEED)}))


def made(problem):
    """Return the lengths, the page table, and the pages of it that are used."""
    inputs = inputs_of(problem)
    lengths, table = inputs["lengths"], inputs["page_table"]
    rows = [row[: cdiv(length, problem["page_size"])] for row, length in zip(table, lengths, strict=True)]
    return lengths, table, np.concatenate(rows)


def problem_of(**values):
    return entry(ATTENTION, {"heads": 8, "kv_heads": 2} | values).problem


def test_uneven_lengths_keep_their_total_and_bounds_and_share_pages_only_if_they_must():
    rng = random.Random(0)
    for _ in range(200):
        batch, page_size, q_tokens = rng.randint(2, 70), rng.choice([16, 64, 128]), rng.choice([1, 4, 33])
        length = q_tokens + rng.choice([0, 1, rng.randint(2, 3000)])
        max_pages = cdiv(length, page_size) + rng.choice([1, 2, 100])
        pages = rng.choice([5, batch * cdiv(length, page_size), batch * max_pages])
        sizes = {"batch": batch, "length": length, "page_size": page_size, "max_pages": max_pages, "pages": pages}
        lengths, table, used = made(problem_of(**sizes, draft="causal", q_tokens=q_tokens))
        assert lengths.sum() == batch * length
        assert q_tokens <= lengths.min() <= lengths.max() <= max_pages * page_size
        assert 0 <= table.min() <= table.max() < pages
        assert len(set(used)) == min(len(used), pages)


def test_uneven_lengths_are_log_normal():
    lengths, _, _ = made(problem_of(batch=2000, length=1000, max_pages=400))
    assert np.log(lengths).std() == pytest.approx(0.7, abs=0.05)


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"length": 0},
        {"paged": 0, "page_size": 500},
        {"max_pages": 9, "batch": 1},
        {"max_pages": 9, "windowed": 1},
        {"max_pages": 9, "beam_search": 1},
        {"max_pages": 9, "draft": "causal", "length": 3},
    ],
)
def test_other_problems_have_even_lengths(values):
    problem = problem_of(**{"batch": 8, "length": 100} | values)
    lengths, table, _ = made(problem)
    assert set(lengths) == {problem["length"]}
    assert np.array_equal(table.ravel(), np.random.default_rng(SEED).permutation(problem["pages"]))


def test_the_untuned_suite_uses_no_page_twice():
    problems = [task.problem for task in resolve_tasks(["untuned"]) if task.manifest.name == ATTENTION.name]
    assert problems
    for problem in problems:
        lengths, _, used = made(problem)
        assert len(set(used)) == len(used)
        assert len(set(lengths)) > 1 or problem["batch"] == 1


@pytest.mark.parametrize("pages", [{}, {"page_size": 48}, {"token_pages": 1}])
def test_uneven_problems_stay_so_at_other_sizes_and_their_csr_table_has_the_same_pages(pages):
    problem = problem_of(batch=256, length=32768, uneven=1, csr=1, **pages)
    problem = resized(ATTENTION, resized(ATTENTION, problem, "batch", 9), "length", 333)
    inputs, (lengths, _, used) = inputs_of(problem), made(problem)
    assert len(set(lengths)) > 1
    assert len(set(used)) == len(used) >= problem["pages"] - 9
    assert np.array_equal(inputs["page_indices"][: inputs["page_indptr"][-1]], used)
    whole_pages = np.diff(inputs["page_indptr"]) - 1
    assert np.array_equal(whole_pages * problem["page_size"] + inputs["last_page_lengths"], lengths)


def test_lengths_are_cut_to_what_a_csr_table_has_room_for():
    inputs = inputs_of(problem_of(batch=3, length=53, csr=1, page_size=16, table_entries=10))
    assert inputs["page_indptr"].tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize("queries", [0, 17, 40, 45])
def test_ragged_requests_share_the_query_tokens(queries):
    inputs = inputs_of(problem_of(batch=8, length=99, draft="tree", q_tokens=5, ragged_q=1, queries=queries))
    assert inputs["query_starts"][[0, -1]].tolist() == [0, min(queries, 40)]
    assert set(np.diff(inputs["query_starts"])) <= set(range(6))
    assert inputs["tree_mask"].shape == (queries, 1)
