PYTHON ?= python3
DATA ?= $(HOME)/.cache/lm_assets_benchmarks
BIN := $(CURDIR)/.venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

export PATH := $(BIN):$(PATH)
export DAGSTER_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo ui test test-slow lint bench bench-long faults gpu

demo: .venv/installed
	$(BIN)/dagster asset materialize --select lora_adapter

ui: .venv/installed
	@echo "The UI will be at http://127.0.0.1:3000"
	$(BIN)/dagster dev

test: .venv/installed-dev
	$(PYTEST) -m 'not slow'

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt lm_assets.pth
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/installed-bench: .venv/installed
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[bench]'
	touch $@

bench: .venv/installed-bench
	$(BIN)/python benchmarks/suite.py "$(DATA)" $(PARTS) --quick

bench-long: .venv/installed-bench
	$(BIN)/python benchmarks/suite.py "$(DATA)" $(PARTS)

# For a GPU machine that has torch, transformers, peft, accelerate, pyarrow and pytest. It installs nothing.
gpu:
	PYTHONPATH=$(CURDIR) $(PYTHON) benchmarks/gpu.py $(PARTS)

faults: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m lm_assets_tests.faults
