"""The settings of a resumed run or sweep: what it keeps, and what it may not change."""

from collections.abc import Mapping
from typing import Any

from rllib_masked_trading.data.features.entries import function_paths
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.settings import Flat

# Each key that the first release lacked, with the value that does what was done before it came.
ADDED_KEYS: Flat = {
    "data.trusted_columns": [],
    "data.context": {},
    "data.where": {},
    "data.stamped": None,
    "data.exchange_timezone": None,
    "account.maintenance_margin": 0,
    "account.delist_after_days": 14,  # never closing such a symbol was a fault, and is not kept
    "account.delist_loss": 0,
    **{f"account.{key}": 0 for key in ("fee_per_share", "fee_min", "buy_tax_bps", "sell_tax_bps")},
    **{f"account.{key}": 0 for key in ("spread", "impact", "interest_rate")},
    **{f"account.{key}": None for key in ("fee_max", "fee_max_bps")},
    **{f"account.{key}_column": None for key in ("spread", "borrow", "funding")},
    "account.impact_bars": 20,
    "account.multiplier": 1,
    "account.by_symbol": {},
    "account.traded_prices": False,
    "rules.flat_during": [],
    "rules.flat_spare_bars": 1,
    "rules.max_real_leverage": None,
    "rules.observe_limits": False,
    "data.book_columns": False,
    "book": None,
    "algorithm.network": "mlp",
    "algorithm.network_options": {},
    "algorithm.sequence_length": 16,
    "algorithm.burn_in": 8,
    "run.seeds": 1,
    "run.workers": 0,
    "run.gpus_per_worker": 0,
    "walk_forward.warm_start": False,
}
# The other keys of `data` say how to read the bars, and their fingerprint stands in for those.
FIXED_DATA = (
    "data.features",
    "data.columns",
    "data.window",
    "data.split.",
    "data.exchange_timezone",
)

_CODE = ("env.name", "rules.mask_function", "reward.function", "algorithm.network")
_FILE_LAYOUT = [
    f"data.{key}"
    for key in (
        *("separator", "encoding", "skip_rows", "header", "roles", "symbol", "symbols"),
        *("decimal", "date_order", "time_format", "timezone", "where", "stamped"),
    )
]


def stored_settings(values: Mapping[str, Any], where: str) -> Flat:
    """Every setting of an experiment that some release wrote out in full."""
    return Experiment.parse(values, where).inheriting(ADDED_KEYS).flat()


def kept_settings(experiment: Experiment, stored: Flat) -> Flat:
    """The stored values of the keys that `experiment` leaves unset.

    Not the names of functions and classes, since a stored file must not choose what code runs.
    Nor, if the bars now come from another source, how the old one was laid out.
    """
    if any(key.startswith("book.") for key in stored) != bool(experiment.book):
        was = "was not set" if experiment.book else "was set, and is not now"
        raise UserError(f"cannot resume: book {was}. Start a new run with another --out")
    moved = experiment.data.shareable()["source"] != stored.get("data.source")
    skipped = {*experiment.flat(given_only=True), *(_FILE_LAYOUT if moved else ())}
    skipped |= {key for key in _CODE if ":" in str(stored.get(key))}
    if function_paths(stored.get("data.features", ())):
        skipped.add("data.features")
    return {key: value for key, value in stored.items() if key not in skipped}


def refuse_changes(then: Flat, now: Flat, advice: str) -> None:
    """Each key of `now` must be as it was."""
    if changed := [key for key in now if now[key] != then.get(key)]:
        changes = ", ".join(f"{key} was {then.get(key)} and is now {now[key]}" for key in changed)
        raise UserError(f"cannot resume: {changes}. {advice}")
