PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
COMPILED := $(VENV)/.compiled
KERNELS := $(wildcard tokenstream/kernels/compiled/*.pyx tokenstream/kernels/compiled/*.pxd)

.PHONY: install demo test test-oldest test-newest fuzz lint format

install: $(COMPILED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt torch
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(COMPILED): $(INSTALLED) setup.py $(KERNELS)
	TOKENSTREAM_REQUIRE_KERNELS=1 $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

demo: $(COMPILED)
	$(BIN)/python examples/train_lm.py

test: $(COMPILED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-oldest test-newest: test-%:
	.ci/versions $*

fuzz: $(COMPILED)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[fuzz]"
	$(BIN)/python -m fuzz

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
