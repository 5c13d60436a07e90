PYTHON ?= python3
BIN := .venv/bin
# The tests start tp, and jobs start Python, by name.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Without bytecode, each of the tests' many processes would compile tp. An idle thread that spins would take the other
# worker's core.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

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

test: setup
	$(PYTEST) --durations 10

test-quick: setup
	$(PYTEST) -m "not slow"

test-gpu: setup
	$(BIN)/pytest -m gpu
