PYTHON ?= python3
TESTED_TORCH := torch==2.13.0
TORCH ?= $(TESTED_TORCH)
VENV ?= .venv
BIN := $(VENV)/bin
# Debian's package dataset-fashion-mnist puts the data here. Without it, the benchmarks download it.
FL_EXPERIMENTS_FASHION_MNIST ?= $(wildcard /usr/share/datasets/fashion-mnist)
export FL_EXPERIMENTS_FASHION_MNIST

# The tested torch has no wheel for every platform. There the package takes the newest that has one.
WITHOUT_TORCH := [ '$(TORCH)' = '$(TESTED_TORCH)' ] && echo 'Cannot install $(TORCH) here, so pip chooses a torch.'

.PHONY: run sweep tensorboard test lint docs check-wheel bench gpu-check reproduce

run: $(VENV)/.installed
	$(BIN)/python -m fl_experiments algo=fedprox optimizer=sgd $(ARGS)

sweep: $(VENV)/.installed
	$(BIN)/python -m fl_experiments experiment=sweep_mu $(ARGS)

tensorboard: $(VENV)/.installed
	$(BIN)/tensorboard --logdir outputs $(ARGS)

# The tests start many processes, and each would compile its imports anew if no bytecode were kept.
test: $(VENV)/.installed-dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --site-dir build/site

check-wheel: $(VENV)/.installed-dev
	$(BIN)/python tests/check_install.py $(ARGS)

bench: $(VENV)/.installed .venv-pfl/.installed
	$(BIN)/python benchmarks/speed.py --pfl-python .venv-pfl/bin/python $(ARGS)

gpu-check: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

reproduce: $(VENV)/.installed
	$(BIN)/python benchmarks/reproduce.py $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' || { $(WITHOUT_TORCH); }
	$(BIN)/pip install --quiet --editable '.[kernels]'
	touch $@

$(VENV)/.installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' || { $(WITHOUT_TORCH); }
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $(VENV)/.installed $@

.venv-pfl/.installed:
	$(PYTHON) -m venv .venv-pfl
	.venv-pfl/bin/pip install --quiet '$(TORCH)' || { $(WITHOUT_TORCH); }
	.venv-pfl/bin/pip install --quiet torch pfl==0.6.0
	touch $@
