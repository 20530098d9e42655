"""A policy in memory: all that checking a request and deciding read. `Policy` adds the calls."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.imports import import_function
from rllib_masked_trading.market.arrays import Book, observation_size
from rllib_masked_trading.market.kernel.records import read_only
from rllib_masked_trading.market.kernel.terms import make_levels, make_terms
from rllib_masked_trading.market.rates import terms_vary
from rllib_masked_trading.market.settings import RuleSettings
from rllib_masked_trading.policy.request.freshness import Freshness
from rllib_masked_trading.policy.request.inputs import InputError, brief
from rllib_masked_trading.policy.request.observer import Observer
from rllib_masked_trading.policy.saved import store
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.policy.scorers.loading import make_scorer

NO_BARS = (
    "this policy was not trained on bars; give it a ready observation and mask, through "
    "act_on_observation or POST /v1/observation"
)


class LoadedPolicy:
    def __init__(self, manifest: Manifest, tensors: store.Tensors) -> None:
        """Imports the code that the manifest names: for a manifest from a file, use `load`."""
        self.manifest = manifest
        self.tensors = tensors
        self.location: str | Path | None = None  # where it is stored, and its backtests are counted
        self.scorer = make_scorer(manifest, tensors)
        account, rules, features = manifest.account, manifest.rules, manifest.features
        volatility = manifest.data.volatility if manifest.data else 1.0
        self.terms = read_only(make_terms(account, rules, volatility))
        self.costs = account.for_deciding
        self.terms_vary = terms_vary(self.costs, self.terms, adjusted=True)  # for any bars
        self.freshness = Freshness()
        self.checks_requests = True  # for what they lack; see `Policy.replaying`
        if features:
            size = observation_size(
                features.window, features.width, self.terms, bool(manifest.book)
            )
            trained = manifest.network.observation_size, manifest.network.actions
            if not manifest.data or (size, len(account.levels)) != trained:
                raise UserError(
                    "policy.json is damaged: its features or positions do not match its network"
                )
        self._observer = Observer(manifest) if features else None
        self.levels = read_only(make_levels(account, rules))
        self.spare_books: list[Book] = []  # of one account: new ones would add a tenth to `act`
        self.mask_function = None
        if rules.mask_function:
            self.mask_function = import_function(rules.mask_function, "rules.mask_function")

    def complete_contexts(self, given: Collection[str] | None) -> Collection[str]:
        """Those in which no row is looked for, given a request's `complete_context`."""
        known = self.observer.context_readers
        if not self.checks_requests:
            return known
        if given and (unknown := set(given) - known.keys()):
            raise InputError("complete_context", f"the policy has no context {brief(min(unknown))}")
        return given or ()

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the weights or any setting do."""
        return store.fingerprint(self.manifest, self.tensors)

    @property
    def lookback(self) -> int:
        """How many of the latest bars a decision needs."""
        return self.observer.reader.fewest

    @property
    def columns(self) -> list[str]:
        """What each of those bars must have."""
        return self.observer.reader.columns

    @cached_property
    def positions(self) -> tuple[float, ...]:
        """Action i asks for level `positions[i]`."""
        return self.manifest.account.levels

    @property
    def rules(self) -> RuleSettings:
        return self.manifest.rules

    @property
    def observer(self) -> Observer:
        """What turns a caller's bars into features."""
        if not self._observer:
            raise InputError("bars", NO_BARS)
        return self._observer
