"""A trained policy, with everything that it needs to decide."""

import hashlib
import os
from pathlib import Path
from typing import Self

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market import hooks, records
from rllib_masked_trading.market.kernel import ACCOUNT_FEATURES
from rllib_masked_trading.policy import store
from rllib_masked_trading.policy.manifest import Manifest


class Policy:
    def __init__(self, manifest: Manifest, tensors: store.Tensors) -> None:
        """Imports the manifest's mask function: for a manifest from a file, use `load`."""
        self.manifest = manifest
        self.tensors = tensors
        self.scorer = store.make_scorer(manifest, tensors)
        account, rules, features = manifest.account, manifest.rules, manifest.features
        if features:
            sizes = features.window * features.width + ACCOUNT_FEATURES, len(account.positions)
            if not manifest.data or sizes != (
                manifest.network.observation_size,
                manifest.network.actions,
            ):
                raise UserError("policy.json is damaged: its features or positions misfit it")
        volatility = manifest.data.volatility if manifest.data else 1.0
        self.terms = records.make_terms(account, rules, volatility)
        self.levels = records.make_levels(account, rules)
        self.mask_function = None
        if rules.mask_function:
            self.mask_function = hooks.import_function(rules.mask_function, "rules.mask_function")

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, allow_imports: bool = False) -> Self:
        """Open a policy folder, or the policy of a run or a sweep.

        A policy with a `rules.mask_function` runs that code, so it needs `allow_imports`.
        """
        manifest, tensors = store.read_policy(store.find_policy(Path(path)))
        if manifest.rules.mask_function and not allow_imports:
            raise UserError(
                f"this policy's rules include the function {manifest.rules.mask_function}, and "
                "loading it would run that code; if you trust it, pass allow_imports=True "
                "(--allow-imports on the command line)"
            )
        return cls(manifest, tensors)

    def save(self, folder: str | os.PathLike[str]) -> None:
        store.write_policy(Path(folder), self.manifest, self.tensors)

    @property
    def fingerprint(self) -> str:
        """Changes when the weights or any setting do."""
        content = self.manifest.model_dump_json().encode() + store.checksum(self.tensors)
        return hashlib.sha256(content).hexdigest()[:16]
