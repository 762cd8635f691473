PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
TESTS ?= -n 2 --dist loadfile

.PHONY: demo test test-full test-long lint

demo: $(VENV)/.installed
	$(BIN)/pdecode generate "Explain in a few sentences why the sea has tides." --max-new-tokens 128

test: $(VENV)/.installed
	$(BIN)/python -m pytest -q $(TESTS)

test-full: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q $(TESTS) -m full

test-long: $(VENV)/.installed
	$(BIN)/python -m pytest -q $(TESTS) --dist load -m long

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[test]"
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[test,dev]" torch==2.13.0
	touch $@
