"""Prints each lower bound in pyproject.toml as a pin, for `make lowest`."""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def lower_bounds(*extras):
    """By package, of the dependencies and these extras. One with no bound has None."""
    bounds = {}
    for group in (PROJECT["dependencies"], *map(PROJECT["optional-dependencies"].get, extras)):
        for requirement in group:
            name, bound = re.match(r"([\w-]+)[^>]*(?:>=([\d.]+))?", requirement).groups()
            bounds[name.lower()] = bounds.get(name.lower()) or bound
    return bounds


if __name__ == "__main__":
    for name, bound in lower_bounds(*PROJECT["optional-dependencies"]).items():
        if bound:
            print(f"{name}=={bound}")
