PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL ?= $(BIN)/pip install
# Whole files go to the workers, in the order that tests/conftest.py gives them.
# With more workers than cores, a Ray head can miss its own deadline of 30 seconds for starting.
SIDE_BY_SIDE := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: train ui test e2e faults test-all lint install

train: install  ## the quick start; ARGS="RECIPE key=value" runs another
	@$(BIN)/couplformer train $(ARGS)

ui: install
	@$(BIN)/couplformer ui $(ARGS)

test: install
	$(SIDE_BY_SIDE) -m 'not e2e and not faults' $(ARGS)

e2e: install  ## whole commands on Ray, and the MLflow UI in Chromium
	$(BIN)/pytest -m e2e $(ARGS)

faults: install  ## the slow tests that break real clusters
	$(BIN)/pytest -m faults $(ARGS)

test-all: install  ## test, e2e and faults in one run
	$(SIDE_BY_SIDE) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@
