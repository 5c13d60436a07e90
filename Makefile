PYTHON ?= python3
BIN := .venv/bin
# The tests start tp, and jobs start Python, by name.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo bench lint test test-quick test-gpu

setup: .venv/installed

.venv/installed: setup.cfg scripts/install.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python scripts/install.py
	touch $@

demo: setup
	$(BIN)/tp submit arithmetic --profile local:1 --wait
	$(BIN)/tp job metrics arithmetic

bench: setup
	@$(BIN)/python -m benchmarks.speed $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# An idle thread that spins would take the other worker's core.
test: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadgroup --durations 10

test-quick: setup
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadgroup

test-gpu: setup
	$(BIN)/pytest -m gpu
