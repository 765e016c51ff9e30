PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

SCALE ?= quick

.PHONY: demo selftest test test-all test-grid test-published lint docs notebooks bench

demo: $(VENV)/.demo
	$(BIN)/jdsim demo

selftest: $(VENV)/.demo
	$(BIN)/jdsim selftest $(ARGS)

# The tests run in parallel, so each takes one BLAS thread.
PYTEST = OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test: $(VENV)/.test
	$(PYTEST) $(ARGS)

# The full grids too, and the tests that need torch, timm and transformers.
test-all: $(VENV)/.originals
	$(PYTEST) -m "not (published or grid)" $(ARGS)

# The layouts of devices, the measures and the routes that `test-all` leaves out.
test-grid: $(VENV)/.test
	$(PYTEST) -m grid $(ARGS)

test-published: $(VENV)/.originals
	XLA_FLAGS= $(BIN)/pytest -m published $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning docs docs/_build

# simtorch asks for torchvision, which it never imports.
SIMTORCH = $(BIN)/python -m pip install --quiet --no-deps simtorch==0.2.1

# SCALE is paper, quick or smoke. DATA names a folder of data sets. ARGS picks notebooks.
notebooks: $(VENV)/.notebooks
	$(SIMTORCH)
	JDSIM_SCALE=$(SCALE) JDSIM_DATA="$(DATA)" $(BIN)/python notebooks/run.py $(ARGS)

lint: $(VENV)/.lint $(VENV)/.demo
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.bench
	$(SIMTORCH)
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that is installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
