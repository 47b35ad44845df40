PYTHON ?= python3
BIN := .venv/bin

.PHONY: tune test lint

# Tunes two GEMM shapes into out/tables: measured if there is a GPU, estimated if not.
tune: .venv/installed
	$(BIN)/kernelctl tune quickstart --timing auto --tables out/tables

# There is one process more than there are cores, since many tests wait for a deadline or for another process.
test: .venv/installed
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $$(($$(nproc) + 1)) --maxprocesses 8 --dist worksteal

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
