PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Every process that a test starts would otherwise compile the package, where it may not save that.
PYTEST := $(BIN)/python -m compileall -q rllib_masked_trading && \
	$(BIN)/python -m pytest -q --durations=15 -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo setup lint check quick test bench-setup

demo: .venv/.product  ## Train on S&P 500 bars and backtest the result
	@$(BIN)/masked-trading train sp500

setup: .venv/.dev  ## Install all that the tests need

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint  ## Lint, and the tests that need no Ray
	$(PYTEST) --no-ray

quick: lint  ## The same, without the slow tests
	$(PYTEST) --no-ray -m "not slow"

test: setup
	$(BIN)/python -m tests.warm
	$(PYTEST)

bench-setup: setup  ## Install the peers that benchmarks/ runs against
	$(INSTALL) --editable '.[bench]'

.venv/.product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.product
	$(INSTALL) --editable '.[dev]'
	touch $@
