"""pyproject.toml names all that the package imports. `make lowest` checks the bounds."""

import ast
import re
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.lower_bounds import lower_bounds

PACKAGE = Path(__file__).parents[1] / "rllib_masked_trading"
OPTIONAL = {"gpu", "onnx", "alpaca", "ccxt"}  # what an extra brings


def imported():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if hasattr(node, "module") else [n.name for n in node.names]
                yield from (name.partition(".")[0] for name in names)


@pytest.mark.slow
def test_each_library_that_the_package_imports_is_declared():
    declared, homes = lower_bounds(*OPTIONAL), packages_distributions()
    libraries = set(imported()) - sys.stdlib_module_names - {PACKAGE.name}
    assert "requests" in libraries
    for library in libraries:
        names = {home.lower().replace("_", "-") for home in homes[library]}
        assert declared.keys() & names, library


def test_all_that_a_user_installs_has_a_lower_bound():
    assert [name for name, bound in lower_bounds(*OPTIONAL).items() if not bound] == []


def test_no_test_module_is_imported_by_another():
    pattern = re.compile(r"^ *(from|import) tests\b.*\btest_", re.MULTILINE)
    tests = Path(__file__).parent.rglob("*.py")
    assert [path.name for path in tests if pattern.search(path.read_text())] == []
