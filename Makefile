PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo setup lint test bench-setup

demo: .venv/.product  ## Train on S&P 500 bars and backtest the result
	@$(BIN)/masked-trading train sp500

setup: .venv/.dev  ## Install all that the tests need

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: setup
	$(BIN)/python -m pytest -q --durations=15 -n 2 --dist loadfile --no-loadscope-reorder

bench-setup: setup  ## Install the peers that benchmarks/ runs against
	$(INSTALL) --editable '.[bench]'

.venv/.product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.product
	$(INSTALL) --editable '.[dev]'
	touch $@
