PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test long-test lint bench launched-bench scores soak launched-scores further-scores install

demo: install
	$(BIN)/rlpipe train cartpole_ppo

test: install
	$(BIN)/python -m compileall -q pipeline middleware  # The tests start hundreds of processes.
	$(BIN)/pytest -q -m "not long" -n 3 --dist worksteal  # On two cores, the third fills the time that tests of timeouts wait.

long-test: install
	$(BIN)/pytest -q -m long -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m compileall -q pipeline middleware
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.waiting
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.envs
	$(BIN)/python -m benchmarks.replay

launched-bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.distributed speed
	$(BIN)/python -m benchmarks.distributed costs

# For some rows only: make scores CONFIGS="hopper_ppo pendulum_sac"
scores: install
	$(BIN)/python -m benchmarks.scores $(CONFIGS)

further-scores: install
	$(BIN)/python -m benchmarks.problems
	$(BIN)/python -m benchmarks.scores further

launched-scores: install
	$(BIN)/python -m benchmarks.distributed scores

soak: install
	$(BIN)/python -m benchmarks.soak

install: $(VENV)/.dev

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rlpipe needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# One stamp file for each extra.
$(VENV)/.%: setup.py constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[$*]'
	@touch $@
