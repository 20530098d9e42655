PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Without saved bytecode, every run rewrites each test's assertions, and every process that a test
# starts compiles the package.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/python -m pytest -q --durations=15 -n 2 --dist loadfile --no-loadscope-reorder
OUTER := audit cluster evaluation/report evaluation/statistics formats plugin workflows
LOWEST ?= .venv/lowest
SMOKE := tests/test_install.py tests/data/reading/test_formats.py tests/policy/test_export.py \
	tests/gpu/test_without_one.py tests/plugin/stock/test_standalone.py tests/plugin/stock/test_offline.py

.PHONY: demo setup docs lint style types layers check quick compile test lowest lowest-setup \
	bench-setup plotly

demo: .venv/.product  ## Learn a market whose best policy is known, and then try real bars
	@echo "1. A synthetic market, where a signal gains 3 bp a bar and a trade costs 12 bp."
	@echo "   The first run after an install compiles for up to a minute."
	@$(BIN)/python examples/costly.py
	@echo
	@echo "2. The same learner on daily S&P 500 bars, where there may be nothing to find."
	@$(BIN)/masked-trading train sp500

setup: .venv/.dev  ## Install all that the tests need

docs: setup  ## Build the manual as a site in site/, and fail on any warning
	$(BIN)/mkdocs build --strict

lint: setup  ## The next three, side by side
	@$(MAKE) --no-print-directory --jobs=3 style types layers

style: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

types: setup
	$(BIN)/mypy

layers: setup
	$(BIN)/lint-imports

check: lint  ## Lint, and the tests that need no Ray, except the slowest
	$(PYTEST) --no-ray -m "not slowest"

quick: lint  ## The same for the inner layers, without the slow tests
	$(PYTEST) --no-ray -m "not slow and not slowest" $(OUTER:%=--ignore=tests/%)

compile: setup
	$(BIN)/masked-trading compile

test: compile
	$(PYTEST)

# Its own cache of compiled code, since each release of Numba overwrites that of another.
lowest: lowest-setup  ## Use every dependency, each at its lower bound in pyproject.toml
	NUMBA_CACHE_DIR=$(abspath $(LOWEST))/compiled $(LOWEST)/bin/python -m pytest -q $(SMOKE)

lowest-setup: $(LOWEST)/.installed

bench-setup: setup  ## Install the peers that benchmarks/ runs against
	$(INSTALL) --editable '.[bench]'
	$(INSTALL) --no-deps gym-trading-env  # it pins an old ccxt, for a downloader that is not used

REPORT := rllib_masked_trading/evaluation/report
PLOTLY := 4.2.0
plotly:  ## Fetch the reports' chart library and its licence from npm, after a change of version
	npm pack --pack-destination .venv plotly.js-basic-dist-min@$(PLOTLY)
	tar -xzf .venv/plotly.js-basic-dist-min-$(PLOTLY).tgz -C .venv
	gzip -9n <.venv/package/plotly-basic.min.js >$(REPORT)/plotly.js.gz
	cp .venv/package/LICENSE $(REPORT)/plotly.LICENSE

.venv/.product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.product
	$(INSTALL) --editable '.[dev]'
	touch $@

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) -m tests.lower_bounds >$(LOWEST)/bounds.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/bounds.txt --editable '.[gpu,onnx]' \
		build httpx hypothesis pettingzoo playwright pytest pytest-timeout pytest-xdist setuptools
	touch $@
