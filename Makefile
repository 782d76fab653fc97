# `make demo`, `make sweep` and `make test` each set up what they need in $(VENV).
#   make demo ARGS="--data my.txt"    passes flags on
#   make demo EXTRAS=cuda             installs JAX's GPU build (or EXTRAS=tpu)
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=
BIN := $(VENV)/bin
# Python compiles the few modules that get imported, which takes a minute less than all of them.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check \
	--constraint constraints.txt
# Some container images set this, and each point of a sweep would then compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo sweep test lint install

demo: install
	$(BIN)/nanochat demo $(ARGS)

sweep: install
	$(BIN)/nanochat sweep --quick $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.base$(EXTRAS)

$(VENV)/.base$(EXTRAS): pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing nanochat-jax into $(VENV). This takes a minute or two."
	$(INSTALL) --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing nanochat-jax and its test tools into $(VENV). This takes a minute or two."
	$(INSTALL) --editable '.[dev]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name it: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
