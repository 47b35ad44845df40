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
	touch $@
