PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

# The time limit only matters on a machine that is slower than the one in docs/ppo_trxl.md.
run: .venv/requirements.installed
	$(BIN)/python ppo_trxl_jax.py --preset cpu --max-minutes 12

test: .venv/requirements-dev.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/%.installed: %.txt $(wildcard requirements*.txt)
	@$(PYTHON) -c 'import sys; sys.exit("PlainRL needs Python 3.11 or later: make PYTHON=python3.11 ..." if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --only-binary :all: -r $<
	touch $@
