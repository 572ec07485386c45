PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# Tests start thousands of Pythons, which must not each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint check bench peers kills

demo: $(VENV)/installed  ## Run a small real batch.
	cd examples/demo && $(abspath $(BIN))/batchyard run demo.py

test: $(VENV)/installed-dev  ## The tests. One that needs an absent engine skips, and says so.
	$(BIN)/pytest -n 4 --dist loadgroup $(ARGS)

quick: $(VENV)/installed-dev  ## The tests that take under a minute together.
	$(BIN)/pytest -n 2 -m "not slow"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: $(VENV)/installed-dev  ## Format, lint, check types and test.
	$(BIN)/ruff format .
	$(MAKE) lint test

bench: $(VENV)/installed-dev  ## Measure against the floor and the peers.
	$(BIN)/python benchmarks/bench.py $(ARGS)

peers:  ## Install the Python peers, each in an environment of its own. GNU parallel is the system's.
	for peer in snakemake hyperqueue parsl 'dask[distributed]'; do \
	    folder=benchmarks/.peers/$${peer%%[*}; \
	    $(PYTHON) -m venv $$folder && $$folder/bin/pip install --quiet "$$peer" || exit; \
	done
	benchmarks/.peers/snakemake/bin/pip install --quiet snakemake-executor-plugin-slurm

kills: $(VENV)/installed  ## Kill real processes 1,000 times, and count what was lost or repeated.
	$(BIN)/python tests/crash/storm.py --kills 1000

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@ $(VENV)/installed
