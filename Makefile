PYTHON ?= python3
BIN := .venv/bin
# The tests start tp, and jobs start Python, by name.
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Without bytecode, each of the tests' many processes would compile tp. An idle thread that spins would take the other
# worker's core.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: setup demo bench gpu-check lint test test-quick test-gpu

setup: .venv/installed

.venv/installed: setup.cfg scripts/install.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python scripts/install.py
	touch .venv/demo $@

.venv/demo: setup.cfg scripts/install.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python scripts/install.py --demo
	touch $@

demo: export PYTHONDONTWRITEBYTECODE :=
demo: .venv/demo
	$(BIN)/tp submit arithmetic --profile local:1 --wait
	$(BIN)/tp job metrics arithmetic

bench: setup
	@$(BIN)/python -m benchmarks.speed $(ARGS)

# It installs nothing, since a GPU node may have no network: it takes .venv, or else the Python that has tp.
gpu-check:
	@$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(PART) $(ARGS)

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
