PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
REJAX := .cache/benchmarks/rejax
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
# On two cores, a third process fills the time in which the tests of timeouts wait.
PYTEST := $(BIN)/pytest -q -n 3 --dist loadgroup

.PHONY: demo test long-test lint style types windows-types docs reference bench rejax launched-bench scores soak gpu-check launched-scores further-scores batched-scores suites lowest newest install compile

demo: $(VENV)/.base
	$(BIN)/rlpipe train cartpole_ppo

test: compile
	$(PYTEST) -m "not long"

long-test: compile
	$(PYTEST) -m long

# The tests start hundreds of processes, which would each compile the source if bytecode is not written.
compile: install
	$(BIN)/python -m compileall -q pipeline middleware

reference: $(VENV)/.base
	$(BIN)/python -m tools.key_reference.page > docs/reference/keys.md
	$(BIN)/python -m tools.command_reference > docs/reference/commands.md

# Open site/index.html afterwards. It fails on a broken link, and on a page that mkdocs.yml does not list.
docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

lint: install
	$(MAKE) --jobs 2 style types windows-types docs

style: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

types: install
	$(BIN)/mypy

windows-types: install
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32

# For some rows only: .venv/bin/python -m benchmarks.speed ppo-cartpole own-model --peer SB3 --pairs 3
bench: $(VENV)/.bench rejax
	$(BIN)/python -m compileall -q pipeline middleware
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.waiting
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.envs
	$(BIN)/python -m benchmarks.replay

rejax: $(REJAX)/.installed

launched-bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.distributed speed
	$(BIN)/python -m benchmarks.distributed costs
	$(BIN)/python -m benchmarks.ranks speed
	$(BIN)/python -m benchmarks.ranks delay

# For some rows only: make scores CONFIGS="hopper_ppo pendulum_sac"
scores: install
	$(BIN)/python -m benchmarks.scores $(CONFIGS)

further-scores: install
	$(BIN)/python -m benchmarks.problems
	$(BIN)/python -m benchmarks.scores further

# Trains on our batched envs, and scores on Gymnasium's own.
batched-scores: install
	$(BIN)/python -m benchmarks.scores batched

launched-scores: install
	$(BIN)/python -m benchmarks.distributed scores
	$(BIN)/python -m benchmarks.ranks scores

# For some rows only: make suites CONFIGS=minigrid_ppo
suites: $(VENV)/.suites
	$(BIN)/python -m benchmarks.suites $(CONFIGS)

soak: install
	$(BIN)/python -m benchmarks.soak

# Without a GPU, to try its steps: make gpu-check DEVICE=cpu
gpu-check: compile
	$(BIN)/python -m benchmarks.gpu_check --device $(DEVICE)

# Each trains, resumes and exports in a venv of its own, with the lowest or the newest versions that setup.py allows.
lowest newest:
	$(PYTHON) tools/check_versions.py $@

install: $(VENV)/.dev

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rlpipe needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(REJAX)/.installed: benchmarks/rejax-requirements.txt | $(BIN)/python
	$(BIN)/python -m venv $(REJAX)
	$(REJAX)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

# One stamp file for rlpipe alone, and one for each extra.
$(VENV)/.base: setup.py constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

$(VENV)/.%: setup.py constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@ $(VENV)/.base $(if $(filter dev,$*),$(VENV)/.docs)
