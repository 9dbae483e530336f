PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-gpu browser

# A short night: three runs of the baseline, and five experiments.
run: .venv/.installed
	$(BIN)/nightlab run --data builtin --budget 15 --experiments 5

test: .venv/.installed-dev browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --num-workers auto
	$(BIN)/python -m compileall -q nightlab  # sandboxed runs can't keep bytecode, and the tests start hundreds
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile -m "not alone"
	$(BIN)/pytest -q -m alone

# Needs a CUDA device.
test-gpu: .venv/.installed-dev
	$(if $(REFERENCE),,$(error Name a script to race against: make test-gpu REFERENCE=path/to/train.py))
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m bench.gpu $(REFERENCE)
	$(BIN)/python -m bench.learner docs full

# For the tests of the report and of the learner's page.
browser: .venv/.installed-dev
	command -v chromium \
	  || { test "$$(id -u)" = 0 && apt-get update -qq && apt-get install -qq -y --no-install-recommends chromium; } \
	  || $(BIN)/playwright install chromium

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
