"""Lets a copy of the package, in a job or from a wheel, use what the checkout has compiled."""

from pathlib import Path

from numba.core.caching import InTreeCacheLocator

PACKAGE = "/rllib_masked_trading/"


class Locator(InTreeCacheLocator):
    @classmethod
    def from_function(cls, function, file):
        if PACKAGE in file:
            file = f"{Path(__file__).parents[2]}{PACKAGE}{file.rpartition(PACKAGE)[2]}"
        return super().from_function(function, file)
