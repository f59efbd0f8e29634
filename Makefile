PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: train ui test faults lint install

train: install  ## the quick start; ARGS="RECIPE key=value" runs another
	@$(BIN)/couplformer train $(ARGS)

ui: install
	@$(BIN)/couplformer ui $(ARGS)

test: install
	$(BIN)/pytest -m 'not faults' $(ARGS)

faults: install  ## the slow tests that break real clusters
	$(BIN)/pytest -m faults $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
