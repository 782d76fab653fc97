# `make demo`, `make chat`, `make sweep` and `make test` each set up what they need in $(VENV).
#   make demo ARGS="--data my.txt"    passes flags on
#   make demo EXTRAS=cuda12           installs JAX's GPU build (or cuda13, or tpu)
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=
BIN := $(VENV)/bin
# `make test-all` keeps the optional packages apart, so that the other tests run without them.
ALL := $(VENV)-all
CUDA := $(VENV)-cuda
# Python compiles the few modules that get imported, which takes a minute less than all of them.
INSTALL := -m pip install --quiet --no-compile --disable-pip-version-check \
	--constraint constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist loadfile
# Some container images set this, and each point of a sweep would then compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo chat sweep test test-all test-gpu-compiler lint install

demo: install
	$(BIN)/nanochat demo $(ARGS)

chat: install
	$(BIN)/nanochat import HuggingFaceTB/SmolLM2-135M-Instruct --out runs/smollm --serve $(ARGS)

sweep: install
	$(BIN)/nanochat sweep --quick $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m 'not (slow or processes or browser or extras or gpu_compiler)' $(ARGS)

test-all: test $(ALL)/.dev-all
	$(BIN)/python $(PYTEST) -m '(slow or processes or browser) and not (extras or gpu_compiler)'
	$(ALL)/bin/python $(PYTEST) -m extras

# Compiles for GPUs on the CPU, with the optimisation that the other tests turn off.
test-gpu-compiler: $(CUDA)/.dev-cuda
	XLA_FLAGS= $(CUDA)/bin/python -m pytest -m gpu_compiler tests/training/test_gpu_compiler.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.base$(EXTRAS)

$(VENV)/.base$(EXTRAS): pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing nanochat-jax into $(VENV). This takes a minute or two."
	$(BIN)/python $(INSTALL) --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing nanochat-jax and its test tools into $(VENV). This takes a minute or two."
	$(BIN)/python $(INSTALL) --editable '.[dev]'
	@touch $@

$(ALL)/.dev-all: pyproject.toml constraints.txt | $(ALL)/bin/pip
	@echo "Installing the optional packages and PyTorch into $(ALL). This takes a few minutes."
	$(ALL)/bin/python $(INSTALL) --editable '.[dev-all]'
	@touch $@

$(CUDA)/.dev-cuda: pyproject.toml constraints.txt | $(CUDA)/bin/pip
	@echo "Installing JAX's CUDA build into $(CUDA). This takes a few minutes."
	$(CUDA)/bin/python $(INSTALL) --editable '.[dev,cuda]'
	@touch $@

$(BIN)/pip $(ALL)/bin/pip $(CUDA)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name it: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(@:/bin/pip=)
