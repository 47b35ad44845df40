"""These tests cover the lengths and page tables that `tune` and `bench` give decode attention."""

import random

import numpy as np
import pytest
from support import entry
from support.attention import ATTENTION

from kernelctl.measure.worker.inputs import SEED
from kernelctl.spec.expr.tree import cdiv
from kernelctl.spec.manifest.hooks import call_hook, constants
from kernelctl.spec.workload import resolve_tasks


def made(problem):
    """Return the lengths, the page table, and the pages of it that are used."""
    inputs = call_hook(ATTENTION.inputs, constants({**problem, "rng": np.random.default_rng(SEED)}))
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
