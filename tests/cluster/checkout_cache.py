"""Lets the copy of the package that a job carries use what the checkout has already compiled."""

from pathlib import Path

from numba.core.caching import InTreeCacheLocator

PACKAGE = "/rllib_masked_trading/"


class Locator(InTreeCacheLocator):
    @classmethod
    def from_function(cls, function, file):
        if "_ray_pkg_" in file and PACKAGE in file:
            file = f"{Path(__file__).parents[2]}{PACKAGE}{file.rpartition(PACKAGE)[2]}"
        return super().from_function(function, file)
