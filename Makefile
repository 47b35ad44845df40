PYTHON ?= python3
BIN := .venv/bin

.PHONY: tune test lint

# Tunes two GEMM shapes into out/tables: measured if there is a GPU, estimated if not.
tune: .venv/installed
	$(BIN)/kernelctl tune quickstart --timing auto --tables out/tables

test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 8

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps 'nvidia-cutlass==4.2.*'  # only its headers, for one test
	touch $@
